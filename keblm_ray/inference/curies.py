"""Turns the ids of two vocabularies into CURIEs, which SSSOM requires.

Each IRI that a file states can be had back from its CURIE. The `curies` package converts by a known
map of prefixes, while ours must be found in the files, or invented.
"""

import re
from dataclasses import dataclass
from itertools import chain, count
from typing import NamedTuple
from urllib.parse import quote

from keblm_ray.sources.base import Source
from keblm_ray.sources.obo import Obo
from keblm_ray.sources.ontologies.owl import OBO, OWL, RDF, RDFS, SKOS, short_id
from keblm_ray.sources.umls import UmlsNames, is_rxnorm

WELL_KNOWN_BASES = {
    "EFO": "http://www.ebi.ac.uk/efo/EFO_",
    "MESH": "http://id.nlm.nih.gov/mesh/",
    "NCIT": f"{OBO}NCIT_",
    "OMIM": "https://omim.org/entry/",
    "Orphanet": "http://www.orpha.net/ORDO/Orphanet_",
    "UMLS": "https://uts.nlm.nih.gov/uts/umls/concept/",
}
BUILT_IN_BASES = {
    **{"owl": OWL, "rdf": RDF, "rdfs": RDFS, "skos": SKOS},
    **{"semapv": "https://w3id.org/semapv/vocab/", "sssom": "https://w3id.org/sssom/"},
}
"""SSSOM lets no file give these prefixes another meaning."""
_IRI = re.compile(r"(?:[A-Za-z][\w+.-]*://|urn:)\S+")
_CURIE = re.compile(r"([A-Za-z_][\w.-]*):(?!//)(.+)", re.ASCII | re.DOTALL)
_LAST_PART = re.compile(r"(.*[/#=:]\W*)(\w.*)", re.ASCII)
"""Readers of SSSOM want a local part to begin with a letter or a digit."""


class Address(NamedTuple):
    """Splits an IRI into a base and a local part, and suggests a prefix for the base."""

    prefix: str
    base: str
    local: str


@dataclass(frozen=True)
class Namespace:
    """Gives the CURIEs of one side of a mapping."""

    name: str
    """An id without a prefix gets this one."""
    addresses: dict[str, Address]
    """Holds the address of each id that is from an ontology."""
    bases: dict[str, str]
    """A table's id that has one of these prefixes has this base."""
    curie_map: dict[str, str]
    """Holds the base of each prefix used so far. Both sides share it."""

    def curie(self, id: str) -> str:
        """Returns the id's CURIE. A prefix that already has another base gets a number."""
        prefix, base, local = self.addresses.get(id) or _address(id, "", self.name, self.bases)
        taken = self.curie_map | BUILT_IN_BASES
        same = (other for other in taken if taken[other] == base)
        numbered = (f"{prefix}_{number}" for number in count(2))
        free = (other for other in chain([prefix], numbered) if other not in taken)
        prefix = next(chain(same, free))
        self.curie_map[prefix] = base
        return f"{prefix}:{local}"


def namespaces(source: Source, targets: list[Source]) -> tuple[Namespace, Namespace]:
    """Names each side after its file, unless that would give two files one name."""
    source_name, [first, *others] = _name(source), map(_name, targets)
    target_name = "merged" if others else first
    if target_name == source_name != "UMLS":
        target_name += "_target"
    subjects, objects = _addresses([source], source_name), _addresses(targets, target_name)
    addresses = chain(subjects.values(), objects.values())
    invented = source_name, target_name
    stated = {prefix: base for prefix, base, _ in addresses if prefix not in invented}
    shared = WELL_KNOWN_BASES | stated, {"file": "urn:keblm:file:"}
    return Namespace(source_name, subjects, *shared), Namespace(target_name, objects, *shared)


def _addresses(sources: list[Source], name: str) -> dict[str, Address]:
    """Returns the addresses of the ontologies' ids. OBO has its own base for any other prefix."""
    iris = (source.iris().items() for source in reversed(sources) if isinstance(source, Obo))
    return {id: _address(id, iri, name, WELL_KNOWN_BASES, OBO + "{}_") for id, iri in chain(*iris)}


def _address(
    id: str, iri: str, name: str, bases: dict[str, str], other_base: str = "urn:keblm:{}:"
) -> Address:
    """Splits the IRI, if there is one. Otherwise it percent-encodes what a CURIE cannot hold."""
    if _IRI.fullmatch(iri := iri or id):
        found = _CURIE.fullmatch(short_id(id))
        if found and found[1] != "urn" and iri.endswith(found[2]):
            return Address(found[1].replace("-", "_"), iri.removesuffix(found[2]), found[2])
        if parts := _LAST_PART.fullmatch(iri):
            return Address(name, *parts.groups())
    found = _CURIE.fullmatch(id)
    prefix, local = found.groups() if found else (name, id)
    base = bases.get(prefix) or (other_base if found else "urn:keblm:{}:").format(prefix)
    local = quote(local, safe=":" if found else "")
    return Address(prefix.replace("-", "_"), base, local if local[0].isalnum() else f"_{local}")


def _name(source: Source) -> str:
    if isinstance(source, UmlsNames) and source.ids == "cui":
        return "RXNORM" if is_rxnorm(source.files()[0]) else "UMLS"
    stem = re.sub(r"\W", "_", source.public_path.partition(".")[0], flags=re.ASCII)
    return stem if stem[:1].isalpha() else f"_{stem}"
