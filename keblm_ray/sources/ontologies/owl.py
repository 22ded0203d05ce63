"""Reads the terms of OWL as OBO Graph JSON, and says what OWL's properties mean in any syntax.

The meanings are those of the OBO format's mapping to OWL, with those of SKOS, NCIt and EFO.
"""

import re
from collections.abc import Iterator

from pydantic import (
    BaseModel,
    Field,
    ValidationError,
)

from keblm_ray.sources.ontologies.terms import (
    IS_A,
    SYNONYM_SCOPES,
    Entry,
    Header,
    Label,
    Link,
    Synonym,
    Term,
)
from keblm_ray.sources.reading.files import (
    InputFile,
)
from keblm_ray.sources.reading.objects import read_json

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
"""This names the list of a `Term` that each property adds to."""
WORDED = {*SCOPES, *(iri for iri in FIELDS if FIELDS[iri] in ("names", "definitions", "comments"))}
"""The values of these properties are in some language."""

_OBO_IRI = re.compile(r"https?://purl\.obolibrary\.org/obo/([^/#]+?)_([^/#_]+)")
_NUMBERED_IRI = re.compile(r"https?://\S+[/#]([A-Za-z][A-Za-z0-9]*)_(\d{3,})|.*/(Orphanet)_(\d+)")


def short_id(iri: str) -> str:
    """Shortens `…/obo/DOID_162` to `DOID:162`, and likewise `…/EFO_0000001`. Other IRIs stay."""
    found = _OBO_IRI.fullmatch(iri) or _NUMBERED_IRI.fullmatch(iri)
    return ":".join(filter(None, found.groups())) if found else iri


def annotate(term: Term, property: str, value: str, synonym_type: str = "") -> None:
    """Records a property's value in the term, if it is one that we read."""
    value = " ".join(value.split())
    if property in SCOPES:
        term.synonyms.append(Synonym(value, SCOPES[property], synonym_type))
    elif property in FIELDS:
        is_id = FIELDS[property] == "replaced_by"
        getattr(term, FIELDS[property]).append(short_id(value) if is_id else value)
    elif property == f"{OWL}deprecated":
        term.is_obsolete |= value.lower() in ("true", "1")


def in_obo_order(synonyms: list[Synonym]) -> list[Synonym]:
    """Sorts synonyms as an OBO release does, so that each form gives its rows in one order."""
    return sorted(synonyms, key=lambda synonym: (synonym.text.lower(), synonym.text))


_NOT_OF_CLASSES = ("subPropertyOf", "inverseOf", "type")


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


class _Node(BaseModel):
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
    nodes: list[_Node] = []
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
    links: dict[str, list[Link]] = {}
    for edge in (edge for graph in graphs for edge in graph.edges):
        if edge.pred not in _NOT_OF_CLASSES and not edge.obj.endswith("owl#Thing"):
            relation = IS_A if edge.pred.endswith("#subClassOf") else short_id(edge.pred)
            links.setdefault(edge.sub, []).append(Link(relation, short_id(edge.obj)))
    relations = {edge.pred for graph in graphs for edge in graph.edges}
    for node in (node for graph in graphs for node in graph.nodes):
        type = node.type or ("PROPERTY" if node.id in relations else "CLASS")
        if type == "PROPERTY" and node.lbl:
            yield Label(short_id(node.id), node.lbl)
        elif type == "CLASS":
            term = _graph_term(node, links.pop(node.id, []))
            term.is_described = term != Term(term.id)
            yield term


def _graph_term(node: _Node, links: list[Link]) -> Term:
    meta = node.meta or _Meta.model_validate({})
    term = Term(
        short_id(node.id),
        names=_single_spaced([node.lbl] if node.lbl else []),
        definitions=_single_spaced([meta.definition.val] if meta.definition else []),
        comments=_single_spaced(meta.comments),
        xrefs=_single_spaced([xref.val for xref in meta.xrefs]),
        links=links,
        is_obsolete=meta.deprecated,
    )
    for synonym in meta.synonyms:
        property = OBO_IN_OWL + (synonym.pred.rpartition("#")[2] or "hasSynonym")
        annotate(term, property, synonym.val, short_id(synonym.synonym_type))
    for value in meta.others:
        annotate(term, value.pred, value.val)
    term.synonyms = in_obo_order(term.synonyms)
    return term


def _single_spaced(texts: list[str]) -> list[str]:
    return [" ".join(text.split()) for text in texts]
