"""Links mentions. `finetune` and `evaluate` score this linker, and the other commands use it."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from keblm_ray.linking.acronyms import WrittenName, case_disagrees, rests_on_acronym
from keblm_ray.linking.approximate import ApproximateIndex, Keep, is_approximate
from keblm_ray.linking.candidate import Candidate
from keblm_ray.linking.dictionary import Concept, Dictionary, Name
from keblm_ray.linking.index import EmbedBlock, Hit, Index, Vectors
from keblm_ray.linking.normalization import is_acronym, split_composite, visible
from keblm_ray.linking.quantities import Agreement, agreement, quantities
from keblm_ray.linking.settings import LinkerSettings, Splitting
from keblm_ray.linking.wording import are_opposites, have_same_words
from keblm_ray.model.encoder import Encoder

MIN_DEPTH, MAX_DEPTH = 10, 640
"""A search finds MIN_DEPTH concepts at first, and ties make it find up to MAX_DEPTH."""
HITS_AT_ONCE = 2**19
TIE = 2e-6
"""Scores that differ by less are equal, since a vector's last bits depend on its batch."""
_WORD = re.compile(r"[^\W_]+")


@dataclass(frozen=True)
class Match:
    """Holds a concept's nearest name, with all that ranks it and all that speaks against it."""

    row: int
    name: Name
    concept: Concept
    cosine: float
    rank_score: float
    mention: str
    """Gives the mention as it was written."""
    text: str
    """Gives the mention, normalized."""
    has_case: bool
    """This is false if the dictionary is all in one case."""
    refusals: int
    """This many labelled mentions with the mention's text had no concept at all."""
    ties: int = 0

    @property
    def is_equal(self) -> bool:
        """An equal name is the same text as the mention, once both are normalized."""
        return self.name.text == self.text

    @property
    def numbers_disagree(self) -> bool:
        """Says whether numbers, units or signs differ, as in "stage IV" and "stage 1"."""
        return self._agreement == "different"

    @property
    def numbers_missing(self) -> bool:
        """Says whether only one has some number or unit, as in "diabetes" and "diabetes 2"."""
        return self._agreement == "missing"

    @property
    def differs_only_in_numbers(self) -> bool:
        """Says whether the words are equal, and only numbers, units or signs are not."""
        words = quantities(self.text).words
        return bool(words) and not self.is_equal and words == quantities(self.name.text).words

    @cached_property
    def has_same_words(self) -> bool:
        """Says whether they differ only in plurals, spaces or a harmless order of their words."""
        return have_same_words(self.mention, self.name.name)

    @cached_property
    def is_opposite(self) -> bool:
        """Says whether one excludes the other, as "hypokalemia" does "hyperkalemia"."""
        return not self.is_equal and are_opposites(self.text, self.name.text)

    @cached_property
    def is_acronym(self) -> bool:
        """Says whether the mention or the name is only a short acronym, such as "MS"."""
        return rests_on_acronym(self.mention, self._written)

    @cached_property
    def case_disagrees(self) -> bool:
        """Says whether the case may make them different words, as in "all" and "ALL"."""
        is_as_labelled = self.name.is_added and self.name.name == self.mention
        return not is_as_labelled and case_disagrees(self.mention, self._written)

    @cached_property
    def sort_key(self) -> tuple[bool, float, bool, bool, int, bool]:
        """Equal names come first, and are told apart by their case, their uses and their letters.

        "cAMP" is not "CAMP", and a dictionary may have both "RNase III" and "RNase 3".
        """
        if not self.is_equal:
            return False, self.rank_score, False, False, self.name.uses, False
        mention, name = (_WORD.findall(visible(text)) for text in (self.mention, self.name.name))
        is_symbol = len(self.text) == 2 and self.mention.istitle()
        is_short_acronym = len(self.text) <= 4 and is_acronym(self.mention)
        has_capitals = (is_symbol or is_short_acronym) and mention == name
        has_letters = "".join(mention).lower() == "".join(name).lower()
        fits_case = not self.case_disagrees
        return True, self.rank_score, fits_case, has_capitals, self.name.uses, has_letters

    @cached_property
    def _agreement(self) -> Agreement:
        return agreement(quantities(self.text), quantities(self.name.text))

    @property
    def _written(self) -> WrittenName:
        return WrittenName(self.name.name, self.concept.label, self.has_case)

    def candidate(self) -> Candidate:
        return _candidate([self])


