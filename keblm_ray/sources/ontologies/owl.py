"""Reads the terms of an OWL ontology, as OBO Graph JSON or as RDF/XML.

Properties mean what the OBO format's mapping to OWL says, with those of SKOS, NCIt and EFO added.

For RDF/XML, rdflib holds the whole graph in memory. pyoxigraph 0.5 streams, but takes a file that
was cut short for a whole one, and refuses CDATA. So lxml reads one top-level element at a time, and
the tests compare us with rdflib.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import urljoin

from pydantic import BaseModel, Field, ValidationError

from keblm_ray.sources.ontologies.terms import (
    COMPLEX_LINK,
    IS_A,
    SYNONYM_SCOPES,
    Entry,
    Header,
    Label,
    Link,
    Restriction,
    Synonym,
    Term,
    TypedSynonym,
)
from keblm_ray.sources.reading.files import CONVERT_ONTOLOGY, InputFile
from keblm_ray.sources.reading.markup import Element, stream_children
from keblm_ray.sources.reading.objects import read_json
from keblm_ray.sources.reading.slices import BLOCK_BYTES, Cuts

OBO, OBO_IN_OWL = "http://purl.obolibrary.org/obo/", "http://www.geneontology.org/formats/oboInOwl#"
RDF, RDFS = "http://www.w3.org/1999/02/22-rdf-syntax-ns#", "http://www.w3.org/2000/01/rdf-schema#"
OWL, SKOS = "http://www.w3.org/2002/07/owl#", "http://www.w3.org/2004/02/skos/core#"
_NCIT, _EFO = "http://ncicb.nci.nih.gov/xml/owl/EVS/Thesaurus.owl#", "http://www.ebi.ac.uk/efo/"

LICENCES = ("http://purl.org/dc/terms/license", "http://purl.org/dc/elements/1.1/license")
SCOPES = {
    **{f"{OBO_IN_OWL}has{scope.title()}Synonym": scope for scope in SYNONYM_SCOPES},
    **dict.fromkeys([f"{SKOS}altLabel", f"{_NCIT}P90", f"{_EFO}alternative_term"], "EXACT"),
    **dict.fromkeys([f"{OBO_IN_OWL}hasSynonym", f"{OBO}IAO_0000118"], "RELATED"),
}
_DEFINITIONS = (f"{OBO}IAO_0000115", f"{SKOS}definition", f"{_NCIT}P97", f"{_EFO}definition")
FIELDS = {
    **dict.fromkeys([f"{RDFS}label", f"{SKOS}prefLabel"], "names"),
    **dict.fromkeys(_DEFINITIONS, "definitions"),
    f"{RDFS}comment": "comments",
    f"{OBO_IN_OWL}hasOBONamespace": "types",
    f"{OBO_IN_OWL}hasAlternativeId": "alternative_ids",
    f"{OBO_IN_OWL}hasDbXref": "xrefs",
    f"{OBO}IAO_0100001": "replaced_by",
}
"""Each property adds to this list of a `Term`."""
WORDED = {*SCOPES, *(iri for iri in FIELDS if FIELDS[iri] in ("names", "definitions", "comments"))}
"""The values of these properties are in some language."""

_OBO_IRI = re.compile(r"https?://purl\.obolibrary\.org/obo/([^/#]+?)_([^/#_]+)")
_NUMBERED_IRI = re.compile(r"https?://\S+[/#]([A-Za-z][A-Za-z0-9]*)_(\d{3,})|.*/(Orphanet)_(\d+)")

CLASSES = {f"{OWL}Class", f"{RDFS}Class", f"{SKOS}Concept", f"{OWL}DeprecatedClass"}
PROPERTIES = {f"{OWL}ObjectProperty", f"{OWL}AnnotationProperty", f"{RDF}Property"}
_AT_LEAST = (f"{OWL}qualifiedCardinality", f"{OWL}minQualifiedCardinality")
_ABOUT, _ID, _NODE_ID, _RESOURCE, _PARSE_TYPE = (
    f"{{{RDF}}}{name}" for name in ("about", "ID", "nodeID", "resource", "parseType")
)
_XML = "{http://www.w3.org/XML/1998/namespace}"
_LANGUAGE, TYPE = f"{_XML}lang", f"{RDF}type"
_SYNONYM_TYPES = (f"{{{OBO_IN_OWL}}}hasSynonymType", f"{{{OWL}}}deprecated")
_AXIOM = f"{{{OWL}}}Axiom"
_ROOT = re.compile(
    rb"(?P<head>(?:\xef\xbb\xbf)?\s*+(?=<)(?>[^\0]*?<(?P<root>(?:\w+:)?RDF)\s[^<>]*>))"
    rb"[^\0]*?\n(?P<indent>[ \t]*+)<\w"
)
"""This matches a file up to its root's first child."""


