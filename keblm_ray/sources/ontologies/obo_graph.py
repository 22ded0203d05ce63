"""The terms of an ontology in OBO Graph JSON."""

from collections.abc import Iterator

from pydantic import BaseModel, Field, ValidationError

from keblm_ray.reading.files import InputFile
from keblm_ray.reading.json_files import read_json
from keblm_ray.sources.ontologies.properties import (
    LICENCES,
    OBO_IN_OWL,
    annotate,
    in_obo_order,
    short_id,
)
from keblm_ray.sources.ontologies.terms import IS_A, Entry, Header, Label, Link, Term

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


def entries(file: InputFile) -> Iterator[Entry]:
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
            term = _term(node, links.pop(node.id, []))
            term.is_described = term != Term(term.id)
            yield term


def _term(node: _Node, links: list[Link]) -> Term:
    meta = node.meta or _Meta.model_validate({})
    term = Term(
        short_id(node.id),
        names=_spaced([node.lbl] if node.lbl else []),
        definitions=_spaced([meta.definition.val] if meta.definition else []),
        comments=_spaced(meta.comments),
        xrefs=_spaced([each.val for each in meta.xrefs]),
        links=links,
        is_obsolete=meta.deprecated,
    )
    for each in meta.synonyms:
        property = OBO_IN_OWL + (each.pred.rpartition("#")[2] or "hasSynonym")
        annotate(term, property, each.val, short_id(each.synonym_type))
    for each in meta.others:
        annotate(term, each.pred, each.val)
    term.synonyms = in_obo_order(term.synonyms)
    return term


def _spaced(texts: list[str]) -> list[str]:
    return [" ".join(text.split()) for text in texts]
