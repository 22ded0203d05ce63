"""Searches a large dictionary: FAISS proposes names, and their concepts are then scored exactly.

So every score is the exact search's, but a concept may be missed. FAISS sees a name's vector
joined to a random projection of its trigrams, weighted so that their product is the rank score.
By the cosine alone, one best concept in ten would not be proposed. It keeps short codes of those
vectors in lists around centroids, and reads only the nearest lists. The worse the best concept in
those, the more lists it reads in a further round.
"""

import logging
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from hashlib import shake_128
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from keblm_ray.linking.index import (
    CPU,
    EmbedBlock,
    Index,
    Penalties,
    TfIdf,
    Trigrams,
    rank_scores,
)
from keblm_ray.model.batch import Integers, offsets_of, places_in, runs_from

log = logging.getLogger(__name__)

VERSION = 2
"""Raise it with any change to `Tables`, so that cached ones are built again."""
FEWEST_NAMES = 200_000
"""With fewer, the exact search takes no longer than MiniLM takes to read the mention."""
NAMES_IN_A_LIST, MOST_LISTS, SAMPLE_FOR_A_LIST = 1000, 2048, 100
PROJECTED = 128
"""The trigrams are projected to at least this many dimensions."""
FEWEST_PARTS, WIDEST_PART = 96, 4
"""A code has at least so many parts of four bits, each for at most so many dimensions."""
PROPOSED_AT_ONCE, SCORED_AT_ONCE = 2**19, 2**14
"""Both count proposed names. FAISS gains from large batches, and the scoring from small ones."""
MOST_PAIRS = 2**17
"""A concept brings all its names. A batch has fewer pairs than this before its last query."""

Floats = NDArray[np.float32]


class Round(NamedTuple):
    below: float
    """A text gets the last round for which its best rank score so far is below this."""
    share: float
    """FAISS reads this share of the lists."""
    names: int
    """It proposes so many names for each concept that is wanted."""


ROUNDS = (
    Round(np.inf, 1 / 32, 5),
    Round(0.97, 1 / 16, 6),
    Round(0.9, 1 / 3, 12),
    Round(0.8, 1 / 2, 25),
    Round(0.5, 1, 25),
    Round(-np.inf, 1, 120),
)
"""Every text has the first. One with too few concepts goes on to the next, whatever its score,
since a concept with hundreds of names may have taken all the proposals."""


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


class _Queries(NamedTuple):
    vectors: Floats
    trigrams: Trigrams
    sought: list[list[str]]
    """Holds the keys of each query's quantities."""

    def take(self, rows: Integers) -> "_Queries":
        sought = [self.sought[row] for row in rows]
        return _Queries(self.vectors[rows], self.trigrams.take(rows), sought)


class _Pairs(NamedTuple):
    """Pairs queries with names, sorted by query and then by place."""

    queries: Integers
    places: Integers

    def take(self, which: Integers | NDArray[np.bool_]) -> "_Pairs":
        return _Pairs(self.queries[which], self.places[which])