@lru_cache(maxsize=4096)
def short_id(iri: str) -> str:
    """Shortens `…/obo/DOID_162` to `DOID:162`, and likewise `…/EFO_0000001`. Other IRIs stay."""
    found = _OBO_IRI.fullmatch(iri) or _NUMBERED_IRI.fullmatch(iri)
    return ":".join(filter(None, found.groups())) if found else iri


def _annotate(term: Term, property: str, value: str, synonym_type: str = "") -> None:
    """Records a property's value in the term, if it is one that we read."""
    value = " ".join(value.split())
    if property in SCOPES:
        term.synonyms.append(Synonym(value, SCOPES[property], synonym_type))
    elif property in FIELDS:
        is_id = FIELDS[property] == "replaced_by"
        getattr(term, FIELDS[property]).append(short_id(value) if is_id else value)
    elif property == f"{OWL}deprecated":
        term.is_obsolete |= value.lower() in ("true", "1")


def _in_obo_order(synonyms: list[Synonym]) -> list[Synonym]:
    """Sorts synonyms as an OBO release does, so that each form gives its rows in one order."""
    return sorted(synonyms, key=lambda synonym: (synonym.text.lower(), synonym.text))


# OBO Graph JSON


class _Value(BaseModel):
    pred: str = ""
    val: str = ""
    synonym_type: str = Field("", alias="synonymType")


class _Meta(BaseModel):
    definition: _Value | None = None
    comments: list[str] = []
    synonyms: list[_Value] = []
    xrefs: list[_Value] = []
    others: list[_Value] = Field([], alias="basicPropertyValues")
    deprecated: bool = False


class _GraphNode(BaseModel):
    id: str
    lbl: str | None = None
    type: str | None = None
    meta: _Meta | None = None


class _Edge(BaseModel):
    sub: str
    pred: str
    obj: str


class _Graph(BaseModel):
    meta: _Meta | None = None
    nodes: list[_GraphNode] = []
    edges: list[_Edge] = []


class _Document(BaseModel):
    graphs: list[_Graph]


def read_obo_graph(file: InputFile) -> Iterator[Entry]:
    try:
        graphs = _Document.model_validate(read_json(file)).graphs
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"])) or "graphs"
        problem = f"is not OBO Graph JSON: {place} is missing or of another type"
        raise file.error(f"{problem}. Read other JSON with format: table") from None
    values = (value for graph in graphs if graph.meta for value in graph.meta.others)
    yield Header([value.val for value in values if value.pred in LICENCES])
    edges = [edge for graph in graphs for edge in graph.edges]
    links: dict[str, list[Link]] = {}
    for edge in edges:
        is_link = edge.pred not in ("subPropertyOf", "inverseOf", "type")
        if is_link and not edge.obj.endswith("owl#Thing"):
            relation = IS_A if edge.pred.endswith("#subClassOf") else short_id(edge.pred)
            links.setdefault(edge.sub, []).append(Link(relation, short_id(edge.obj)))
    relations = {edge.pred for edge in edges}
    for node in (node for graph in graphs for node in graph.nodes):
        type = node.type or ("PROPERTY" if node.id in relations else "CLASS")
        if type == "PROPERTY" and node.lbl:
            yield Label(short_id(node.id), node.lbl)
        elif type == "CLASS":
            term = _graph_term(node, links.pop(node.id, []))
            term.is_described = term != Term(term.id)
            yield term


