"""A mapping as SSSOM/TSV: a header of YAML in comments, and then a row for each term."""

import csv
import io
import re
from importlib.metadata import version
from typing import NamedTuple
from urllib.parse import quote

import yaml

from keblm_ray.inference.mapping import MappedTerm, VocabularyMapping
from keblm_ray.inference.spreadsheet import as_text
from keblm_ray.sources.base import Source
from keblm_ray.sources.umls import is_rxnorm
from keblm_ray.sources.umls_names import UmlsNames
from keblm_ray.store import Location, fingerprint

COLUMNS = (
    *("subject_id", "subject_label", "predicate_id", "object_id", "object_label"),
    *("mapping_justification", "confidence", "similarity_score", "comment"),
)
PREDICATES = {"accept": "skos:exactMatch", "review": "skos:closeMatch"}
JUSTIFICATION = "semapv:SemanticSimilarityThresholdMatching"
WELL_KNOWN = {
    "MESH": "http://id.nlm.nih.gov/mesh/",
    "OMIM": "https://omim.org/entry/",
    "UMLS": "https://uts.nlm.nih.gov/uts/umls/concept/",
}


class Vocabulary(NamedTuple):
    name: str
    """The prefix for those of its ids that have none."""
    is_obo: bool


class Curies:
    """SSSOM wants a prefix on each id, and the IRI that each prefix stands for."""

    def __init__(self) -> None:
        self.iris = {"file": "urn:keblm:file:"}

    def of(self, id: str, vocabulary: Vocabulary) -> str:
        found = re.fullmatch(r"([A-Za-z_][\w.]*):(?!//)(.+)", id, re.ASCII | re.DOTALL)
        prefix, local = found.groups() if found else (vocabulary.name, id)
        is_obo = found and vocabulary.is_obo
        own = f"http://purl.obolibrary.org/obo/{prefix}_" if is_obo else f"urn:keblm:{prefix}:"
        self.iris.setdefault(prefix, WELL_KNOWN.get(prefix, own))
        local = quote(local, safe=":" if found else "")
        return f"{prefix}:{local}" if local[0].isalnum() else f"{prefix}:_{local}"


def write_sssom(mapping: VocabularyMapping, out: Location) -> None:
    curies = Curies()
    subject, target = _vocabularies(mapping)
    rows = [_row(each, subject, target, curies) for each in mapping.terms]
    header = {
        "curie_map": curies.iris,
        "mapping_set_id": f"https://w3id.org/sssom/mappings/{fingerprint(rows)}",
        "license": "https://w3id.org/sssom/license/unspecified",
        "subject_source": f"file:{subject.name}",
        "object_source": f"file:{target.name}",
        "mapping_tool": "keblm-ray",
        "mapping_tool_version": version("keblm-ray"),
    }
    with out.writing() as stream, io.TextIOWrapper(stream, "utf-8", newline="") as text:
        text.writelines(
            f"#{line}\n" for line in yaml.safe_dump(header, sort_keys=False).splitlines()
        )
        csv.writer(text, delimiter="\t", lineterminator="\n").writerows([COLUMNS, *rows])


def _row(
    mapped: MappedTerm, source: Vocabulary, dictionary: Vocabulary, curies: Curies
) -> list[str]:
    term, link = mapped.term, mapped.link
    subject = [curies.of(term.concept_id, source), _cell(term.label)]
    if link.decision == "none":
        return [*subject, "skos:exactMatch", "sssom:NoTermFound", "", JUSTIFICATION, "", "", "none"]
    best = link.candidates[0]
    target = [curies.of(best.concept_id, dictionary), _cell(best.label)]
    numbers = [f"{link.confidence:.3f}", f"{max(best.score, 0):.4f}"]
    tie = f", and {best.ties:,} more as well" if best.ties else ""
    comment = _cell(f"{link.decision}: {mapped.name} matches {best.name}{tie}")
    return [*subject, PREDICATES[link.decision], *target, JUSTIFICATION, *numbers, comment]


def _vocabularies(mapping: VocabularyMapping) -> tuple[Vocabulary, Vocabulary]:
    """Each is named after its file, unless that would give two files one name."""
    own, [first, *others] = _name(mapping.source), map(_name, mapping.targets)
    name = "merged" if others else first
    if name == own != "UMLS":
        name += "_target"
    is_obo = any(each.format == "obo" for each in mapping.targets)
    return Vocabulary(own, mapping.source.format == "obo"), Vocabulary(name, is_obo)


def _name(source: Source) -> str:
    if isinstance(source, UmlsNames) and source.ids == "cui":
        return "RXNORM" if is_rxnorm(source.files()[0]) else "UMLS"
    stem = re.sub(r"\W", "_", source.public_path.partition(".")[0], flags=re.ASCII)
    return stem if stem[:1].isalpha() else f"_{stem}"


def _cell(text: str) -> str:
    return as_text(" ".join(text.split()))