class _Hits(NamedTuple):
    """Holds the fields of `Hit`, each [Q, count]. A rank score of −∞ marks a spare slot."""

    rows: Integers
    cosines: Floats
    rank_scores: Floats

    @classmethod
    def empty(cls, queries: int, count: int) -> "_Hits":
        zeros = np.zeros((queries, count), np.float32)
        return cls(zeros.astype(np.int64), zeros, zeros - np.inf)

    def put(self, where: Integers | tuple[Integers, Integers], hits: "_Hits") -> None:
        for field, values in zip(self, hits, strict=True):
            field[where] = values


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
        self.vectors = [b.vectors().contiguous().numpy() for b in self.blocks if b.vectors]
        self.rows, self.block_starts = (
            np.concatenate(layout),
            offsets_of(np.array([*map(len, layout)])),
        )
        sizes = np.concatenate([block.sizes for block in self.blocks])
        self.starts = offsets_of(sizes)
        self.concepts = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)

        def build() -> Tables:
            log.info(f"Indexing the vectors of {len(texts):,} names.")
            spellings = _spellings(texts, layout)
            self._use_spellings(*spellings)
            return Tables(self._codes(), *spellings)

        tables = keep(build) if keep else build()
        self._use_spellings(tables.trigrams, tables.names)
        self.codes = _faiss().deserialize_index(_array(tables.codes, "bytes").to_numpy())

    def best_hits(
        self, texts: list[str], vectors: Tensor | None, count: int, hidden: Sequence[int]
    ) -> list[Tensor]:
        assert vectors is not None
        assert self.tf_idf is not None
        trigrams = self.tf_idf(Trigrams.count(texts))
        joined = self._joined(vectors, trigrams, self._signs(trigrams.trigrams))
        queries = _Queries(vectors.contiguous().numpy(), trigrams, self.sought_by(texts))
        found, hidden_rows = _Hits.empty(len(texts), count), np.array(hidden, np.int64)
        rounds = np.zeros(len(texts), np.int64)
        for number, (_, share, names) in enumerate(ROUNDS):
            due = np.flatnonzero(rounds == number)
            for batch, owners in self._propose(joined, due, share, names * count):
                pairs = self._names_of(owners, hidden_rows)
                found.put(batch, self._best_concepts(queries.take(batch), pairs, count))
            best, last = found.rank_scores[due, 0], found.rank_scores[due, -1]
            by_score = sum(best < later.below for later in ROUNDS[1:])
            rounds[due] = np.maximum(by_score, number + np.isinf(last))
        return list(map(torch.from_numpy, found))

    def _propose(
        self, joined: Floats, due: Integers, share: float, names: int
    ) -> Iterator[tuple[Integers, Integers]]:
        """Yields batches of the due queries, and their concepts [Q, names], where −1 is none."""
        lists = _faiss().extract_index_ivf(self.codes).nlist
        options = _faiss().SearchParametersIVF(nprobe=math.ceil(share * lists))
        for many in _slices(len(due), PROPOSED_AT_ONCE // names):
            _, places = self.codes.search(joined[due[many]], names, params=options)
            for few in _slices(len(places), SCORED_AT_ONCE // names):
                owners = np.sort(np.where(places[few] < 0, -1, self.concepts[places[few]]))
                owners[np.diff(owners, prepend=-1) == 0] = -1
                pairs = (self.starts[owners + 1] - self.starts[owners]).sum(1, where=owners >= 0)
                cuts = 1 + np.flatnonzero(np.diff(offsets_of(pairs)[:-1] // MOST_PAIRS))
                yield from zip(np.split(due[many][few], cuts), np.split(owners, cuts), strict=True)

    def _names_of(self, owners: Integers, hidden: Integers) -> _Pairs:
        """Pairs each query with the visible names of its concepts."""
        is_real = owners >= 0
        starts = self.starts[owners[is_real]]
        sizes = self.starts[owners[is_real] + 1] - starts
        pairs = _Pairs(np.nonzero(is_real)[0].repeat(sizes), runs_from(starts, sizes))
        return pairs.take(~np.isin(self.rows[pairs.places], hidden)) if len(hidden) else pairs

    def _best_concepts(self, queries: _Queries, pairs: _Pairs, count: int) -> _Hits:
        """Scores the pairs exactly. A *run* is the pairs of one query with one concept's names."""
        cosines, penalties = self._cosines(queries, pairs), self._penalties(queries, pairs)
        spellings = self._trigrams_at(pairs.places).paired_products(queries.trigrams, pairs.queries)
        is_start = np.diff(self.concepts[pairs.places], prepend=-1) != 0
        is_start |= np.diff(pairs.queries, prepend=-1) != 0
        starts, lowered = np.flatnonzero(is_start), cosines - penalties
        nearest = np.maximum.reduceat(lowered, starts)
        best_spellings = np.maximum.reduceat(spellings - penalties, starts)
        scores = rank_scores(nearest, best_spellings, self.ngram_weight)

        run_queries = pairs.queries[starts]
        ranks = places_in(np.bincount(run_queries))
        winners = np.lexsort((-scores, run_queries))[ranks < count]
        nearest_pairs = np.flatnonzero(lowered == nearest[is_start.cumsum() - 1])
        firsts = nearest_pairs[np.searchsorted(nearest_pairs, starts[winners])]
        hits = _Hits(self.rows[pairs.places[firsts]], cosines[firsts], scores[winners])
        found = _Hits.empty(len(queries.vectors), count)
        found.put((run_queries[winners], ranks[ranks < count]), hits)
        return found

    def _cosines(self, queries: _Queries, pairs: _Pairs) -> Floats:
        cosines, order = np.empty(len(pairs.places), np.float32), pairs.places.argsort()
        partners = pairs.queries[order]
        for part, vectors, rows in self._by_block(pairs.places[order]):
            cosines[order[part]] = _paired_products(vectors, rows, queries.vectors, partners[part])
        return cosines

    def _penalties(self, queries: _Queries, pairs: _Pairs) -> Floats:
        """Only the queries that have a quantity pay for this."""
        penalties = np.zeros(len(pairs.places), np.float32)
        is_seeking = np.array(list(map(bool, queries.sought)))
        which = np.flatnonzero(is_seeking[pairs.queries])
        seeking = Penalties([list(filter(None, queries.sought))], CPU)
        [table] = seeking.of(self.offered, self.rows[pairs.places[which]])
        if table is not None:
            columns = (is_seeking.cumsum() - 1)[pairs.queries[which]]
            penalties[which] = table.numpy()[np.arange(len(which)), columns]
        return penalties

    def _codes(self) -> pa.Table:
        assert self.tf_idf is not None
        signs, names = self._signs(self.tf_idf.trigrams), len(self.rows)

        def joined(places: Integers) -> Floats:
            vectors = np.concatenate([block[rows] for _, block, rows in self._by_block(places)])
            return self._joined(torch.from_numpy(vectors), self._trigrams_at(places), signs)

        lists = min(MOST_LISTS, math.ceil(names / NAMES_IN_A_LIST))
        step = max(1, names // max(10_000, SAMPLE_FOR_A_LIST * lists))
        index = _trained(joined(np.arange(0, names, step)), lists, self.vectors[0].shape[1])
        for start, stop in pairwise(self.block_starts):
            index.add(joined(np.arange(start, stop)))
        return pa.table({"bytes": _faiss().serialize_index(index)})

    def _joined(self, vectors: Tensor, trigrams: Trigrams, signs: Tensor) -> Floats:
        projected, weight = normalize(trigrams.to(CPU) @ signs), self.ngram_weight
        parts = math.sqrt(1 - weight) * vectors, math.sqrt(weight) * projected
        return torch.cat(parts, 1).numpy()

    def _signs(self, trigrams: Integers) -> Tensor:
        """Gives each trigram random signs, which fill the vectors to a multiple of their parts."""
        encoder_width = self.vectors[0].shape[1]
        width = PROJECTED + -(encoder_width + PROJECTED) % _parts(encoder_width)
        digests = b"".join(shake_128(x.tobytes()).digest(2 * PROJECTED // 8) for x in trigrams)
        bits = np.unpackbits(np.frombuffer(digests, np.uint8)).reshape(len(trigrams), 2 * PROJECTED)
        return torch.from_numpy(bits[:, :width].astype(np.float32)) * 2 - 1

    def _use_spellings(self, trigrams: pa.Table, names: pa.Table) -> None:
        from scipy.sparse import csr_array  # Only a large dictionary waits for this import.

        distinct, frequencies = (column.to_numpy() for column in trigrams.columns)
        self.tf_idf = TfIdf(distinct, frequencies, len(self.rows))
        columns, weights = _array(names, "columns"), _array(names, "weights")
        offsets = columns.offsets.to_numpy()
        if offsets[-1] < 2**31:  # SciPy would otherwise copy the mapped columns, to widen them.
            offsets = offsets.astype(np.int32)
        arrays = weights.values.to_numpy(), columns.values.to_numpy(), offsets
        self.spellings = csr_array(arrays, shape=(len(self.rows), len(distinct)))

    def _by_block(self, places: Integers) -> Iterator[tuple[slice, Floats, Integers]]:
        """Takes ascending places. Yields each block's part of them, its vectors, and their rows."""
        cuts = np.searchsorted(places, self.block_starts)
        for block in np.flatnonzero(np.diff(cuts)):
            part = slice(cuts[block], cuts[block + 1])
            yield part, self.vectors[block], places[part] - self.block_starts[block]

    def _trigrams_at(self, places: Integers) -> Trigrams:
        assert self.tf_idf is not None
        taken = self.spellings[places]
        return Trigrams(self.tf_idf.trigrams, np.diff(taken.indptr), taken.indices, taken.data)


def _parts(encoder_width: int) -> int:
    return max(FEWEST_PARTS, math.ceil((encoder_width + PROJECTED) / WIDEST_PART))


def _trained(sample: Floats, lists: int, encoder_width: int) -> Any:
    """Returns an empty index. Its centroids are directions from the mean of the encoder's vectors.

    With the trigrams in the centroids, a small encoder would miss twice as many best concepts.
    """
    faiss, width = _faiss(), sample.shape[1]
    centred = sample[:, :encoder_width] - sample[:, :encoder_width].mean(0)
    means = faiss.Kmeans(encoder_width, lists, niter=10, spherical=True, min_points_per_centroid=1)
    means.train(centred)
    codes = faiss.index_factory(width, f"IVF{lists},PQ{_parts(encoder_width)}x4fs")
    codes.quantizer.add(np.pad(means.centroids, [(0, 0), (0, width - encoder_width)]))
    codes.pq.cp.min_points_per_centroid = 1  # FAISS would warn of a small sample.
    index = faiss.IndexPreTransform(faiss.CenteringTransform(width), codes)
    index.train(sample)
    return index


def _paired_products(left: Floats, lefts: Integers, right: Floats, rights: Integers) -> Floats:
    """Returns the dot product of `left[lefts[n]]` and `right[rights[n]]`, and copies no row."""
    faiss, products = _faiss(), np.empty(len(lefts), np.float32)
    pointers = map(faiss.swig_ptr, (left, lefts, right, rights, products))
    faiss.pairwise_indexed_inner_product(left.shape[1], len(lefts), *pointers)
    return products


def _slices(length: int, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(start, start + size) for start in range(0, length, size))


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