def _graph_term(node: _GraphNode, links: list[Link]) -> Term:
    meta = node.meta or _Meta.model_validate({})
    term = Term(short_id(node.id), iri=node.id, links=links, is_obsolete=meta.deprecated)
    if node.lbl:
        _annotate(term, f"{RDFS}label", node.lbl)
    if meta.definition:
        _annotate(term, f"{SKOS}definition", meta.definition.val)
    for comment in meta.comments:
        _annotate(term, f"{RDFS}comment", comment)
    for xref in meta.xrefs:
        _annotate(term, f"{OBO_IN_OWL}hasDbXref", xref.val)
    for synonym in meta.synonyms:
        property = OBO_IN_OWL + (synonym.pred.rpartition("#")[2] or "hasSynonym")
        _annotate(term, property, synonym.val, short_id(synonym.synonym_type))
    for value in meta.others:
        _annotate(term, value.pred, value.val)
    term.synonyms = _in_obo_order(term.synonyms)
    return term


# RDF/XML


@dataclass(slots=True)
class Literal:
    text: str
    language: str


@dataclass(slots=True)
class Node:
    id: str
    """An id is an IRI, or `_:` and a name that holds within the file, or nothing."""
    properties: list[tuple[str, "Node | Literal"]] = field(default_factory=list)

    @property
    def has_iri(self) -> bool:
        return bool(self.id) and not self.id.startswith("_:")

    def all(self, property: str) -> list[str]:
        """Returns the ids or the texts of a property's values."""
        return [
            value.id if isinstance(value, Node) else value.text
            for name, value in self.properties
            if name == property
        ]

    def first(self, property: str) -> str:
        for name, value in self.properties:
            if name == property:
                return value.id if isinstance(value, Node) else value.text
        return ""


def read_rdf_xml(file: InputFile, language: str) -> Iterator[Entry]:
    for node in _read_nodes(file):
        types = set(node.all(TYPE))
        if f"{OWL}Axiom" in types:
            yield from _typed_synonyms(node)
        elif f"{OWL}Ontology" in types:
            yield Header([text for property in LICENCES for text in node.all(property)])
        elif not node.has_iri:
            if node.id and (link := _link(node)):
                yield Restriction(node.id, link)
        elif types & PROPERTIES:
            yield from (Label(short_id(node.id), name) for name in _term(node, language).names)
        elif types & CLASSES or not types:
            term = _term(node, language)
            term.is_obsolete |= f"{OWL}DeprecatedClass" in types
            term.is_described, term.is_class = term != Term(term.id), bool(types)
            yield term
            yield from (Label(term.id, name) for name in term.names if not types)


def rdf_xml_cuts(file: InputFile) -> Cuts | None:
    """Allows a cut before a described node that is indented as the root's first child is.

    Should such a node lie within another, the slice before it is malformed, and so this is noticed.
    """
    if not (found := _ROOT.match(file.start(BLOCK_BYTES))):
        return None
    boundary = found["indent"] + rb"<[\w:]+ \w+:about="
    return Cuts(found["head"], boundary, b"</%b>" % found["root"])


def _term(node: Node, language: str) -> Term:
    term = Term(short_id(node.id), iri=node.id)
    for property, value in node.properties:
        if isinstance(value, Literal):
            stated = value.language.partition("-")[0].lower()
            if stated and stated != language.lower() and property in WORDED:
                term.left_out.append("text in another language")
            else:
                _annotate(term, property, value.text)
        elif property == f"{RDFS}subClassOf":
            _add_parent(term, value)
        elif property == f"{SKOS}broader" and value.has_iri:
            term.links.append(Link("is_narrower_than", short_id(value.id)))
        elif property == f"{OWL}equivalentClass" and not value.has_iri:
            term.left_out.append(COMPLEX_LINK)
        elif property not in WORDED and value.has_iri:
            _annotate(term, property, value.id)
    term.synonyms = _in_obo_order(term.synonyms)
    return term


def _add_parent(term: Term, parent: Node) -> None:
    if parent.id == f"{OBO_IN_OWL}ObsoleteClass":
        term.is_obsolete = True
    elif parent.has_iri:
        term.links += [Link(IS_A, short_id(parent.id))] * (parent.id != f"{OWL}Thing")
    elif link := _link(parent):
        term.links.append(link)
    elif parent.id:
        term.restrictions.append(parent.id)
    else:
        term.left_out.append(COMPLEX_LINK)


