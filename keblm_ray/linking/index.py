"""Searches exactly for the concepts whose names are nearest to a text.

    rank score = (1 − w) · the best cosine of its names + w · the best TF-IDF cosine of its names

The TF-IDF is of character trigrams, so it knows spellings that an encoder has never seen. It equals
scikit-learn's `char_wb`, which is not used because every `link` would wait for its import.

Neither can tell stage 4 from stage 1. So both of a name's scores lose a penalty, in proportion to
the share of the text's numbers, units and signs that it lacks.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from keblm_ray.linking.quantities import quantities
from keblm_ray.model.batch import Integers, offsets_of, runs_from
from keblm_ray.model.device import to_device
from keblm_ray.model.products import linear

NAMES_IN_A_BLOCK = 16_384
ROWS_IN_A_GROUP = 16
SCORES_AT_ONCE = 2**21
TIMES_MORE_ON_A_GPU = 32
"""A GPU then takes 4,096 texts at once, and is not kept waiting for the host's next kernel."""
PENALTY, PENALTY_WITHOUT_QUANTITIES = 0.2, 0.1
"""A name that has none of a text's quantities loses this much, with and without others. With
MiniLM, they raised top1 on MEDIC's held-out names with numbers by nine points."""
MAX_CHARACTERS = 1000
"""Trigrams are counted in this many characters at the start of a text."""
_MIXER = np.uint64(0x9E3779B97F4A7C15)
"""Multiplying by it spreads a trigram's 63 bits over the upper 32, which then stand for it."""
CPU = torch.device("cpu")

Scores = TypeVar("Scores", Tensor, NDArray[np.float32])
Vectors = Callable[[], Tensor]
"""Returns a block's unit vectors, on the CPU. It may read them from a disk each time."""
EmbedBlock = Callable[[list[str]], Vectors]


class SparseMatrix(NamedTuple):
    """Holds compressed sparse rows on a device."""

    columns: Tensor
    starts: Tensor
    weights: Tensor

    def __matmul__(self, dense: Tensor) -> Tensor:
        columns, starts, weights = self
        return embedding_bag(columns, dense, starts, mode="sum", per_sample_weights=weights)


@dataclass(frozen=True)
class Trigrams:
    """Holds a sparse matrix of N texts by G trigrams, with E entries."""

    trigrams: Integers
    """Holds the hashes of the trigrams, ascending, as [G]."""
    sizes: Integers
    """Counts each text's entries, which follow those of the text before, as [N]."""
    columns: Integers
    """Gives each entry's position among the trigrams, as [E]."""
    weights: NDArray[np.float32]

    @classmethod
    def count(cls, texts: Sequence[str]) -> Self:
        """Counts the trigrams. Each character but a space is the middle of one."""
        texts = [text[:MAX_CHARACTERS] for text in texts]
        points = np.frombuffer(f" {' '.join(texts)} ".encode("utf-32-le"), "<u4").astype(np.uint64)
        left, middle, right = points[:-2], points[1:-1], points[2:]
        hashes = (left << 42 | middle << 21 | right) * _MIXER >> 32
        rows = np.repeat(np.arange(len(texts), dtype=np.uint64), [len(t) + 1 for t in texts])
        entries = (rows[:-1] << 32 | hashes)[middle != ord(" ")]
        entries, counts = np.unique(entries, return_counts=True)
        trigrams, columns = np.unique(entries.astype(np.uint32), return_inverse=True)
        sizes = np.bincount((entries >> 32).astype(np.int64), minlength=len(texts))
        return cls(trigrams, sizes, columns.astype(np.int32), counts.astype(np.float32))

    def take(self, texts: Integers) -> Self:
        """Returns the matrix of these texts."""
        sizes = self.sizes[texts]
        entries = runs_from(offsets_of(self.sizes)[texts], sizes)
        columns, weights = self.columns[entries], self.weights[entries]
        return replace(self, sizes=sizes, columns=columns, weights=weights)

    @property
    def rows(self) -> Integers:
        """Returns each entry's text, as [E]."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def to(self, device: torch.device) -> SparseMatrix:
        arrays = self.columns, offsets_of(self.sizes)[:-1].astype(np.int32), self.weights
        return SparseMatrix(*(torch.from_numpy(array).to(device) for array in arrays))

    def dense(self, device: torch.device) -> Tensor:
        """Returns the transposed matrix and a last row of zeros, as [G + 1, N]."""
        dense = torch.zeros(len(self.trigrams) + 1, len(self.sizes), device=device)
        cells = to_device(np.stack([self.columns, self.rows]), device)
        dense[cells[0], cells[1]] = to_device(self.weights, device, dense.dtype)
        return dense

    def columns_among(self, other: "Trigrams", device: torch.device) -> Tensor:
        """Returns each trigram's row in `other.dense`, as [G]. Those it lacks get the zeros."""
        positions, is_shared = _find(self.trigrams, other.trigrams)
        columns = np.full(len(self.trigrams), len(other.trigrams))
        columns[positions[is_shared]] = np.flatnonzero(is_shared)
        return to_device(columns, device, torch.int32)

    def products(self, batches: Sequence["Trigrams"], device: torch.device) -> Iterator[Tensor]:
        """Yields the dot products [N, Q] of these texts with each batch of Q queries.

        The dense factor has only the queries' trigrams, so that it fits into a CPU's cache.
        """
        matrix = self.to(device)
        for queries in batches:
            columns = self.columns_among(queries, device).index_select(0, matrix.columns)
            yield matrix._replace(columns=columns) @ queries.dense(device)

    def paired_products(self, queries: "Trigrams", partners: Integers) -> NDArray[np.float32]:
        """Returns each text's dot product with the one query that `partners` gives it, as [N]."""
        matrix = self.to(CPU)
        cells = self.columns_among(queries, CPU).mul_(len(queries.sizes))
        cells = cells.index_select(0, matrix.columns)
        cells += torch.from_numpy(partners.astype(np.int32).repeat(self.sizes))
        return (matrix._replace(columns=cells) @ queries.dense(CPU).view(-1, 1)).numpy().ravel()


