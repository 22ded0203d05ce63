"""The one linker. `finetune` and `evaluate` score it, and `link`, `annotate` and `map` use it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize as unit

from keblm_ray.linking.candidate import Candidate
from keblm_ray.linking.dictionary import Concept, Dictionary, Name
from keblm_ray.linking.index import EmbedBlock, Hit, Index, Vectors
from keblm_ray.linking.mentions import signs, split_composite
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.encoder import Encoder

VERSION = 2
"""Raise it with any change to what a dictionary gives, or to what the linker answers."""
NGRAM_WEIGHT = 0.2
"""MiniLM's best on the dev splits of five corpora. Weaker encoders do better with more."""
DEPTH, DEEPEST = 10, 640
"""The concepts that are looked at first, whatever `top` is, and the most that ties bring in."""
HITS_AT_ONCE = 2**19
TIE = 2e-6
"""Scores that differ by less are equal, since a vector's last bits depend on its batch."""


class Method(NamedTuple):
    """How a model links. A fine-tuned one keeps its task's."""

    strip_punctuation: bool
    max_length: int
    pooling: Pooling
    ngram_weight: float


@dataclass(frozen=True)
class Match:
    """A concept's nearest name, with all that ranks it."""

    row: int
    name: Name
    concept: Concept
    cosine: float
    rank_score: float
    is_equal: bool
    """Whether the name and the mention are one text, once they are normalised."""
    has_same_signs: bool
    ties: int = 0

    @property
    def merit(self) -> tuple[bool, float, bool, int]:
        return self.is_equal, self.rank_score, self.has_same_signs, self.name.uses

    def candidate(self) -> Candidate:
        return Candidate(
            concept_id=self.concept.concept_id,
            name=self.name.name,
            score=self.cosine,
            label=self.concept.label,
            rank_score=self.rank_score,
            ties=self.ties,
            alt_ids=tuple(self.concept.alt_ids),
        )


class Part(NamedTuple):
    """A mention, or one part of a composite, with its matches, best first."""

    text: str
    matches: list[Match]


class Linker:
    """Without an encoder it links by TF-IDF alone, which is the baseline of every score.

    `embed` says where the names' vectors are kept. By default the encoder holds them.
    """

    def __init__(
        self,
        dictionary: Dictionary,
        encoder: Encoder | None,
        method: Method,
        embed: EmbedBlock | None = None,
    ) -> None:
        self.dictionary, self.encoder, self.method = dictionary, encoder, method
        texts, concepts = (dictionary.names[each].combine_chunks() for each in ("text", "concept"))
        embed = embed or (partial(held_by, encoder, method) if encoder else None)
        with torch.no_grad():
            self.index = Index(texts, concepts.to_numpy(), embed, method.ngram_weight)

    def link(self, mentions: Sequence[str], top: int, splits_lists: bool) -> list[list[Part]]:
        """Each mention's parts. They have at least two matches where there are two concepts."""
        parts = split_mentions(mentions, self.dictionary, splits_lists)
        texts = list(dict.fromkeys(text for own in parts for text in own))
        found = dict(zip(texts, self.match(texts, max(2, top)), strict=True))
        return [[Part(text, found[text]) for text in own] for own in parts]

    def match(
        self, spelt: Sequence[str], top: int, hidden: Sequence[int] = ()
    ) -> list[list[Match]]:
        """The best concepts for each text, as if the dictionary lacked the rows `hidden`.

        Equal names come first. Vectors cannot tell "HER2+" from "HER2-", nor two names apart that
        differ only in unknown characters or past the cut.
        """
        texts = list(map(self.dictionary.normalize, spelt))
        distinct, absent = list(dict.fromkeys(texts)), set(hidden)
        with torch.no_grad():
            hits = self._near(self._readable(distinct), top, hidden)
        for text, rows in self.dictionary.rows_with(distinct).items():
            equal = [Hit(row, 1.0, 1.0) for row in rows if row not in absent]
            hits[text] = equal + hits.get(text, [])
        rows = list({hit.row for own in hits.values() for hit in own})
        names = self.dictionary.names_at(rows)
        concepts = self.dictionary.concepts_at([name.concept for name in names])
        entries = dict(zip(rows, zip(names, concepts, strict=True), strict=True))
        return [
            _ranked(mention, text, hits.get(text, []), entries)[:top]
            for mention, text in zip(spelt, texts, strict=True)
        ]

    def _near(self, texts: list[str], top: int, hidden: Sequence[int]) -> dict[str, list[Hit]]:
        """Looks deeper for as long as the last hit ties with one that is wanted."""
        found, depth = dict[str, list[Hit]](), max(DEPTH, top + 1)
        while texts:
            size = HITS_AT_ONCE // depth + 1
            for start in range(0, len(texts), size):
                part = texts[start : start + size]
                vectors = unit_vectors(self.encoder, self.method, part) if self.encoder else None
                hits = self.index.search(part, vectors, depth, hidden)
                if not self.encoder:  # TF-IDF says nothing of a name that shares no trigram.
                    hits = [[hit for hit in own if hit.rank_score] for own in hits]
                found.update(zip(part, hits, strict=True))
            texts = [text for text in texts if _may_tie_on(found[text], top, depth)]
            depth *= 8
        return found

    def _readable(self, texts: list[str]) -> list[str]:
        """An empty text, or one of unknown tokens alone, says nothing about what it is near."""
        if not (self.encoder and texts):
            return list(filter(None, texts))
        tokenizer = self.encoder.tokenizer
        batch = tokenizer(texts, self.method.max_length)
        known = np.add.reduceat(~np.isin(batch.ids, tokenizer.special_ids), batch.offsets[:-1])
        return [text for text, count in zip(texts, known, strict=True) if count]


