"""Mapping one vocabulary onto another, by names alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from keblm_ray.inference.linkers import Dictionaries, OneDictionary, sources_of
from keblm_ray.inference.model import Model, linking
from keblm_ray.inference.texts import in_blocks
from keblm_ray.linking.candidate import Link
from keblm_ray.linking.dictionary import Concept, Dictionary
from keblm_ray.linking.linker import Linker, Part
from keblm_ray.linking.ranking import TIE
from keblm_ray.sources.base import Source


class MappedTerm(NamedTuple):
    term: Concept
    name: str
    """The one of its names that matched best."""
    link: Link


@dataclass(frozen=True)
class VocabularyMapping:
    source: Source
    targets: list[Source]
    terms: list[MappedTerm]


def map_vocabulary(
    model: Model, vocabulary: OneDictionary, dictionary: Dictionaries, accept_at: float
) -> VocabularyMapping:
    [source] = sources_of(vocabulary)
    terms = Dictionary.read([source], strip_punctuation=False)
    with linking(model, dictionary, None, accept_at) as linker:
        threshold = linker.calibration.threshold(accept_at)
        mapped = [
            MappedTerm(term, best.text, linker.decided([best], 1, threshold))
            for term, best in best_matches(terms, linker.linker)
        ]
    return VocabularyMapping(source, sources_of(dictionary), mapped)


def best_matches(terms: Dictionary, linker: Linker) -> Iterator[tuple[Concept, Part]]:
    """Each term, with the best match that any of its names has.

    On terms of Mondo, that was right more often than a vote of the names, or their mean score.
    """
    rows = terms.names.sort_by("concept").to_pydict()
    by_term = groupby(zip(rows["concept"], rows["name"], strict=True), key=lambda row: row[0])
    named = (
        (term, list(dict.fromkeys([term.label, *(name for _, name in own)])))
        for term, (_, own) in zip(
            terms.concepts_at(range(len(terms.concepts))), by_term, strict=True
        )
    )
    for block in in_blocks(named, size=lambda each: sum(map(len, each[1]))):
        found = iter(linker.match([name for _, names in block for name in names], 2))
        for term, names in block:
            yield term, _best([Part(name, next(found)) for name in names])


def _best(names: list[Part]) -> Part:
    """Of equally good names, the first. If they point to other concepts, those tie."""
    matched = [each for each in names if each.matches]
    if not matched:
        return names[0]
    most = max(each.matches[0].rank_score for each in matched)
    equals = [each for each in matched if most - each.matches[0].rank_score < TIE]
    text, (first, *others) = equals[0]
    rivals = len({each.matches[0].name.concept for each in equals}) - 1
    return Part(text, [replace(first, ties=max(first.ties, rivals)), *others])