class MentionPart(NamedTuple):
    """Holds a mention, or one part of a composite, with its matches, best first."""

    text: str
    matches: list[Match]


class Linker:
    """Ranks a dictionary's concepts. Without an encoder it uses TF-IDF alone, as a baseline.

    `embed` decides where the names' vectors are kept. By default the encoder holds them. `keep`
    does the same for the index of a large dictionary, which `exact` rules out.
    """

    def __init__(
        self,
        dictionary: Dictionary,
        encoder: Encoder | None,
        settings: LinkerSettings,
        embed: EmbedBlock | None = None,
        keep: Keep | None = None,
        exact: bool = False,
    ) -> None:
        self.dictionary, self.encoder, self.settings = dictionary, encoder, settings
        columns = "text", "concept", "quantities"
        texts, concepts, offered = (dictionary.names[key].combine_chunks() for key in columns)
        embed = embed or (partial(vectors_in_memory, encoder, settings) if encoder else None)
        names, weight = (texts, concepts.to_numpy()), settings.ngram_weight
        self.index: Index
        with torch.no_grad():
            if encoder and embed and not exact and is_approximate(len(texts), encoder.device):
                self.index = ApproximateIndex(*names, embed, weight, offered, keep)
            else:
                self.index = Index(*names, embed, weight, offered)

    def link(
        self, mentions: Sequence[str], top: int, splitting: Splitting
    ) -> list[list[MentionPart]]:
        """Returns each mention's parts, with at least two matches if there are two concepts."""
        split = split_mentions(mentions, self.dictionary, splitting)
        texts = list(dict.fromkeys(chain(*split)))
        found = dict(zip(texts, self.match(texts, max(2, top)), strict=True))
        return [[MentionPart(text, found[text]) for text in parts] for parts in split]

    def match(
        self, mentions: Sequence[str], top: int, hidden: Sequence[int] = ()
    ) -> list[list[Match]]:
        """Returns each mention's best concepts, as if the dictionary lacked the rows `hidden`."""
        spelt = list(map(self.dictionary.normalize, mentions))
        # Only the batches that have a quantity pay for its penalties.
        texts = sorted(dict.fromkeys(spelt), key=lambda text: bool(quantities(text).stated))
        with torch.no_grad():
            found = self._search(self._readable(texts), top, hidden)
        hits = {text: found.get(text, []) for text in texts}
        ranking = _Ranking(self.dictionary, hits, set(hidden))
        return [ranking.of(*pair, top) for pair in zip(mentions, spelt, strict=True)]

    def _search(self, texts: list[str], top: int, hidden: Sequence[int]) -> dict[str, list[Hit]]:
        """Searches deeper for as long as the last hit ties with one that is wanted."""
        found, depth = dict[str, list[Hit]](), max(MIN_DEPTH, top + 1)
        while texts:
            size = HITS_AT_ONCE // depth + 1
            for start in range(0, len(texts), size):
                batch = texts[start : start + size]
                vectors = unit_vectors(self.encoder, self.settings, batch) if self.encoder else None
                results = self.index.search(batch, vectors, depth, hidden)
                if not self.encoder:  # TF-IDF says nothing of a name that shares no trigram.
                    results = [[hit for hit in hits if hit.cosine] for hits in results]
                found.update(zip(batch, results, strict=True))
            texts = [text for text in texts if _may_have_more_ties(found[text], top, depth)]
            depth *= 8
        return found

    def _readable(self, texts: list[str]) -> list[str]:
        """Drops the texts that are empty or have only unknown tokens, since they mean nothing."""
        if not (self.encoder and texts):
            return list(filter(None, texts))
        tokenizer = self.encoder.tokenizer
        batch = tokenizer(texts, self.settings.max_length)
        known = np.add.reduceat(~np.isin(batch.ids, tokenizer.special_ids), batch.offsets[:-1])
        return [text for text, count in zip(texts, known, strict=True) if count]


