"""The arithmetic of a training step: what `plan` shares GPUs by, and what benchmarks count.

Only matrix products count, and only those that the padding-free path really does. A product with a
frozen matrix costs as much again in the backward pass, and with one that trains, twice as much.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from keblm_ray.data.batches import make_steps
from keblm_ray.model.backbone import Shape
from keblm_ray.model.batch import Batch, Part
from keblm_ray.objectives.joint import Joint, Kind
from keblm_ray.stage import Stage

SAMPLED_STEPS = 24
"""By default, whole rounds of replay for up to four adapters."""


@dataclass(frozen=True)
class Work:
    tokens: float = 0
    flop: float = 0

    def __add__(self, other: Self) -> "Work":
        return Work(self.tokens + other.tokens, self.flop + other.flop)

    def __mul__(self, times: float) -> "Work":
        return Work(self.tokens * times, self.flop * times)


def stage_work(stage: Stage, start: int, stop: int) -> Work:
    """Steps `start` up to `stop`, estimated from the first of them."""
    sample = make_steps(stage, start, min(stop, start + SAMPLED_STEPS))
    steps = [training_work(stage, *step.split(1)) for step in sample]
    return sum(steps, Work()) * ((stop - start) / len(steps))


def training_work(stage: Stage, part: Part) -> Work:
    """One forward and backward pass."""
    shape, batch, adapters = stage.backbone.shape, part.batch, len(stage.adapters)
    d, m = shape.width, shape.width // stage.reduction_factor
    first, later = _Products.of_layers(shape, batch)

    if isinstance(stage.objective, Joint):
        words = int(np.sum(batch.kinds == Kind.WORDS)) * stage.objective.head_size(shape)
        return Work(len(batch.ids), 6 * ((first + later).forward(0) + words))

    # Nothing trains below the first layer's adapters, so no gradient goes there.
    total = first.frozen + first.attention + 2 * later.frozen + 3 * later.attention
    if adapters:
        total += adapters * d * m * (6 * first.rows + 8 * later.rows)
        total += adapters * d * m * 7 * d * shape.layers  # Folding, and its gradient.
    else:
        total += d * m * (5 * first.rows + 6 * later.rows)

    if part.teacher is None:
        total += 2 * len(batch.rows) * stage.objective.head_size(shape)
    else:
        total += (first + later).forward(2 * d * m)
    return Work(len(batch.ids), 2 * total)


def inference_work(stage: Stage, batch: Batch) -> Work:
    """One forward pass through a fusion that is already folded."""
    shape = stage.backbone.shape
    first, later = _Products.of_layers(shape, batch)
    fusion = 3 * len(stage.adapters) * shape.width * (shape.width // stage.reduction_factor)
    return Work(len(batch.ids), 2 * (first + later).forward(fusion))


@dataclass(frozen=True)
class _Products:
    """The multiply-adds of some of the backbone's layers, in the forward pass."""

    frozen: int = 0
    attention: int = 0
    rows: int = 0
    """How many rows reach those layers' adapters."""

    @classmethod
    def of_layers(cls, shape: Shape, batch: Batch) -> tuple["_Products", "_Products"]:
        """The first layer, and all the later ones. The last runs only on the rows that are read."""
        d, keys = shape.width, batch.lengths.astype(np.int64)
        first, *later = (
            cls(
                frozen=int(2 * d * (d * keys.sum() + (d + shape.inner) * queries.sum())),
                attention=int(2 * d * (queries @ keys)),
                rows=int(queries.sum()),
            )
            for queries in [*[keys] * (shape.layers - 1), batch.rows_per_text]
        )
        return first, sum(later, cls())

    def __add__(self, other: "_Products") -> "_Products":
        return _Products(
            self.frozen + other.frozen, self.attention + other.attention, self.rows + other.rows
        )

    def forward(self, knowledge: int) -> int:
        """With adapters or a fusion that cost `knowledge` for each row."""
        return self.frozen + self.attention + knowledge * self.rows
