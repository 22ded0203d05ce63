"""TF-IDF of character trigrams, which knows spellings that an encoder has never seen.

As in scikit-learn's `char_wb`, a word has a space on either side, and no trigram spans two words.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from keblm_ray.model.batch import Integers, offsets_of

LONGEST = 1000
"""The characters of a text that are read."""
_MIXER = np.uint64(0x9E3779B97F4A7C15)
"""Multiplying by it spreads a trigram's 63 bits over the upper 32, which then stand for it."""


@dataclass(frozen=True)
class Trigrams:
    """A sparse matrix of N texts by G trigrams, with E entries."""

    trigrams: Integers
    """[G] ascending."""
    sizes: Integers
    """[N] each text's entries, which follow those of the text before."""
    columns: Integers
    """[E] each entry's place among the trigrams."""
    weights: NDArray[np.float32]
    """[E]."""

    @classmethod
    def count(cls, texts: Sequence[str]) -> Self:
        """Each character but a space is the middle of one trigram."""
        texts = [text[:LONGEST] for text in texts]
        points = np.frombuffer(f" {' '.join(texts)} ".encode("utf-32-le"), "<u4").astype(np.uint64)
        left, middle, right = points[:-2], points[1:-1], points[2:]
        hashes = (left << 42 | middle << 21 | right) * _MIXER >> 32
        rows = np.repeat(np.arange(len(texts), dtype=np.uint64), [len(t) + 1 for t in texts])
        entries = (rows[:-1] << 32 | hashes)[middle != ord(" ")]
        entries, counts = np.unique(entries, return_counts=True)
        trigrams, columns = np.unique(entries.astype(np.uint32), return_inverse=True)
        sizes = np.bincount((entries >> 32).astype(np.int64), minlength=len(texts))
        return cls(trigrams, sizes, columns.astype(np.int32), counts.astype(np.float32))

    @property
    def rows(self) -> Integers:
        """[E] each entry's text."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def products(self, others: "Trigrams", device: torch.device) -> Tensor:
        """[N, M]: with each of a few other texts."""
        places, is_shared = _find(self.trigrams, others.trigrams[others.columns])
        dense = np.zeros((len(self.trigrams) + 1, len(others.sizes)), np.float32)
        dense[places[is_shared], others.rows[is_shared]] = others.weights[is_shared]
        arrays = self.columns, dense, offsets_of(self.sizes)[:-1].astype(np.int32), self.weights
        columns, table, starts, weights = (torch.from_numpy(each).to(device) for each in arrays)
        return embedding_bag(columns, table, starts, mode="sum", per_sample_weights=weights)


class TfIdf:
    """How rare each trigram is among a dictionary's names."""

    def __init__(self, blocks: Sequence[Trigrams]) -> None:
        trigrams = np.concatenate([block.trigrams for block in blocks])
        counts = np.concatenate([np.bincount(block.columns) for block in blocks])
        self.trigrams, places = np.unique(trigrams, return_inverse=True)
        self.frequencies = np.bincount(places, counts)
        self.names = sum(len(block.sizes) for block in blocks)

    def __call__(self, counts: Trigrams) -> Trigrams:
        """Unit vectors. A trigram that no name has counts too, so that nonsense is near nothing."""
        places, is_known = _find(self.trigrams, counts.trigrams)
        frequencies = np.zeros(len(places))
        frequencies[is_known] = self.frequencies[places[is_known]]
        rarity = 1 + np.log((1 + self.names) / (1 + frequencies))
        weights, rows = counts.weights * rarity[counts.columns], counts.rows
        norms = np.sqrt(np.bincount(rows, weights**2))
        return replace(counts, weights=(weights / norms[rows]).astype(np.float32))


def _find(ascending: Integers, wanted: Integers) -> tuple[Integers, NDArray[np.bool_]]:
    """The place of each wanted value, and whether it is there."""
    places = np.searchsorted(ascending, wanted)
    return places, places < np.searchsorted(ascending, wanted, side="right")
