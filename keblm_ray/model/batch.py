"""Texts laid end to end, without padding."""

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
    """N texts of T tokens in all, and the R tokens whose hidden states the loss reads.

    The arrays stay on the host, so that shapes and offsets never wait for a GPU.
    """

    ids: Integers
    """[T] token ids."""
    lengths: Integers
    """[N] tokens in each text."""
    rows: Integers
    """[R] ascending indices into `ids`, at least one in each text."""
    labels: Integers
    """[R] what the objective knows about each row, such as the token that was masked."""
    segments: Integers | None = None
    """[T] BERT's token types, where a text is a pair. Otherwise all are 0."""
    kinds: Integers | None = None
    """[R] which loss reads each row, where an objective has several."""
    weights: NDArray[np.floating] | None = None
    """[R] each row's factor in the mean loss. Otherwise all are 1."""

    @classmethod
    def of_all_tokens(cls, ids: Integers, lengths: Integers) -> "Batch":
        return cls(ids, lengths, np.arange(len(ids)), np.zeros_like(ids))

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> "Batch":
        """The inverse of `split`."""
        starts = offsets_of(np.array([len(batch.ids) for batch in batches]))
        moved = [replace(b, rows=b.rows + at) for b, at in zip(batches, starts, strict=False)]
        present = (name for name, array in vars(moved[0]).items() if array is not None)
        return cls(**{name: np.concatenate([vars(b)[name] for b in moved]) for name in present})

    def first_tokens(self, labels: Integers) -> "Batch":
        """The same texts, of which only the first tokens are read. `labels` is [N]."""
        return replace(self, rows=self.offsets[:-1], labels=labels)

    @property
    def offsets(self) -> Integers:
        """[N + 1] where each text starts, and where the last one ends."""
        return offsets_of(self.lengths)

    @property
    def positions(self) -> Integers:
        """[T] each token's place in its own text."""
        return places_in(self.lengths)

    @property
    def rows_per_text(self) -> Integers:
        return np.diff(np.searchsorted(self.rows, self.offsets))

    def split(self, bounds: Integers) -> list["Batch"]:
        """The texts from each of `bounds` up to the next."""
        tokens = self.offsets[bounds]
        rows = np.searchsorted(self.rows, tokens)
        batches = []
        for index in range(len(bounds) - 1):
            n, t, r = (slice(edges[index], edges[index + 1]) for edges in (bounds, tokens, rows))
            own = self.ids[t], self.lengths[n], self.rows[r] - t.start, self.labels[r]
            segments = None if self.segments is None else self.segments[t]
            kinds = None if self.kinds is None else self.kinds[r]
            weights = None if self.weights is None else self.weights[r]
            batches.append(Batch(*own, segments, kinds, weights))
        return batches

    def in_chunks(self, tokens: int) -> list["Batch"]:
        """Each has fewer than `tokens` tokens before its last text."""
        _, starts = np.unique(self.offsets[:-1] // tokens, return_index=True)
        return self.split(np.append(starts, len(self.lengths)))


Forward = Callable[[Batch], "Tensor"]
"""Gives the last hidden states at a batch's `rows`: [R, d]."""


@dataclass(frozen=True)
class MicroBatch:
    """A part of a step's batch: all of one worker's, or what it puts through one forward pass."""

    step: int
    batch: Batch
    examples: int
    share: float
    """Its share of the rows that the step's loss is a mean over, across all workers."""
    teacher: int | None = None
    """On a replay step, the index of the adapter to match."""

    def split(self, count: int) -> list["MicroBatch"]:
        """Whole examples, as evenly as they go."""
        return self._parts(np.arange(count + 1) * self.examples // count) if count > 1 else [self]

    def head(self, examples: int) -> "MicroBatch":
        return self._parts(np.array([0, examples]))[0]

    def _parts(self, bounds: Integers) -> list["MicroBatch"]:
        batches = self.batch.split(bounds * (len(self.batch.lengths) // self.examples))
        shares = [self.share * len(batch.rows) / len(self.batch.rows) for batch in batches]
        parts = zip(batches, np.diff(bounds).tolist(), shares, strict=True)
        return [MicroBatch(self.step, *each, self.teacher) for each in parts]


WorkerBatches = Iterator[MicroBatch]
"""One worker's part of each step that is left."""


def offsets_of(lengths: Integers) -> Integers:
    """[2, 3] gives [0, 2, 5]."""
    return np.concatenate([[0], np.cumsum(lengths)])


def places_in(lengths: Integers) -> Integers:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
