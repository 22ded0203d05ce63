"""Packs a batch's texts end to end, without padding."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Integers = NDArray[np.integer]


@dataclass(frozen=True)
class Batch:
    """Holds N texts of T tokens in all, and the R tokens whose hidden states the loss reads.

    The arrays stay on the host, so that shapes and offsets never wait for a GPU.
    """

    ids: Integers  # [T]
    lengths: Integers  # [N]
    rows: Integers
    """These R indices into `ids` ascend, and each text has at least one."""
    labels: Integers
    """Each row has a label, such as the token that was masked there."""
    segments: Integers | None = None
    """Where a text is a pair, each token has BERT's token type. None means that all are 0."""
    kinds: Integers | None = None
    """Where an objective has several losses, these say which one reads each row."""
    weights: NDArray[np.floating] | None = None
    """Each row has a factor in the mean loss. None means that all are 1."""

    @classmethod
    def of_all_tokens(cls, ids: Integers, lengths: Integers) -> "Batch":
        return cls(ids, lengths, np.arange(len(ids)), np.zeros_like(ids))

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> "Batch":
        """Undoes `split`."""
        starts = offsets_of(np.array([len(batch.ids) for batch in batches]))
        moved = [replace(b, rows=b.rows + at) for b, at in zip(batches, starts, strict=False)]
        present = (name for name, array in vars(moved[0]).items() if array is not None)
        return cls(**{name: np.concatenate([vars(b)[name] for b in moved]) for name in present})

    def first_tokens(self, labels: Integers) -> "Batch":
        """Returns the same texts with only their first tokens as rows. `labels` is [N]."""
        return replace(self, rows=self.offsets[:-1], labels=labels)

    @property
    def offsets(self) -> Integers:
        """Returns where each text starts, and where the last one ends, as [N + 1]."""
        return offsets_of(self.lengths)

    @property
    def positions(self) -> Integers:
        """Returns each token's place in its own text, as [T]."""
        return places_in(self.lengths)

    @property
    def rows_per_text(self) -> Integers:
        return np.diff(np.searchsorted(self.rows, self.offsets))

    def split(self, bounds: Integers) -> list["Batch"]:
        """Returns a batch of the texts from each of `bounds` up to the next."""
        tokens = self.offsets[bounds]
        rows = np.searchsorted(self.rows, tokens)
        batches = []
        for index in range(len(bounds) - 1):
            n, t, r = (slice(edges[index], edges[index + 1]) for edges in (bounds, tokens, rows))
            arrays = self.ids[t], self.lengths[n], self.rows[r] - t.start, self.labels[r]
            segments = None if self.segments is None else self.segments[t]
            kinds = None if self.kinds is None else self.kinds[r]
            weights = None if self.weights is None else self.weights[r]
            batches.append(Batch(*arrays, segments, kinds, weights))
        return batches

    def in_chunks(self, tokens: int) -> list["Batch"]:
        """Splits it into batches that have fewer than `tokens` tokens before their last text."""
        _, starts = np.unique(self.offsets[:-1] // tokens, return_index=True)
        return self.split(np.append(starts, len(self.lengths)))

    def in_blocks(self, size: int) -> tuple["Batch", Integers]:
        """Reorders the texts so that each `size` tokens hold whole ones. None may be longer.

        Texts of one token fill the gaps. The new batch is only for a forward pass, and comes with
        the places of this batch's `rows` among its own.
        """
        blocks = blocks_of(self.lengths, size)
        gaps = size - np.bincount(blocks, self.lengths).astype(np.int64)
        fillers = int(gaps.sum())
        order = np.argsort(np.append(blocks, np.repeat(np.arange(len(gaps)), gaps)), stable=True)
        lengths = np.pad(self.lengths, (0, fillers), constant_values=1)
        tokens = runs_from(offsets_of(lengths)[order], lengths[order])

        def moved(values: Integers, filler: int = 0) -> Integers:
            return np.pad(values, (0, fillers), constant_values=filler)[tokens]

        numbers = np.full(len(self.ids), -1)
        numbers[self.rows] = np.arange(len(self.rows))
        numbers = moved(numbers, filler=len(self.rows))
        rows = np.flatnonzero(numbers >= 0)
        places = np.empty(len(self.rows) + 1, np.int64)
        places[numbers[rows]] = np.arange(len(rows))
        segments = None if self.segments is None else moved(self.segments)
        batch = Batch(moved(self.ids), lengths[order], rows, np.zeros_like(rows), segments)
        return batch, places[:-1]


Forward = Callable[[Batch], "Tensor"]
"""It returns the last hidden states at a batch's `rows`, as [R, d]."""


@dataclass(frozen=True)
class MicroBatch:
    """Holds a part of a step's batch: all of one worker's, or what goes through one pass."""

    step: int
    batch: Batch
    examples: int
    share: float
    """It has this share of the rows that the step's loss is a mean over, across all workers."""
    teacher: int | None = None
    """A replay step replays the adapter with this index."""

    def split(self, count: int) -> list["MicroBatch"]:
        """Splits it between whole examples, as evenly as they go."""
        return self._parts(np.arange(count + 1) * self.examples // count) if count > 1 else [self]

    def head(self, examples: int) -> "MicroBatch":
        return self._parts(np.array([0, examples]))[0]

    def _parts(self, bounds: Integers) -> list["MicroBatch"]:
        batches = self.batch.split(bounds * (len(self.batch.lengths) // self.examples))
        shares = [self.share * len(batch.rows) / len(self.batch.rows) for batch in batches]
        parts = zip(batches, np.diff(bounds).tolist(), shares, strict=True)
        return [MicroBatch(self.step, *part, self.teacher) for part in parts]


WorkerBatches = Iterator[MicroBatch]
"""It yields one worker's part of each step that is left."""


def offsets_of(lengths: Integers) -> Integers:
    """Turns lengths into offsets: [2, 3] gives [0, 2, 5]."""
    return np.concatenate([[0], np.cumsum(lengths)])


def places_in(lengths: Integers) -> Integers:
    """Numbers the items within each run: [2, 3] gives [0, 1, 0, 1, 2]."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)


def runs_from(starts: Integers, lengths: Integers) -> Integers:
    """Lists each run's indices: starts [7, 1] and lengths [2, 3] give [7, 8, 1, 2, 3]."""
    return np.repeat(starts, lengths) + places_in(lengths)


def blocks_of(lengths: Integers, size: int) -> Integers:
    """Returns each text's block. A block has at most `size` tokens, unless it is one longer text.

    It takes the longest text that is left, and then the longest that still fits, until none does.
    """
    order = np.argsort(lengths, stable=True)
    texts, ascending = order.tolist(), lengths[order].tolist()
    blocks, block, room = [0] * len(texts), -1, 0
    while texts:
        place = bisect_right(ascending, room) - 1
        if place == -1:
            block, room = block + 1, size
        room -= ascending.pop(place)
        blocks[texts.pop(place)] = block
    return np.array(blocks)