@dataclass(frozen=True)
class TfIdf:
    """Weighs trigrams by how rare they are among a dictionary's names."""

    trigrams: Integers
    frequencies: NDArray[np.number]
    """Counts the names that have each trigram."""
    names: int

    @classmethod
    def of(cls, blocks: Sequence[Trigrams]) -> Self:
        trigrams = np.concatenate([block.trigrams for block in blocks])
        counts = np.concatenate([np.bincount(block.columns) for block in blocks])
        distinct, positions = np.unique(trigrams, return_inverse=True)
        names = sum(len(block.sizes) for block in blocks)
        return cls(distinct, np.bincount(positions, counts), names)

    def __call__(self, counts: Trigrams) -> Trigrams:
        """Returns unit vectors. Unknown trigrams count too, so that nonsense is near nothing."""
        positions, is_known = _find(self.trigrams, counts.trigrams)
        frequencies = np.zeros(len(positions))
        frequencies[is_known] = self.frequencies[positions[is_known]]
        rarity = 1 + np.log((1 + self.names) / (1 + frequencies))
        weights, rows = counts.weights * rarity[counts.columns], counts.rows
        norms = np.sqrt(np.bincount(rows, weights**2))
        return replace(counts, weights=(weights / norms[rows]).astype(np.float32))


class Hit(NamedTuple):
    row: int
    """The concept's nearest name is in this row of the dictionary."""
    cosine: float
    rank_score: float


@dataclass(frozen=True)
class Block:
    """Holds the N names of C whole concepts. A search brings one block at a time to the device."""

    rows: Integers
    """Gives each name's row in the dictionary, as [N]."""
    sizes: Integers
    """Counts each concept's names, which follow those of the concept before, as [C]."""
    vectors: Vectors | None
    trigrams: Trigrams | None


