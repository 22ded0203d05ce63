"""Links mentions. `finetune` and `evaluate` score this linker, and the other commands use it."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from keblm_ray.linking.candidate import Candidate
from keblm_ray.linking.dictionary import Concept, Dictionary, Name
from keblm_ray.linking.index import EmbedBlock, Hit, Index, Vectors
from keblm_ray.linking.normalization import is_acronym, signs, split_composite
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.encoder import Encoder

VERSION = 2
"""Raise it with any change to what a dictionary gives, or to what the linker answers."""
NGRAM_WEIGHT = 0.2
"""This is MiniLM's best weight on the dev splits of five corpora, where it raised the mean
`unseen_top1` by two points. Weaker encoders do better with more."""
MIN_DEPTH, MAX_DEPTH = 10, 640
"""A search finds MIN_DEPTH concepts at first, and ties make it find up to MAX_DEPTH."""
HITS_AT_ONCE = 2**19
TIE = 2e-6
"""Scores that differ by less are equal, since a vector's last bits depend on its batch."""

Splitting = Literal["none", "bars", "lists"]
"""Says where a composite is split. `lists` is at bars, or else as in "skin and lung cancer"."""


class LinkerSettings(NamedTuple):
    """Says how a model links. A fine-tuned model keeps the settings of its task."""

    strip_punctuation: bool
    max_length: int
    pooling: Pooling
    ngram_weight: float


@dataclass(frozen=True)
class Match:
    """Holds a concept's nearest name, with all that ranks it."""

    row: int
    name: Name
    concept: Concept
    cosine: float
    rank_score: float
    is_equal: bool
    """An equal name is the same text as the mention, once both are normalized."""
    has_same_signs: bool
    refusals: int
    """This many labelled mentions with the mention's text had no concept at all."""
    ties: int = 0
    numbers_disagree: bool = False
    """Both state numbers, units or signs, and those differ, as in "stage IV" and "stage 1"."""
    numbers_missing: bool = False
    """Only one of the two states some number, unit or sign, as in "diabetes" and "diabetes 2"."""
    is_acronym: bool = False
    """The mention or the name is only a short acronym, such as "MS"."""
    case_disagrees: bool = False
    """The case says that the two may be different words, as in "all" and "ALL"."""

    @property
    def sort_key(self) -> tuple[bool, float, bool, int]:
        """Equal names come first. Signs settle a tie, and then the use by labelled mentions."""
        return self.is_equal, self.rank_score, self.has_same_signs, self.name.uses

    def candidate(self) -> Candidate:
        return _candidate([self])


class MentionPart(NamedTuple):
    """Holds a mention, or one part of a composite, with its matches, best first."""

    text: str
    matches: list[Match]


class Linker:
    """Ranks a dictionary's concepts. Without an encoder it uses TF-IDF alone, as a baseline.

    `embed` decides where the names' vectors are kept. By default the encoder holds them.
    """

    def __init__(
        self,
        dictionary: Dictionary,
        encoder: Encoder | None,
        settings: LinkerSettings,
        embed: EmbedBlock | None = None,
    ) -> None:
        self.dictionary, self.encoder, self.settings = dictionary, encoder, settings
        texts, concepts = (dictionary.names[key].combine_chunks() for key in ("text", "concept"))
        embed = embed or (partial(vectors_in_memory, encoder, settings) if encoder else None)
        with torch.no_grad():
            self.index = Index(texts, concepts.to_numpy(), embed, settings.ngram_weight)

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
        texts = list(dict.fromkeys(map(self.dictionary.normalize, mentions)))
        with torch.no_grad():
            found = self._search(self._readable(texts), top, hidden)
        hits = {text: found.get(text, []) for text in texts}
        ranking = _Ranking(self.dictionary, hits, set(hidden))
        return [ranking.of(mention)[:top] for mention in mentions]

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
                    results = [[hit for hit in hits if hit.rank_score] for hits in results]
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
        near = dictionary.names_at(list({hit.row for hit in chain(*hits.values())}))
        found = dictionary.rows_with({*hits, *(name.text for name in near)})
        rows = [row for row in chain(*found.values()) if row not in hidden]
        names = dictionary.names_at(rows)
        concepts = dictionary.concepts_at([name.concept for name in names])
        self.names = dict(zip(rows, names, strict=True))
        self.concepts = dict(zip(rows, concepts, strict=True))
        self.signs = {row: signs(name.name) for row, name in self.names.items()}
        self.rows_with = defaultdict(list)
        for row, name in self.names.items():
            self.rows_with[name.text].append(row)

    def of(self, mention: str) -> list[Match]:
        """Returns one match for each concept, best first."""
        matches, words = list(self._matches(mention)), mention.lower().split()
        # Among ties, the mention's own punctuation comes first, and then the dictionary's order.
        matches.sort(key=lambda match: (match.name.name.lower().split() != words, match.row))
        matches.sort(key=lambda match: match.sort_key, reverse=True)
        best: dict[int, Match] = {}
        for match in matches:
            best.setdefault(match.name.concept, match)
        equals = Counter(match.sort_key for match in best.values())
        return [replace(match, ties=equals[match.sort_key] - 1) for match in best.values()]

    def _matches(self, mention: str) -> Iterator[Match]:
        """Yields the hits, the equal names, and a hit's twins that have the mention's signs.

        The search cannot tell "HER2+" from "HER2-", nor two names apart that differ only in
        unknown characters or past the cut.
        """
        text, mention_signs = self.dictionary.normalize(mention), signs(mention)
        refusals = self.dictionary.refusals.get(text, 0)
        equal = [Hit(row, 1.0, 1.0) for row in self.rows_with[text]]
        near = [hit for hit in self.hits[text] if self.names[hit.row].text != text]
        for found, cosine, score in _with_exact_ties(equal + near):
            rows = [found]
            if self.signs[found] != mention_signs:
                twins = self.rows_with[self.names[found].text]
                rows += [row for row in twins if self.signs[row] == mention_signs]
            for row in rows:
                name, has_same_signs = self.names[row], self.signs[row] == mention_signs
                scores = min(cosine, 1.0), score, name.text == text, has_same_signs
                mine, theirs = (re.findall(r"\d+", spelt) for spelt in (text, name.text))
                acronym = is_acronym(mention) or is_acronym(name.name)
                yield Match(
                    row,
                    name,
                    self.concepts[row],
                    *scores,
                    refusals,
                    numbers_disagree=bool(mine and theirs and mine != theirs) or not has_same_signs,
                    numbers_missing=bool(mine) != bool(theirs),
                    is_acronym=acronym,
                    case_disagrees=acronym and mention.isupper() != name.name.isupper(),
                )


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