def unit_vectors(encoder: Encoder, method: Method, texts: list[str]) -> Tensor:
    return unit(encoder.vectors(texts, method.pooling, method.max_length))


def held_by(encoder: Encoder, method: Method, texts: list[str]) -> Vectors:
    """A block's vectors, which the encoder keeps for as long as its weights stay the same."""
    vectors = encoder.embed(texts, method.pooling, method.max_length)
    return lambda: vectors


def split_mentions(
    mentions: Sequence[str], dictionary: Dictionary, splits_lists: bool
) -> list[tuple[str, ...]]:
    """Bars separate a composite's parts. So may the words of a list, with `splits_lists`.

    A name in the dictionary's files, such as "head and neck cancer", is no composite.
    """
    parts = {}
    for mention in mentions:
        if "|" in mention:
            parts[mention] = tuple(filter(None, map(str.strip, mention.split("|"))))
        elif splits_lists and len(conjuncts := split_composite(mention)) > 1:
            parts[mention] = conjuncts
    rows = dictionary.rows_with(map(dictionary.normalize, parts)) if parts else {}
    for mention in list(parts):
        names = dictionary.names_at(rows.get(dictionary.normalize(mention), []))
        if any(not each.is_added and ("|" in each.name) == ("|" in mention) for each in names):
            del parts[mention]
    return [parts.get(mention) or (mention,) for mention in mentions]


def candidates_of(parts: Sequence[Part], top: int) -> list[Candidate]:
    """A composite's n-th candidate joins the n-th of each part, or its last."""
    own = [[match.candidate() for match in part.matches[:top]] for part in parts]
    if len(own) == 1:
        return own[0]
    ranks = range(max(map(len, own)) if all(own) else 0)
    return [Candidate.joined([each[min(rank, len(each) - 1)] for each in own]) for rank in ranks]


def _may_tie_on(hits: list[Hit], top: int, depth: int) -> bool:
    """In a model that has collapsed, all concepts tie. So the search gives up at some depth."""
    is_cut = len(hits) == depth < DEEPEST
    return is_cut and hits[top - 1].rank_score - hits[-1].rank_score < TIE


def _ranked(
    mention: str, text: str, hits: list[Hit], entries: dict[int, tuple[Name, Concept]]
) -> list[Match]:
    """One match for each concept. Of equal ones, the mention's own spelling and then the first."""
    matches, level, own_signs, best_of_text = [], np.inf, signs(mention), dict[str, Match]()
    for row, cosine, score in hits:
        name, concept = entries[row]
        is_equal, has_same_signs = name.text == text, signs(name.name) == own_signs
        level = min(score, 1.0) if level - score >= TIE else level
        cosine, score = (1.0, 1.0) if is_equal else (min(cosine, 1.0), level)
        match = Match(row, name, concept, cosine, score, is_equal, has_same_signs)
        twin = best_of_text.setdefault(name.text, match)
        if has_same_signs and not twin.has_same_signs:  # Only the signs tell these two names apart.
            match = replace(match, rank_score=twin.rank_score)
        matches.append(match)

    words = mention.lower().split()
    matches.sort(key=lambda match: (match.name.name.lower().split() != words, match.row))
    matches.sort(key=lambda match: match.merit, reverse=True)
    best: dict[int, Match] = {}
    for match in matches:
        best.setdefault(match.name.concept, match)
    equals = Counter(match.merit for match in best.values())
    return [
        replace(m, ties=equals[m.merit] - 1) if equals[m.merit] > 1 else m for m in best.values()
    ]
