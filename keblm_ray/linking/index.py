"""The exact search for the concepts whose names are nearest to a text.

    rank score = (1 − w) · the best cosine of its names + w · the best TF-IDF cosine of its names

Names are held in blocks of whole concepts. A search brings one block at a time to the device.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from keblm_ray.linking.ngrams import TfIdf, Trigrams
from keblm_ray.model.batch import Integers

NAMES_IN_A_BLOCK = 16_384
SCORES_AT_ONCE = 2**21

Vectors = Callable[[], Tensor]
"""Gives a block's unit vectors, on the CPU. It may read them from a disk each time."""
EmbedBlock = Callable[[list[str]], Vectors]


class Hit(NamedTuple):
    row: int
    """Of the concept's nearest name."""
    cosine: float
    rank_score: float


@dataclass(frozen=True)
class Block:
    rows: Tensor
    """[N] each name's row in the dictionary."""
    concepts: Tensor
    """[N] each name's concept, ascending from 0."""
    offsets: Tensor
    """[C + 1] where each concept's names start."""
    vectors: Vectors | None
    trigrams: Trigrams | None


class Index:
    """Without `embed`, TF-IDF stands in for the cosine."""

    def __init__(
        self, texts: pa.Array, concepts: Integers, embed: EmbedBlock | None, ngram_weight: float
    ) -> None:
        self.ngram_weight, self.blocks = ngram_weight, []
        layout = list(_in_blocks(concepts))
        counts = []
        if ngram_weight or not embed:
            counts = [Trigrams.count(texts.take(rows).to_pylist()) for rows in layout]
        self.tf_idf = TfIdf(counts) if counts else None
        for rows in layout:
            _, starts, own = np.unique(concepts[rows], return_index=True, return_inverse=True)
            offsets = torch.from_numpy(np.append(starts, len(rows)))
            vectors = embed(texts.take(rows).to_pylist()) if embed else None
            trigrams = self.tf_idf(counts.pop(0)) if self.tf_idf else None
            self.blocks.append(
                Block(torch.tensor(rows), torch.tensor(own), offsets, vectors, trigrams)
            )

    def search(
        self, texts: list[str], vectors: Tensor | None, count: int, hidden: Sequence[int] = ()
    ) -> list[list[Hit]]:
        """For each text, its `count` best concepts, as if the rows `hidden` were not there."""
        device = torch.device("cpu") if vectors is None else vectors.device
        size = 1 + SCORES_AT_ONCE // max(NAMES_IN_A_BLOCK, *(len(b.rows) for b in self.blocks))
        parts = [slice(start, start + size) for start in range(0, len(texts), size)]
        trigrams = [self.tf_idf(Trigrams.count(texts[p])) if self.tf_idf else None for p in parts]
        best = torch.empty(3, len(texts), 0, dtype=torch.float64)  # The fields of `Hit`.
        for block in self.blocks:
            names = block.vectors().to(device) if block.vectors else None
            absent = np.flatnonzero(np.isin(block.rows, hidden)).tolist() if hidden else []
            found = []
            for part, own in zip(parts, trigrams, strict=True):
                cosines = None if names is None or vectors is None else names @ vectors[part].T
                spellings = block.trigrams.products(own, device) if block.trigrams and own else None
                found.append(self._best_in(block, cosines, spellings, absent, count))
            best = torch.cat([best, torch.cat(found, 1)], 2)
            order = best[2].argsort(descending=True, stable=True)[:, :count]
            best = best.gather(2, order.expand(3, -1, -1))
        return [
            [Hit(int(row), cosine, score) for row, cosine, score in own if score > -np.inf]
            for own in best.permute(1, 2, 0).tolist()
        ]

    def _best_in(
        self,
        block: Block,
        cosines: Tensor | None,
        spellings: Tensor | None,
        absent: list[int],
        count: int,
    ) -> Tensor:
        """From the two scores of each name [N, Q] to the fields of the best hits: [3, Q, count]."""
        names = spellings if cosines is None else cosines
        assert names is not None
        concepts, offsets = block.concepts.to(names.device), block.offsets.to(names.device)

        def by_concept(scores: Tensor) -> Tensor:
            scores[absent] = -torch.inf
            most = scores.new_full((len(offsets) - 1, scores.shape[1]), -torch.inf)
            return most.scatter_reduce_(0, concepts[:, None].expand_as(scores), scores, "amax")

        nearest = scores = by_concept(names)
        if cosines is not None and spellings is not None:
            scores = (1 - self.ngram_weight) * nearest + self.ngram_weight * by_concept(spellings)
        scores, winners = scores.T.topk(min(count, len(scores)))
        nearest = nearest.T.gather(1, winners)

        # Only for the winners is it worth finding which name was the nearest.
        hits, places = _ranges(offsets[winners.ravel()], offsets[winners.ravel() + 1])
        is_nearest = names[places, hits // winners.shape[1]] == nearest.ravel()[hits]
        first = winners.new_full([winners.numel()], len(concepts))
        first.scatter_reduce_(0, hits[is_nearest], places[is_nearest], "amin")
        rows = block.rows[first.cpu()].view(winners.shape)
        return torch.stack([each.cpu().double() for each in (rows, nearest, scores)])


def _ranges(starts: Tensor, stops: Tensor) -> tuple[Tensor, Tensor]:
    """All ranges end to end: for each number in them, the index of its range, and the number."""
    sizes = stops - starts
    ranges = torch.repeat_interleave(sizes)
    shifts = stops - sizes.cumsum(0)
    return ranges, torch.arange(len(ranges), device=starts.device) + shifts[ranges]


def _in_blocks(concepts: Integers) -> Iterator[Integers]:
    """The rows of each block. It ends at the first new concept after it is full."""
    order = np.argsort(concepts, kind="stable")
    _, starts = np.unique(concepts[order], return_index=True)
    _, firsts = np.unique(starts // NAMES_IN_A_BLOCK, return_index=True)
    return (order[start:stop] for start, stop in pairwise([*starts[firsts], len(order)]))
