"""Searches a large dictionary: FAISS proposes names, and their concepts are then scored exactly.

So every score is the exact search's, but a concept may be missed. FAISS keeps a code of two bits
for each dimension of a name's vector, in lists around centroids, and reads only the nearest lists.
"""

import logging
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from keblm_ray.linking.index import Block, EmbedBlock, Hit, Index, TfIdf, Trigrams
from keblm_ray.model.batch import Integers, offsets_of, places_in

log = logging.getLogger(__name__)

FEWEST_NAMES = 200_000
"""With fewer, the exact search takes no longer than a small encoder takes to read the mention."""
NAMES_IN_A_LIST, MOST_LISTS, SAMPLE_FOR_A_LIST = 500, 8192, 40
QUERIES_AT_ONCE = 24
"""So many share a block of candidates, in which each sees only its own."""


class Effort(NamedTuple):
    names: int
    """FAISS proposes this many names, or more if many concepts are wanted."""
    lists: int
    margin: float
    """The search is repeated with the next effort, unless the best rank score is so far above the
    cosine of the last name proposed. Spelling and numbers may lift a name from further down."""


EFFORTS = Effort(48, 64, 0.0), Effort(384, 256, -math.inf)


class Tables(NamedTuple):
    """Holds all that is slow to make of an approximate index, in a form that can be mapped."""

    codes: pa.Table
    """It has the bytes of FAISS's index."""
    trigrams: pa.Table
    """It has each trigram, and the number of names that have it."""
    names: pa.Table
    """It has the `columns` and `weights` of each name's trigrams, in the order of the blocks."""


Keep = Callable[[Callable[[], Tables]], Tables]
"""It gets the function that builds the tables, and may return stored ones instead."""


def is_approximate(names: int, device: torch.device) -> bool:
    """A GPU searches exactly fast enough. On macOS, FAISS's OpenMP clashes with torch's."""
    is_wanted = os.environ.get("KEBLM_EXACT_SEARCH", "0") in ("", "0")
    return names >= FEWEST_NAMES and is_wanted and device.type == "cpu" and sys.platform == "linux"