class _Ranking:
    """Turns the hits of normalized texts into an order that rounding and chance do not decide."""

    def __init__(
        self, dictionary: Dictionary, hits: Mapping[str, list[Hit]], hidden: Collection[int]
    ) -> None:
        self.dictionary, self.hits = dictionary, hits
        found = dictionary.rows_with(hits)
        self.equal = {text: [r for r in rows if r not in hidden] for text, rows in found.items()}
        rows = list({*chain(*self.equal.values()), *(hit.row for hit in chain(*hits.values()))})
        names = dictionary.names_at(rows)
        concepts = dictionary.concepts_at([name.concept for name in names])
        self.names = dict(zip(rows, names, strict=True))
        self.concepts = dict(zip(rows, concepts, strict=True))

    def of(self, mention: str, text: str, top: int) -> list[Match]:
        """Returns one match for each of the best concepts, best first."""
        matches, words = list(self._matches(mention, text)), mention.lower().split()
        # Among ties, the mention's own punctuation comes first, and then the dictionary's order.
        matches.sort(key=lambda match: (match.name.name.lower().split() != words, match.row))
        matches.sort(key=lambda match: match.sort_key, reverse=True)
        best: dict[int, Match] = {}
        for match in matches:
            best.setdefault(match.name.concept, match)
        equals = Counter(match.sort_key for match in best.values())
        return [replace(match, ties=equals[match.sort_key] - 1) for match in best.values()][:top]

    def _matches(self, mention: str, text: str) -> Iterator[Match]:
        """Yields the equal names and the hits.

        The search cannot tell two names apart that differ only in unknown characters or past the
        cut, so equal names are looked up.
        """
        about = mention, text, self.dictionary.has_case, self.dictionary.refusals(mention, text)
        equal = [Hit(row, 1.0, 1.0) for row in self.equal.get(text, ())]
        near = [hit for hit in self.hits[text] if self.names[hit.row].text != text]
        for row, cosine, score in _with_exact_ties(equal + near):
            yield Match(row, self.names[row], self.concepts[row], min(cosine, 1.0), score, *about)


def unit_vectors(encoder: Encoder, settings: LinkerSettings, texts: list[str]) -> Tensor:
    return normalize(encoder.vectors(texts, settings.pooling, settings.max_length))


def vectors_in_memory(encoder: Encoder, settings: LinkerSettings, texts: list[str]) -> Vectors:
    """Embeds a block. The encoder keeps the vectors for as long as its weights stay the same."""
    vectors = encoder.embed(texts, settings.pooling, settings.max_length)
    return lambda: vectors


def split_mentions(
    mentions: Sequence[str], dictionary: Dictionary, splitting: Splitting
) -> list[tuple[str, ...]]:
    """Splits composites, but no name in the dictionary's files, such as "head and neck cancer"."""
    parts = {}
    for mention in mentions:
        if splitting != "none" and "|" in mention:
            parts[mention] = tuple(filter(None, map(str.strip, mention.split("|"))))
        elif splitting == "lists" and len(conjuncts := split_composite(mention)) > 1:
            parts[mention] = conjuncts
    rows = dictionary.rows_with(map(dictionary.normalize, parts)) if parts else {}
    for mention in list(parts):
        names = dictionary.names_at(rows.get(dictionary.normalize(mention), []))
        if any(not name.is_added and ("|" in name.name) == ("|" in mention) for name in names):
            del parts[mention]
    return [parts.get(mention) or (mention,) for mention in mentions]


def candidates_of(parts: Sequence[MentionPart], top: int) -> list[Candidate]:
    """Returns a mention's candidates. A composite's n-th joins each part's n-th, or its last."""
    lists = [part.matches[:top] for part in parts]
    ranks = range(max(map(len, lists)) if all(lists) else 0)
    return [_candidate([part[min(rank, len(part) - 1)] for part in lists]) for rank in ranks]


def _candidate(parts: list[Match]) -> Candidate:
    """Joins one match of each part. A composite is as good as its worst part."""
    return Candidate(
        concept_id="|".join(part.concept.concept_id for part in parts),
        name="|".join(part.name.name for part in parts),
        score=min(part.cosine for part in parts),
        label="|".join(part.concept.label for part in parts),
        rank_score=min(part.rank_score for part in parts),
        ties=max(part.ties for part in parts),
        alt_ids=tuple(id for part in parts for id in part.concept.alt_ids),
    )


def _may_have_more_ties(hits: list[Hit], top: int, depth: int) -> bool:
    is_cut = len(hits) == depth < MAX_DEPTH  # In a model that has collapsed, all concepts tie.
    return is_cut and hits[top - 1].rank_score - hits[-1].rank_score < TIE


def _with_exact_ties(hits: Iterable[Hit]) -> Iterator[Hit]:
    """Gives each hit that ties with an earlier one exactly that hit's score."""
    level = 1.0
    for hit in hits:
        if level - hit.rank_score >= TIE:
            level = hit.rank_score
        yield hit._replace(rank_score=level)
