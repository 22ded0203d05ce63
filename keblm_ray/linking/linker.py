"""The one linker. `finetune` and `evaluate` score it, and `link`, `annotate` and `map` use it."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize as unit

from keblm_ray.linking.candidate import Candidate
from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.linking.index import EmbedBlock, Hit, Index, Vectors
from keblm_ray.linking.mentions import split_composite
from keblm_ray.linking.ranking import TIE, Match, Ranking
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.encoder import Encoder

VERSION = 2
"""Raise it with any change to what a dictionary gives, or to what the linker answers."""
NGRAM_WEIGHT = 0.2
"""MiniLM's best on the dev splits of five corpora. Weaker encoders do better with more."""
DEPTH, DEEPEST = 10, 640
"""The concepts that are looked at first, whatever `top` is, and the most that ties bring in."""
HITS_AT_ONCE = 2**19

Splitting = Literal["none", "bars", "lists"]
"""Where a composite is split. `lists` is at bars, or else as in "breast and ovarian cancer"."""


class Method(NamedTuple):
    """How a model links. A fine-tuned one keeps its task's."""

    strip_punctuation: bool
    max_length: int
    pooling: Pooling
    ngram_weight: float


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

    def link(self, mentions: Sequence[str], top: int, splitting: Splitting) -> list[list[Part]]:
        """Each mention's parts. They have at least two matches where there are two concepts."""
        parts = split_mentions(mentions, self.dictionary, splitting)
        texts = list(dict.fromkeys(text for own in parts for text in own))
        found = dict(zip(texts, self.match(texts, max(2, top)), strict=True))
        return [[Part(text, found[text]) for text in own] for own in parts]

    def match(
        self, spelt: Sequence[str], top: int, hidden: Sequence[int] = ()
    ) -> list[list[Match]]:
        """The best concepts for each text, as if the dictionary lacked the rows `hidden`."""
        texts = list(dict.fromkeys(map(self.dictionary.normalize, spelt)))
        with torch.no_grad():
            near = self._near(self._readable(texts), top, hidden)
        ranking = Ranking(
            self.dictionary, {text: near.get(text, []) for text in texts}, set(hidden)
        )
        return [ranking.of(mention)[:top] for mention in spelt]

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
    mentions: Sequence[str], dictionary: Dictionary, splitting: Splitting
) -> list[tuple[str, ...]]:
    """A name in the dictionary's files, such as "head and neck cancer", is no composite."""
    parts = {}
    for mention in mentions:
        if splitting != "none" and "|" in mention:
            parts[mention] = tuple(filter(None, map(str.strip, mention.split("|"))))
        elif splitting == "lists" and len(conjuncts := split_composite(mention)) > 1:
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