class ApproximateIndex(Index):
    def __init__(
        self,
        texts: pa.Array,
        concepts: Integers,
        embed: EmbedBlock,
        ngram_weight: float,
        offered: pa.ListArray | None,
        keep: Keep | None = None,
    ) -> None:
        import faiss

        super().__init__(texts, concepts, embed, 0, offered)
        self.ngram_weight, layout = ngram_weight, [block.rows for block in self.blocks]
        self.vectors = [block.vectors().numpy() for block in self.blocks if block.vectors]
        self.rows, self.block_starts = np.concatenate(layout), offsets_of([*map(len, layout)])
        self.sizes = np.concatenate([block.sizes for block in self.blocks])
        self.starts = offsets_of(self.sizes)

        def build() -> Tables:
            log.info(f"Indexing the vectors of {len(texts):,} names.")
            return Tables(_codes(self.vectors), *_spellings(texts, layout))

        tables = keep(build) if keep else build()
        self.codes = faiss.deserialize_index(_array(tables.codes, "bytes").to_numpy())
        arrays = (column.to_numpy() for column in tables.trigrams.columns)
        self.tf_idf = TfIdf(*arrays, len(self.rows)) if ngram_weight else None
        self.spellings = [_array(tables.names, key) for key in ("columns", "weights")]

    def search(
        self, texts: list[str], vectors: Tensor | None, count: int, hidden: Sequence[int] = ()
    ) -> list[list[Hit]]:
        import faiss

        assert vectors is not None
        faiss.omp_set_num_threads(torch.get_num_threads())
        found, left = [list[Hit]() for _ in texts], np.arange(len(texts))
        for effort in EFFORTS:
            depth = effort.names * math.ceil(count / 12)
            options = faiss.SearchParametersIVF(nprobe=effort.lists)
            distances, places = self.codes.search(vectors.numpy()[left], depth, params=options)
            for start in range(0, len(left), QUERIES_AT_ONCE):
                group = left[start : start + QUERIES_AT_ONCE].tolist()
                block = self._candidates(places[start : start + QUERIES_AT_ONCE])
                hits = self.search_in(
                    [block], [texts[n] for n in group], vectors[group], count, hidden
                )
                for number, own in zip(group, hits, strict=True):
                    found[number] = own
            best = np.array(
                [found[n][0].rank_score if len(found[n]) == count else -1 for n in left]
            )
            left = left[best < 1 - distances[:, -1] / 2 + effort.margin]
            if not len(left):
                break
        return found

    def _candidates(self, proposed: Integers) -> Block:
        """Returns all names of the concepts that own the places [Q, k], in which −1 is none."""
        queries, ranks = np.nonzero(proposed >= 0)
        owners = np.searchsorted(self.starts, proposed[queries, ranks], side="right") - 1
        concepts, columns = np.unique(owners, return_inverse=True)
        is_excluded = np.ones((len(concepts), len(proposed)), bool)
        is_excluded[columns, queries] = False
        sizes = self.sizes[concepts]
        places = np.repeat(self.starts[concepts], sizes) + places_in(sizes)
        vectors, trigrams = self._vectors_at(places), self._trigrams_at(places)
        return Block(
            self.rows[places], sizes, lambda: vectors, trigrams, is_excluded.repeat(sizes, 0)
        )

    def _vectors_at(self, places: Integers) -> Tensor:
        taken = np.empty((len(places), self.vectors[0].shape[1]), np.float32)
        cuts = np.searchsorted(places, self.block_starts)
        for block in np.flatnonzero(np.diff(cuts)):
            part = slice(cuts[block], cuts[block + 1])
            within = places[part] - self.block_starts[block]
            self.vectors[block].take(within, axis=0, out=taken[part], mode="clip")
        return torch.from_numpy(taken)

    def _trigrams_at(self, places: Integers) -> Trigrams | None:
        if not self.tf_idf:
            return None
        columns, weights = (lists.take(places) for lists in self.spellings)
        entries = (lists.values.to_numpy().copy() for lists in (columns, weights))
        return Trigrams(self.tf_idf.trigrams, np.diff(columns.offsets), *entries)


def _codes(blocks: Sequence[np.ndarray]) -> pa.Table:
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    names, width = sum(map(len, blocks)), blocks[0].shape[1]
    lists = min(MOST_LISTS, math.ceil(names / NAMES_IN_A_LIST))
    parts = width // 2 if width % 2 == 0 else width
    index: Any = faiss.index_factory(width, f"IVF{lists},PQ{parts}x4fsr", faiss.METRIC_L2)
    index.cp.min_points_per_centroid = index.pq.cp.min_points_per_centroid = 1
    every = max(1, names // max(10_000, SAMPLE_FOR_A_LIST * lists))
    index.train(np.concatenate([block[::every] for block in blocks]))
    for block in blocks:
        index.add(block)
    return pa.table({"bytes": faiss.serialize_index(index)})


def _spellings(texts: pa.Array, layout: Sequence[Integers]) -> tuple[pa.Table, pa.Table]:
    counts = [Trigrams.count(texts.take(rows).to_pylist()) for rows in layout]
    tf_idf, offsets = TfIdf.of(counts), offsets_of(np.concatenate([c.sizes for c in counts]))
    columns, weights, at = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.float32), 0
    while counts:
        block = tf_idf(counts.pop(0))
        part = slice(at, at := at + len(block.columns))
        columns[part] = np.searchsorted(tf_idf.trigrams, block.trigrams)[block.columns]
        weights[part] = block.weights
    lists = [pa.LargeListArray.from_arrays(offsets, entries) for entries in (columns, weights)]
    trigrams = pa.table({"trigram": tf_idf.trigrams, "names": tf_idf.frequencies})
    return trigrams, pa.table(lists, names=["columns", "weights"])


def _array(table: pa.Table, key: str) -> pa.Array:
    [array] = table[key].chunks  # To join chunks would copy them out of the mapped file.
    return array