class Index:
    """Searches a dictionary's names in blocks. Without `embed`, TF-IDF stands in for the cosine.

    `offered` has the keys of each name's quantities. Without it, no name has a penalty.
    """

    def __init__(
        self,
        texts: pa.Array,
        concepts: Integers,
        embed: EmbedBlock | None,
        ngram_weight: float,
        offered: pa.ListArray | None = None,
    ) -> None:
        self.ngram_weight, self.offered, self.blocks = ngram_weight, offered, []
        layout = list(_rows_in_blocks(concepts))
        counts = []
        if ngram_weight or not embed:
            counts = [Trigrams.count(texts.take(rows).to_pylist()) for rows in layout]
        self.tf_idf = TfIdf.of(counts) if counts else None
        for rows in layout:
            _, sizes = np.unique(concepts[rows], return_counts=True)
            vectors = embed(texts.take(rows).to_pylist()) if embed else None
            trigrams = self.tf_idf(counts.pop(0)) if self.tf_idf else None
            self.blocks.append(Block(rows, sizes, vectors, trigrams))

    def search(
        self, texts: list[str], vectors: Tensor | None, count: int, hidden: Sequence[int] = ()
    ) -> list[list[Hit]]:
        """Returns each text's `count` best concepts, as if the rows `hidden` were not there."""
        # Under the autocast of training, bf16 would round all cosines from 0.979 to 0.982 to one.
        with torch.autocast("cpu" if vectors is None else vectors.device.type, enabled=False):
            found = self.best_hits(texts, vectors, count, hidden)
        fields = [field.tolist() for field in found]
        return [
            [hit for hit in map(Hit, rows, cosines, scores) if hit.rank_score > -np.inf]
            for rows, cosines, scores in zip(*fields, strict=True)
        ]

    def sought_by(self, texts: list[str]) -> list[list[str]]:
        """Returns the keys of the quantities that each text looks for among the names."""
        return [[] if self.offered is None else quantities(text).sought for text in texts]

    def best_hits(
        self, texts: list[str], vectors: Tensor | None, count: int, hidden: Sequence[int]
    ) -> list[Tensor]:
        """Returns the three fields of `Hit`, each [Q, count]. It reads nothing back from a GPU."""
        device = CPU if vectors is None else vectors.device
        at_once = SCORES_AT_ONCE * (TIMES_MORE_ON_A_GPU if device.type == "cuda" else 1)
        size = 1 + at_once // max(NAMES_IN_A_BLOCK, *(len(block.rows) for block in self.blocks))
        batches = [slice(start, start + size) for start in range(0, len(texts), size)]
        trigrams = [self.tf_idf(Trigrams.count(texts[b])) for b in batches] if self.tf_idf else []
        sought = self.sought_by(texts)
        penalties = Penalties([sought[batch] for batch in batches], device)
        best: list[Tensor] = []
        for block in self.blocks:
            scores: list[Iterator[Tensor | None]] = [penalties.of(self.offered, block.rows)]
            if block.vectors and vectors is not None:
                names = block.vectors().to(device)
                scores.append(map(partial(linear, names), (vectors[batch] for batch in batches)))
            if block.trigrams:
                scores.append(block.trigrams.products(trigrams, device))
            select = _ConceptSelector(block, hidden, count, self.ngram_weight, device)
            hits = [torch.cat(field) for field in zip(*map(select, *scores), strict=True)]
            if best:
                hits = [torch.cat(pair, 1) for pair in zip(best, hits, strict=True)]
            order = hits[-1].argsort(descending=True, stable=True)[:, :count]
            best = [field.gather(1, order) for field in hits]
        return best


class Penalties:
    """Holds the quantities that batches of texts look for, each with its share of its text's."""

    def __init__(self, batches: Sequence[Sequence[list[str]]], device: torch.device) -> None:
        self.batches, self.device = batches, device
        keys = dict.fromkeys(key for batch in batches for key in chain(*batch))
        self.places = {key: place for place, key in enumerate(keys)}

    def of(self, offered: pa.ListArray | None, rows: Integers) -> Iterator[Tensor | None]:
        """Yields the penalties [N, Q] of these names for each batch, or None if it has none."""
        if offered is None or not self.places:
            yield from (None for _ in self.batches)
            return
        keys = offered.take(rows)
        sizes = pc.list_value_length(keys).to_numpy()
        places = pc.index_in(keys.flatten(), pa.array(self.places)).fill_null(len(self.places))
        columns = to_device(places.to_numpy(), self.device)
        starts = to_device(offsets_of(sizes)[:-1], self.device)
        full = np.where(sizes > 0, PENALTY, PENALTY_WITHOUT_QUANTITIES)
        most = to_device(full, self.device, torch.float32)[:, None]
        for batch in self.batches:
            if not any(batch):
                yield None
                continue
            shares = np.zeros((len(self.places) + 1, len(batch)), np.float32)
            for column, sought in enumerate(batch):
                shares[[self.places[key] for key in sought], column] = 1 / max(len(sought), 1)
            weights = to_device(shares, self.device, torch.float32)
            yield most * (weights.sum(0) - embedding_bag(columns, weights, starts, mode="sum"))