def _link(restriction: Node) -> Link | None:
    """Returns a link if the restriction says that a relation holds to some of a named class."""
    relation = restriction.first(f"{OWL}onProperty")
    tail = restriction.first(f"{OWL}someValuesFrom")
    if any(count.strip("0 ") for property in _AT_LEAST for count in restriction.all(property)):
        tail = restriction.first(f"{OWL}onClass")
    is_simple = Node(relation).has_iri and Node(tail).has_iri
    return Link(short_id(relation), short_id(tail)) if is_simple else None


def _typed_synonyms(axiom: Node) -> Iterator[TypedSynonym]:
    if axiom.first(f"{OWL}annotatedProperty") in SCOPES:
        term = short_id(axiom.first(f"{OWL}annotatedSource"))
        text = " ".join(axiom.first(f"{OWL}annotatedTarget").split())
        is_deprecated = axiom.first(f"{OWL}deprecated").strip() == "true"
        for type in axiom.all(f"{OBO_IN_OWL}hasSynonymType") + ["deprecated"] * is_deprecated:
            yield TypedSynonym(term, text, short_id(type))


def _read_nodes(file: InputFile) -> Iterator[Node]:
    """Yields each node that has properties, also one that is written within another."""
    roots, expected = [f"{{{RDF}}}RDF"], "an ontology in RDF/XML"
    for element in stream_children(file, roots, expected, CONVERT_ONTOLOGY, entities=True):
        if _is_plain_axiom(element):
            continue
        found: list[Node] = []
        try:
            _node(element, element.getparent().get(_LANGUAGE, ""), found)
        except ValueError:
            raise file.line_error(element.sourceline, "an IRI is malformed") from None
        yield from (node for node in found if node.properties)


def _is_plain_axiom(element: Element) -> bool:
    """Finds an axiom that only gives a statement's sources. Those are most of a large release."""
    if element.tag != _AXIOM or element.keys():
        return False
    return next(element.iterchildren(*_SYNONYM_TYPES), None) is None and not any(map(len, element))


def _node(element: Element, language: str, found: list[Node]) -> Node:
    node = Node(_id(element, element.get(_ABOUT), element.get(_NODE_ID)))
    if not node.id and (name := element.get(_ID)):
        node.id = _absolute(element, f"#{name}")
    if (type := _iri(element.tag)) != f"{RDF}Description":
        node.properties.append((TYPE, Node(type)))
    return _add_properties(node, element, language, found)


def _add_properties(node: Node, element: Element, language: str, found: list[Node]) -> Node:
    found.append(node)
    language = element.get(_LANGUAGE, language)
    for name, text in element.items():
        if not name.startswith((f"{{{RDF}}}", _XML)):
            node.properties.append((_iri(name), Literal(text, language)))
    for child in element.iterchildren("*"):
        node.properties.append((_iri(child.tag), _value(child, language, found)))
    return node


def _value(property: Element, language: str, found: list[Node]) -> Node | Literal:
    items, is_leaf = property.items(), not len(property)
    if is_leaf and not items:
        return Literal(property.text or "", language)
    attributes = dict(items)  # Asking lxml for each one takes twice as long.
    parse_type, language = attributes.get(_PARSE_TYPE), attributes.get(_LANGUAGE, language)
    if parse_type is None and is_leaf:
        id = _id(property, attributes.get(_RESOURCE), attributes.get(_NODE_ID))
        return Node(id) if id else Literal(property.text or "", language)
    if parse_type == "Resource":
        return _add_properties(Node(""), property, language, found)
    if parse_type not in (None, "Collection"):
        return Literal("".join(property.itertext()), language)
    nodes = [_node(child, language, found) for child in property.iterchildren("*")]
    return nodes[0] if parse_type is None and nodes else Node("")


def _id(element: Element, iri: str | None, name: str | None) -> str:
    if iri is not None:
        return iri if ":" in iri.partition("#")[0] else _absolute(element, iri)
    return f"_:{name}" if name else ""


def _absolute(element: Element, relative: str) -> str:
    """Resolves an IRI against `xml:base` alone, since the file's place is no part of an id."""
    bases = [outer.get(f"{_XML}base") for outer in (element, *element.iterancestors())]
    base = next(filter(None, bases), "")
    return base.partition("#")[0] + relative if relative[:1] in "#" else urljoin(base, relative)


@lru_cache(maxsize=4096)
def _iri(tag: str) -> str:
    return tag.removeprefix("{").replace("}", "", 1)
