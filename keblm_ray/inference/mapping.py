"""Maps one vocabulary onto another by names alone, and writes the mapping as SSSOM/TSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.metadata import version
from itertools import chain, groupby

import pyarrow as pa
import pyarrow.compute as pc
import yaml

from keblm_ray.inference.curies import Namespace, namespaces
from keblm_ray.inference.dictionaries import Dictionaries, OneDictionary, sources_of
from keblm_ray.inference.model import Model, open_linker
from keblm_ray.inference.spreadsheet import escape_formula
from keblm_ray.inference.texts import in_batches
from keblm_ray.linking.calibration import has_conflict
from keblm_ray.linking.candidate import Link
from keblm_ray.linking.dictionary import Concept, Dictionary
from keblm_ray.linking.linker import TIE, Linker, Match, MentionPart
from keblm_ray.linking.normalization import is_acronym
from keblm_ray.store import Location, fingerprint
from keblm_ray.store.outputs import EditableOutput

COLUMNS = (
    *("subject_id", "subject_label", "predicate_id", "object_id", "object_label"),
    *("mapping_justification", "confidence", "similarity_score", "comment"),
)
PREDICATES = {"accept": "skos:exactMatch", "review": "skos:closeMatch"}
JUSTIFICATION = "semapv:SemanticSimilarityThresholdMatching"
_PADDED_ACRONYM = re.compile(
    r"[A-Z]{2,3}(?:[ ,-]+(?:(?i:syndrome|disease|type)|\d+[A-Za-z]?|[IVX]+))+"
)
"""Matches "AS syndrome" and "NS type 1", which say no more than their acronyms."""


def map_vocabulary(
    model: Model,
    vocabulary: OneDictionary,
    targets: Dictionaries,
    accept_at: float,
    out: Location | EditableOutput,
) -> Counter[str]:
    """Writes a row for each term of `vocabulary`, and returns the count of each decision."""
    [source] = sources_of(vocabulary)
    terms = Dictionary.read([source], strip_punctuation=False)
    with open_linker(model, targets, None, accept_at) as linker:
        matches = list(best_matches(terms, linker.linker))
        links = linker.judge(([best] for _, best in matches), 1, accept_at)
    subjects, objects = namespaces(source, sources_of(targets))
    rows = [
        _row(term, best.text, link, subjects, objects)
        for (term, best), link in zip(matches, links, strict=True)
    ]
    header = {
        "curie_map": subjects.curie_map,
        "mapping_set_id": f"https://w3id.org/sssom/mappings/{fingerprint(rows)}",
        "license": "https://w3id.org/sssom/license/unspecified",
        "subject_source": f"file:{subjects.name}",
        "object_source": f"file:{objects.name}",
        "mapping_tool": "keblm-ray",
        "mapping_tool_version": version("keblm-ray"),
    }
    comments = yaml.safe_dump(header, sort_keys=False).splitlines()
    with out.writing() as stream, io.TextIOWrapper(stream, "utf-8", newline="") as text:
        text.writelines(f"#{line}\n" for line in comments)
        csv.writer(text, delimiter="\t", lineterminator="\n").writerows([COLUMNS, *rows])
    return Counter(link.decision for link in links)


def best_matches(terms: Dictionary, linker: Linker) -> Iterator[tuple[Concept, MentionPart]]:
    """Yields each term, with the best match that any of its names has.

    On terms of Mondo, that was right more often than a vote of the names, or their mean score.
    """
    table = terms.names.sort_by("concept").to_pydict()
    groups = groupby(zip(table["concept"], table["name"], strict=True), key=lambda row: row[0])
    concepts = terms.concepts_at(range(len(terms.concepts)))
    named = (
        (term, list(dict.fromkeys([term.label, *(name for _, name in rows)])))
        for term, (_, rows) in zip(concepts, groups, strict=True)
    )
    for batch in in_batches(named, size=lambda entry: sum(map(len, entry[1]))):
        found = iter(linker.match([name for _, names in batch for name in names], 2))
        linked = [[MentionPart(name, next(found)) for name in names] for _, names in batch]
        targets = (name.matches[0].name.concept for name in chain(*linked) if _shares_acronym(name))
        spelt_out = _with_full_names(linker.dictionary, targets)
        for (term, _), names in zip(batch, linked, strict=True):
            yield term, _best(_telling(names, spelt_out))


def _telling(names: list[MentionPart], spelt_out: set[int]) -> list[MentionPart]:
    """Leaves out a term's acronyms, unless it or the concept that shares one has no full name.

    An acronym would add nothing to full names that are merely alike, since acute renal failure
    and acute respiratory failure are both ARF. The concepts `spelt_out` have a full name.
    """
    full = [name for name in names if not (is_acronym(name.text) or _shares_acronym(name))]
    shared = filter(_shares_acronym, names)
    bare = [name for name in shared if name.matches[0].name.concept not in spelt_out]
    is_named = any(match.is_equal for name in full for match in name.matches[:1])
    return (full if is_named else full + bare) or names


def _shares_acronym(name: MentionPart) -> bool:
    return any(match.is_equal and _is_abbreviated(match) for match in name.matches[:1])


def _is_abbreviated(match: Match) -> bool:
    """A concept's label, such as "KBG syndrome", may be the only name that anyone uses."""
    name = match.name.name
    return match.is_acronym or (
        name != match.concept.label and bool(_PADDED_ACRONYM.fullmatch(name))
    )


def _with_full_names(dictionary: Dictionary, concepts: Iterable[int]) -> set[int]:
    """Returns those of the concepts that have a name that is no acronym."""
    is_wanted = pc.is_in(dictionary.names["concept"], pa.array(set(concepts), pa.int32()))
    rows = dictionary.names.filter(is_wanted).to_pylist()
    return {row["concept"] for row in rows if not is_acronym(row["name"])}


def _best(names: list[MentionPart]) -> MentionPart:
    """Returns the first of equally good names. If they point to other concepts, those tie."""
    matched = [name for name in names if name.matches]
    if not matched:
        return names[0]
    matched = [name for name in matched if not has_conflict(name.matches[0])] or matched
    highest = max(name.matches[0].rank_score for name in matched)
    equals = [name for name in matched if highest - name.matches[0].rank_score < TIE]
    text, (first, *others) = equals[0]
    ties = len({name.matches[0].name.concept for name in equals}) - 1
    return MentionPart(text, [replace(first, ties=max(first.ties, ties)), *others])


def _row(
    term: Concept, name: str, link: Link, subjects: Namespace, objects: Namespace
) -> list[str]:
    subject = [subjects.curie(term.concept_id), _cell(term.label)]
    if link.decision == "none":
        return [*subject, "skos:exactMatch", "sssom:NoTermFound", "", JUSTIFICATION, "", "", "none"]
    best = link.candidates[0]
    target = [objects.curie(best.concept_id), _cell(best.label)]
    numbers = [f"{link.confidence:.3f}", f"{max(best.score, 0):.4f}"]
    tie = f", and {best.ties:,} more as well" if best.ties else ""
    comment = _cell(f"{link.decision}: {name} matches {best.name}{tie}")
    return [*subject, PREDICATES[link.decision], *target, JUSTIFICATION, *numbers, comment]


def _cell(text: str) -> str:
    return escape_formula(" ".join(text.split()))
