"""What a fine-tuning stores for people and programs to read."""

import statistics
from typing import Self

from pydantic import BaseModel, Field, JsonValue

from keblm_ray.linking.evidence import Evidence
from keblm_ray.store import Record


class Gain(BaseModel):
    mean: float
    low: float
    """With `high`, the 95% interval."""
    high: float
    p: float
    """Two-sided."""


class Spread(BaseModel):
    mean: float
    std: float | None
    """The sample standard deviation over seeds, if there are several."""
    seeds: list[float]

    @classmethod
    def of(cls, scores: list[float]) -> Self:
        std = statistics.stdev(scores) if len(scores) > 1 else None
        return cls(mean=statistics.fmean(scores), std=std, seeds=scores)


class Point(BaseModel):
    settings: dict[str, JsonValue]
    """Those that the grid varies."""
    dev: Spread | None
    """Of the selecting metric. None if a seed diverged in its first epoch."""
    epochs: list[list[float]]
    """For each seed, that metric after each epoch."""
    steps: int
    seconds: float
    """Of all its seeds together."""


class Results(Record):
    model: str
    settings: dict[str, JsonValue]
    """Of the point that dev selected."""
    seeds: list[int]
    grid: list[Point]
    scores: dict[str, dict[str, Spread]]
    notes: list[str]
    examples: dict[str, str]
    """A fingerprint of each split, with its dictionary if it has one."""
    baseline: str | None = None
    gains: dict[str, dict[str, Gain]] = Field({})
    linking: dict[str, Evidence] = Field({})
    """By split, of the best seed."""

    @property
    def best_seed(self) -> int:
        """The place among `seeds` of the one that did best on dev."""
        dev = next(iter(self.scores["dev"].values())).seeds
        return dev.index(max(dev))


class Ablation(Record):
    rows: dict[str, Results]


class Downstream(Record):
    """What `finetune` or `ablate` leaves in the run whose model it was given."""

    model: str
    """The fingerprint of that model, since the run may later have another."""
    task: str
    out: str
    """With `task`, the last part of its path."""
    rows: dict[str, Results]
