"""Searches a large dictionary: FAISS proposes names, and their concepts are then scored exactly.

So every score is the exact search's, but a concept may be missed. FAISS sees a name's vector
joined to a random projection of its trigrams, weighted so that their product is the rank score.
By the cosine alone, one best concept in ten would not be proposed. It keeps short codes of those
vectors in lists around centroids, and reads only the nearest lists.
"""

import logging
import math
import os
import sys
from collections.abc import Callable, Sequence
from hashlib import shake_128
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from keblm_ray.linking.index import Block, EmbedBlock, Hit, Index, TfIdf, Trigrams
from keblm_ray.model.batch import Integers, offsets_of, places_in

log = logging.getLogger(__name__)

FEWEST_NAMES = 200_000
"""With fewer, the exact search takes no longer than MiniLM takes to read the mention."""
NAMES_IN_A_LIST, MOST_LISTS, SAMPLE_FOR_A_LIST = 1000, 2048, 40
FIRST_SHARE, SECOND_SHARE, NEAR = 1 / 16, 1 / 2, 0.2
"""A search reads the first share of the lists. If no name there is `NEAR`, as a squared distance,
the best may be anywhere, and it reads the second."""
NAMES_FOR_A_CONCEPT = 12
"""FAISS proposes this many names for each concept that is wanted."""
PROJECTED = 128
"""The trigrams are projected to at least this many dimensions. A code has as many parts or more."""
QUERIES_AT_ONCE = 24
"""So many share a block of candidates, in which each sees only its own."""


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
    """Numbers the names by their *place*, which is their order in the exact search's blocks."""

    def __init__(
        self,
        texts: pa.Array,
        concepts: Integers,
        embed: EmbedBlock,
        ngram_weight: float,
        offered: pa.ListArray | None,
        keep: Keep | None = None,
    ) -> None:
        super().__init__(texts, concepts, embed, 0, offered)
        self.ngram_weight, layout = ngram_weight, [block.rows for block in self.blocks]
        self.vectors = [block.vectors().numpy() for block in self.blocks if block.vectors]
        self.rows, self.block_starts = (
            np.concatenate(layout),
            offsets_of(np.array([*map(len, layout)])),
        )
        self.sizes = np.concatenate([block.sizes for block in self.blocks])
        self.starts = offsets_of(self.sizes)

        def build() -> Tables:
            log.info(f"Indexing the vectors of {len(texts):,} names.")
            spellings = _spellings(texts, layout)
            self._use_spellings(*spellings)
            return Tables(self._codes(), *spellings)

        tables = keep(build) if keep else build()
        self._use_spellings(tables.trigrams, tables.names)
        self.codes = _faiss().deserialize_index(_array(tables.codes, "bytes").to_numpy())

    def search(
        self, texts: list[str], vectors: Tensor | None, count: int, hidden: Sequence[int] = ()
    ) -> list[list[Hit]]:
        assert vectors is not None
        assert self.tf_idf is not None
        trigrams = self.tf_idf(Trigrams.count(texts))
        queries = self._joined(vectors, trigrams, self._signs(trigrams.trigrams))
        proposed, found = self._propose(queries, NAMES_FOR_A_CONCEPT * count), list[list[Hit]]()
        for start in range(0, len(texts), QUERIES_AT_ONCE):
            part = slice(start, start + QUERIES_AT_ONCE)
            block = self._candidates(proposed[part])
            found += self.search_in([block], texts[part], vectors[part], count, hidden)
        # A concept with hundreds of like names may have taken all the proposals.
        if few := [n for n, hits in enumerate(found) if len(hits) < count]:
            further = self._propose(queries[few], NAMES_IN_A_LIST + NAMES_FOR_A_CONCEPT * count)
            for n, places in zip(few, further, strict=True):
                block = self._candidates(places[None])
                [found[n]] = self.search_in([block], [texts[n]], vectors[[n]], count, hidden)
        return found

    def _propose(self, queries: NDArray[np.float32], names: int) -> Integers:
        """Returns the places of each query's nearest names, as [Q, names], where −1 is none."""

        def nearest(part: NDArray[np.float32], share: float) -> tuple[Any, Integers]:
            options = _faiss().SearchParametersIVF(nprobe=math.ceil(share * self.codes.nlist))
            return self.codes.search(part, names, params=options)

        distances, places = nearest(queries, FIRST_SHARE)
        if (is_far := distances[:, 0] > NEAR).any():
            _, places[is_far] = nearest(queries[is_far], SECOND_SHARE)
        return places

    def _candidates(self, proposed: Integers) -> Block:
        """Returns all names of the concepts that own the proposed places."""
        queries, ranks = np.nonzero(proposed >= 0)
        owners = np.searchsorted(self.starts, proposed[queries, ranks], side="right") - 1
        concepts, columns = np.unique(owners, return_inverse=True)
        is_excluded = np.ones((len(concepts), len(proposed)), bool)
        is_excluded[columns, queries] = False
        sizes = self.sizes[concepts]
        places = np.repeat(self.starts[concepts], sizes) + places_in(sizes)
        vectors, excluded = self._vectors_at(places), is_excluded.repeat(sizes, 0)
        # A weight of 0 would turn an excluded name's −∞ into NaN.
        trigrams = self._trigrams_at(places) if self.ngram_weight else None
        return Block(self.rows[places], sizes, lambda: vectors, trigrams, excluded)

    def _codes(self) -> pa.Table:
        assert self.tf_idf is not None
        signs, names = self._signs(self.tf_idf.trigrams), len(self.rows)

        def joined(places: Integers) -> NDArray[np.float32]:
            return self._joined(self._vectors_at(places), self._trigrams_at(places), signs)

        lists = min(MOST_LISTS, math.ceil(names / NAMES_IN_A_LIST))
        sample = joined(
            np.arange(0, names, max(1, names // max(10_000, SAMPLE_FOR_A_LIST * lists)))
        )
        width = sample.shape[1]
        index = _faiss().index_factory(width, f"IVF{lists},PQ{max(PROJECTED, width // 4)}x4fs")
        index.cp.min_points_per_centroid = index.pq.cp.min_points_per_centroid = 1  # No warnings.
        index.train(sample)
        for start, stop in pairwise(self.block_starts):
            index.add(joined(np.arange(start, stop)))
        return pa.table({"bytes": _faiss().serialize_index(index)})

    def _joined(self, vectors: Tensor, trigrams: Trigrams, signs: Tensor) -> NDArray[np.float32]:
        arrays = (
            trigrams.columns,
            offsets_of(trigrams.sizes)[:-1].astype(np.int32),
            trigrams.weights,
        )
        columns, starts, weights = map(torch.from_numpy, arrays)
        projected = embedding_bag(columns, signs, starts, mode="sum", per_sample_weights=weights)
        weight = self.ngram_weight
        parts = math.sqrt(1 - weight) * vectors, math.sqrt(weight) * normalize(projected)
        return torch.cat(parts, 1).numpy()

    def _signs(self, trigrams: Integers) -> Tensor:
        """Gives each trigram random signs, which fill the vectors to a multiple of `PROJECTED`."""
        width = PROJECTED + -self.vectors[0].shape[1] % PROJECTED
        digests = b"".join(shake_128(x.tobytes()).digest(2 * PROJECTED // 8) for x in trigrams)
        bits = np.unpackbits(np.frombuffer(digests, np.uint8)).reshape(len(trigrams), 2 * PROJECTED)
        return torch.from_numpy(bits[:, :width].astype(np.float32)) * 2 - 1

    def _use_spellings(self, trigrams: pa.Table, names: pa.Table) -> None:
        distinct, frequencies = (column.to_numpy() for column in trigrams.columns)
        self.tf_idf = TfIdf(distinct, frequencies, len(self.rows))
        self.spellings = _array(names, "columns"), _array(names, "weights")

    def _vectors_at(self, places: Integers) -> Tensor:
        taken = np.empty((len(places), self.vectors[0].shape[1]), np.float32)
        cuts = np.searchsorted(places, self.block_starts)
        for block in np.flatnonzero(np.diff(cuts)):
            part = slice(cuts[block], cuts[block + 1])
            within = places[part] - self.block_starts[block]
            self.vectors[block].take(within, axis=0, out=taken[part], mode="clip")
        return torch.from_numpy(taken)

    def _trigrams_at(self, places: Integers) -> Trigrams:
        assert self.tf_idf is not None
        offsets = self.spellings[0].offsets.to_numpy()
        sizes = offsets[places + 1] - offsets[places]
        entries = np.repeat(offsets[places] - offsets_of(sizes)[:-1], sizes) + np.arange(
            sizes.sum()
        )
        columns, weights = (lists.values.to_numpy().take(entries) for lists in self.spellings)
        return Trigrams(self.tf_idf.trigrams, sizes, columns, weights)


def _faiss() -> Any:
    import faiss  # Only a large dictionary waits for this import.

    faiss.omp_set_num_threads(torch.get_num_threads())
    return faiss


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
