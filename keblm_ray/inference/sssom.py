"""A mapping as SSSOM/TSV: a header of YAML in comments, and then a row for each term."""

import csv
import io
import re
from importlib.metadata import version
from urllib.parse import quote

import yaml

from keblm_ray.inference.mapping import MappedTerm, VocabularyMapping
from keblm_ray.inference.spreadsheet import as_text
from keblm_ray.sources.base import Source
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


class Curies:
    """SSSOM wants a prefix on each id, and the IRI that each prefix stands for."""

    def __init__(self) -> None:
        self.iris = {"file": "urn:keblm:file:"}

    def of(self, id: str, sources: list[Source]) -> str:
        """An id without a prefix gets the name of its file."""
        if found := re.fullmatch(r"([A-Za-z_][\w.]*):(?!//)(.+)", id, re.ASCII | re.DOTALL):
            prefix, local = found.groups()
        else:
            prefix, local = _stem(sources), id
        is_obo = found and any(source.format == "obo" for source in sources)
        own = f"http://purl.obolibrary.org/obo/{prefix}_" if is_obo else f"urn:keblm:{prefix}:"
        self.iris.setdefault(prefix, WELL_KNOWN.get(prefix, own))
        local = quote(local, safe=":" if found else "")
        return f"{prefix}:{local}" if local[0].isalnum() else f"{prefix}:_{local}"


def write_sssom(mapping: VocabularyMapping, out: Location) -> None:
    curies = Curies()
    rows = [_row(each, mapping, curies) for each in mapping.terms]
    header = {
        "curie_map": curies.iris,
        "mapping_set_id": f"https://w3id.org/sssom/mappings/{fingerprint(rows)}",
        "license": "https://w3id.org/sssom/license/unspecified",
        "subject_source": f"file:{_stem([mapping.source])}",
        "object_source": f"file:{_stem(mapping.targets)}",
        "mapping_tool": "keblm-ray",
        "mapping_tool_version": version("keblm-ray"),
    }
    with out.writing() as stream, io.TextIOWrapper(stream, "utf-8", newline="") as text:
        text.writelines(
            f"#{line}\n" for line in yaml.safe_dump(header, sort_keys=False).splitlines()
        )
        csv.writer(text, delimiter="\t", lineterminator="\n").writerows([COLUMNS, *rows])


def _row(mapped: MappedTerm, mapping: VocabularyMapping, curies: Curies) -> list[str]:
    term, link = mapped.term, mapped.link
    subject = [curies.of(term.concept_id, [mapping.source]), _cell(term.label)]
    if link.decision == "none":
        return [*subject, "skos:exactMatch", "sssom:NoTermFound", "", JUSTIFICATION, "", "", "none"]
    best = link.candidates[0]
    target = [curies.of(best.concept_id, mapping.targets), _cell(best.label)]
    numbers = [f"{link.confidence:.3f}", f"{max(best.score, 0):.4f}"]
    tie = f", and {best.ties:,} more as well" if best.ties else ""
    comment = _cell(f"{link.decision}: {mapped.name} matches {best.name}{tie}")
    return [*subject, PREDICATES[link.decision], *target, JUSTIFICATION, *numbers, comment]


def _stem(sources: list[Source]) -> str:
    if not sources:
        return "dictionary"
    if sources[0].format == "umls" and getattr(sources[0], "ids", "cui") == "cui":
        return "UMLS"
    stem = re.sub(r"\W", "_", sources[0].public_path.partition(".")[0], flags=re.ASCII)
    return stem if stem[:1].isalpha() else f"_{stem}"


def _cell(text: str) -> str:
    return as_text(" ".join(text.split()))
