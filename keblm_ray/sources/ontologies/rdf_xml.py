"""Reads the terms of OWL as RDF/XML, one top-level element at a time.

rdflib holds the whole graph in memory. pyoxigraph 0.5 streams, but takes a file that was cut short
for a whole one, and refuses CDATA. So lxml reads the XML, and the tests compare us with rdflib.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urljoin

from keblm_ray.sources.ontologies.owl import (
    LICENCES,
    OBO_IN_OWL,
    OWL,
    RDF,
    RDFS,
    SCOPES,
    SKOS,
    WORDED,
    annotate,
    in_obo_order,
    short_id,
)
from keblm_ray.sources.ontologies.terms import (
    COMPLEX_LINK,
    IS_A,
    Entry,
    Header,
    Label,
    Link,
    Restriction,
    Term,
    TypedSynonym,
)
from keblm_ray.sources.reading.files import CONVERT_ONTOLOGY, InputFile
from keblm_ray.sources.reading.markup import Element, stream_children

CLASSES = {f"{OWL}Class", f"{RDFS}Class", f"{SKOS}Concept", f"{OWL}DeprecatedClass"}
PROPERTIES = {f"{OWL}ObjectProperty", f"{OWL}AnnotationProperty", f"{RDF}Property"}
_AT_LEAST = (f"{OWL}qualifiedCardinality", f"{OWL}minQualifiedCardinality")
_ABOUT, _ID, _NODE_ID, _RESOURCE, _PARSE_TYPE = (
    f"{{{RDF}}}{name}" for name in ("about", "ID", "nodeID", "resource", "parseType")
)
_XML = "{http://www.w3.org/XML/1998/namespace}"
_LANGUAGE, TYPE = f"{_XML}lang", f"{RDF}type"


class Literal(NamedTuple):
    text: str
    language: str


@dataclass(slots=True)
class Node:
    id: str
    """This is an IRI, or `_:` and a name that holds within the file, or nothing."""
    properties: list[tuple[str, "Node | Literal"]] = field(default_factory=list)

    @property
    def has_iri(self) -> bool:
        return bool(self.id) and not self.id.startswith("_:")

    def all(self, property: str) -> list[str]:
        """Returns the ids or the texts of a property's values."""
        values = (value for name, value in self.properties if name == property)
        return [value.id if isinstance(value, Node) else value.text for value in values]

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


def _term(node: Node, language: str) -> Term:
    term = Term(short_id(node.id))
    for property, value in node.properties:
        if isinstance(value, Literal):
            stated = value.language.partition("-")[0].lower()
            if stated and stated != language.lower() and property in WORDED:
                term.left_out.append("text in another language")
            else:
                annotate(term, property, value.text)
        elif property == f"{RDFS}subClassOf":
            _add_parent(term, value)
        elif property == f"{SKOS}broader" and value.has_iri:
            term.links.append(Link("is_narrower_than", short_id(value.id)))
        elif property == f"{OWL}equivalentClass" and not value.has_iri:
            term.left_out.append(COMPLEX_LINK)
        elif property not in WORDED and value.has_iri:
            annotate(term, property, value.id)
    term.synonyms = in_obo_order(term.synonyms)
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
        found: list[Node] = []
        try:
            _node(element, element.getparent().get(_LANGUAGE, ""), found)
        except ValueError:
            raise file.line_error(element.sourceline, "an IRI is malformed") from None
        yield from (node for node in found if node.properties)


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
    attributes = dict(property.items())  # Asking lxml for each one takes twice as long.
    parse_type, language = attributes.get(_PARSE_TYPE), attributes.get(_LANGUAGE, language)
    if parse_type is None and not len(property):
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
