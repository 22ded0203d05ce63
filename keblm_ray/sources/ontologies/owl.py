"""The terms of an OWL ontology in RDF/XML."""

from collections.abc import Iterator

from keblm_ray.reading.files import InputFile
from keblm_ray.sources.ontologies.properties import (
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
from keblm_ray.sources.ontologies.rdf_xml import TYPE, Literal, Node, read_nodes
from keblm_ray.sources.ontologies.terms import (
    IS_A,
    NOT_OF_ALL,
    Entry,
    Header,
    Label,
    Link,
    Restriction,
    Term,
    TypedSynonym,
)

CLASSES = {f"{OWL}Class", f"{RDFS}Class", f"{SKOS}Concept", f"{OWL}DeprecatedClass"}
PROPERTIES = {f"{OWL}ObjectProperty", f"{OWL}AnnotationProperty", f"{RDF}Property"}
_AT_LEAST = (f"{OWL}qualifiedCardinality", f"{OWL}minQualifiedCardinality")


def entries(file: InputFile, language: str) -> Iterator[Entry]:
    for node in read_nodes(file):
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
            own = value.language.partition("-")[0].lower()
            if own and own != language.lower() and property in WORDED:
                term.left_out.append("text in another language")
            else:
                annotate(term, property, value.text)
        elif property == f"{RDFS}subClassOf":
            _add_parent(term, value)
        elif property == f"{SKOS}broader" and value.has_iri:
            term.links.append(Link("is_narrower_than", short_id(value.id)))
        elif property == f"{OWL}equivalentClass" and not value.has_iri:
            term.left_out.append(NOT_OF_ALL)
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
        term.left_out.append(NOT_OF_ALL)


def _link(restriction: Node) -> Link | None:
    """If it says that the relation holds to some member of a named class."""
    relation, tail = (
        restriction.first(f"{OWL}onProperty"),
        restriction.first(f"{OWL}someValuesFrom"),
    )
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