class _ConceptSelector:
    """Selects a block's best concepts, with shapes that do not depend on the scores."""

    def __init__(
        self, block: Block, hidden: Sequence[int], count: int, weight: float, device: torch.device
    ) -> None:
        self.ngram_weight, self.count = weight, min(count, len(block.sizes))
        self.rows, self.sizes = to_device(block.rows, device), to_device(block.sizes, device)
        self.ends = self.sizes.cumsum(0)
        self.concepts = to_device(np.repeat(np.arange(len(block.sizes)), block.sizes), device)
        self.hidden = to_device(np.flatnonzero(np.isin(block.rows, hidden)), device)
        self.most_names = int(np.sort(block.sizes)[-self.count :].sum())

    def __call__(
        self, penalties: Tensor | None, cosines: Tensor, spellings: Tensor | None = None
    ) -> list[Tensor]:
        """Takes the names' scores [N, Q], and returns the fields of `Hit`, each [Q, count]."""
        lowered = cosines if penalties is None else cosines - penalties
        nearest = scores = self._best_of_each_concept(lowered)
        if spellings is not None:
            spellings = spellings if penalties is None else spellings.sub_(penalties)
            spellings = self._best_of_each_concept(spellings)
            scores = rank_scores(nearest, spellings, self.ngram_weight)
        scores, winners = _top_rows(scores, self.count)
        names = self._nearest_names(lowered.T, winners, nearest.T.gather(1, winners))
        return [self.rows[names], cosines.T.gather(1, names), scores]

    def _best_of_each_concept(self, scores: Tensor) -> Tensor:
        scores.index_fill_(0, self.hidden, -torch.inf)
        best = scores.new_full((len(self.sizes), scores.shape[1]), -torch.inf)
        return best.scatter_reduce_(0, self.concepts[:, None].expand_as(scores), scores, "amax")

    def _nearest_names(self, cosines: Tensor, winners: Tensor, nearest: Tensor) -> Tensor:
        """Returns the place of each winner's first name that has the cosine `nearest`.

        The winners' names are laid end to end in slots, and the last name fills any spare slots.
        """
        ends = self.sizes[winners].cumsum(1)
        # A GPU would have to stop for the exact width, so it takes the largest possible.
        width = int(ends.max()) if ends.is_cpu else self.most_names
        slots = torch.arange(width, device=ends.device).minimum(ends[:, -1:] - 1)
        ranks = torch.searchsorted(ends, slots, right=True)
        names = slots + (self.ends[winners] - ends).gather(1, ranks)
        names.masked_fill_(cosines.gather(1, names) != nearest.gather(1, ranks), len(self.rows))
        return torch.full_like(winners, len(self.rows)).scatter_reduce_(1, ranks, names, "amin")


def rank_scores(cosines: Scores, spellings: Scores, ngram_weight: float) -> Scores:
    return (1 - ngram_weight) * cosines + ngram_weight * spellings


def _top_rows(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns `scores.T.topk(count)`, which is slower. Only the best groups can have those rows."""
    groups = len(scores) // ROWS_IN_A_GROUP
    if groups <= count:
        return scores.T.topk(count)
    numbers = torch.arange(len(scores), device=scores.device)
    grouped, others = numbers.tensor_split([groups * ROWS_IN_A_GROUP])
    maxima = scores[: len(grouped)].unflatten(0, (groups, -1)).amax(1)
    rows = grouped.view(groups, -1)[maxima.T.topk(count, sorted=False).indices].flatten(1)
    rows = torch.cat([rows, others.expand(len(rows), -1)], 1)
    best, places = scores.T.gather(1, rows).topk(count)
    return best, rows.gather(1, places)


def _rows_in_blocks(concepts: Integers) -> Iterator[Integers]:
    """Yields the rows of each block, which ends at the first new concept after it is full."""
    order = np.argsort(concepts, kind="stable")
    _, starts = np.unique(concepts[order], return_index=True)
    _, firsts = np.unique(starts // NAMES_IN_A_BLOCK, return_index=True)
    return (order[start:stop] for start, stop in pairwise([*starts[firsts], len(order)]))


def _find(ascending: Integers, wanted: Integers) -> tuple[Integers, NDArray[np.bool_]]:
    """Returns the position of each wanted value, and whether it is there."""
    positions = np.searchsorted(ascending, wanted)
    return positions, positions < np.searchsorted(ascending, wanted, side="right")
