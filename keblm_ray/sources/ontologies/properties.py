"""What the IRIs of OWL and of OBO Graph JSON mean, by the OBO format's mapping to OWL."""

import re

from keblm_ray.sources.ontologies.terms import Synonym, Term

OBO, OBO_IN_OWL = "http://purl.obolibrary.org/obo/", "http://www.geneontology.org/formats/oboInOwl#"
RDF, RDFS = "http://www.w3.org/1999/02/22-rdf-syntax-ns#", "http://www.w3.org/2000/01/rdf-schema#"
OWL, SKOS = "http://www.w3.org/2002/07/owl#", "http://www.w3.org/2004/02/skos/core#"
_NCIT, _EFO = "http://ncicb.nci.nih.gov/xml/owl/EVS/Thesaurus.owl#", "http://www.ebi.ac.uk/efo/"

LICENCES = ("http://purl.org/dc/terms/license", "http://purl.org/dc/elements/1.1/license")
SCOPES = {
    **{f"{OBO_IN_OWL}has{x}Synonym": x.upper() for x in ("Exact", "Narrow", "Broad", "Related")},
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
"""The list of a `Term` that each property adds to."""
WORDED = {
    *SCOPES,
    *(iri for iri, own in FIELDS.items() if own in ("names", "definitions", "comments")),
}
"""The properties whose values are in some language."""

_OBO_IRI = re.compile(r"https?://purl\.obolibrary\.org/obo/([^/#]+?)_([^/#_]+)")
_NUMBERED_IRI = re.compile(r"https?://\S+[/#]([A-Za-z][A-Za-z0-9]*)_(\d{3,})|.*/(Orphanet)_(\d+)")


def short_id(iri: str) -> str:
    """`…/obo/DOID_162` is `DOID:162`, and `…/efo/EFO_0000001` is `EFO:0000001`. Others stay."""
    found = _OBO_IRI.fullmatch(iri) or _NUMBERED_IRI.fullmatch(iri)
    return ":".join(filter(None, found.groups())) if found else iri


def annotate(term: Term, property: str, value: str, synonym_type: str = "") -> None:
    value = " ".join(value.split())
    if property in SCOPES:
        term.synonyms.append(Synonym(value, SCOPES[property], synonym_type))
    elif property in FIELDS:
        is_id = FIELDS[property] == "replaced_by"
        getattr(term, FIELDS[property]).append(short_id(value) if is_id else value)
    elif property == f"{OWL}deprecated":
        term.is_obsolete |= value.lower() in ("true", "1")


def in_obo_order(synonyms: list[Synonym]) -> list[Synonym]:
    """As an OBO release lists them, so that each form gives its rows in one order."""
    return sorted(synonyms, key=lambda synonym: (synonym.text.lower(), synonym.text))
