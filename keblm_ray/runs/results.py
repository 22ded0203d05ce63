"""Defines the scores that fine-tunings and comparisons store, for people and programs to read."""

import statistics
from typing import Literal, Self

from pydantic import BaseModel, Field, JsonValue

from keblm_ray.linking.calibration import Evidence
from keblm_ray.store import Record

Verdict = Literal["better", "worse", "within noise"]


class Gain(BaseModel):
    """Holds a difference in score, with its 95% interval and its two-sided p-value."""

    mean: float
    low: float
    high: float
    p: float

    @property
    def verdict(self) -> Verdict:
        if self.low > 0:
            return "better"
        return "worse" if self.high < 0 else "within noise"


class Spread(BaseModel):
    mean: float
    std: float | None
    """It is the sample standard deviation, if there are several seeds."""
    seeds: list[float]

    @classmethod
    def of(cls, scores: list[float]) -> Self:
        std = statistics.stdev(scores) if len(scores) > 1 else None
        return cls(mean=statistics.fmean(scores), std=std, seeds=scores)


class Point(BaseModel):
    """Says how one point of a grid did, over all its seeds."""

    settings: dict[str, JsonValue]
    """Only the keys that the grid varies are here."""
    dev: Spread | None
    """Holds the selecting metric on dev, or None if a seed diverged in its first epoch."""
    epochs: list[list[float]]
    """Holds that metric after each epoch, for each seed."""
    steps: int
    seconds: float


class Results(Record):
    """Holds a fine-tuning's `results.json`."""

    model: str
    settings: dict[str, JsonValue]
    """Dev selected the point with these settings."""
    seeds: list[int]
    grid: list[Point]
    scores: dict[str, dict[str, Spread]]
    notes: list[str]
    failure: str | None = None
    """The first of the notes is also here if it says that the model has learnt nothing."""
    examples: dict[str, str]
    """Holds a fingerprint of each split, with its dictionary if it has one."""
    baseline: str | None = None
    gains: dict[str, dict[str, Gain]] = Field({})
    linking: dict[str, Evidence] = Field({})
    """Holds the best seed's coverage and the scores of TF-IDF, by split."""

    @property
    def best_seed(self) -> int:
        """Gives the index in `seeds` of the one that did best on dev."""
        dev = next(iter(self.scores["dev"].values())).seeds
        return dev.index(max(dev))


class Ablation(Record):
    rows: dict[str, Results]


class Downstream(Record):
    """`finetune` and `ablate` leave this in the run whose model it was given."""

    model: str
    """The model is known by its fingerprint, since the run may later have another."""
    task: str
    out: str
    """This and `task` are only the last parts of their paths."""
    rows: dict[str, Results]


class TaskScore(BaseModel):
    task: str
    metric: str
    count: int
    """The metric counts this many examples."""
    tfidf: float
    baseline: float
    adapters: dict[str, float]
    """Holds the score of each adapter alone, if they were scored."""
    model: float
    gain: Gain
    """The model gains this over the baseline."""
    gain_over_tfidf: Gain
    is_mean: bool = False


class Comparison(Record):
    """Holds a model's scores without fine-tuning, beside those of a baseline and of TF-IDF."""

    models: list[str]
    """Holds the models' fingerprints. Several are seeds of a recipe, with their mean score."""
    baseline: str | None
    """None stands for the models' backbone."""
    split: str
    scores: list[TaskScore]
    means: list[TaskScore] = Field([])
    """Holds the mean over the tasks, for each metric that several have."""
    notes: list[str] = Field([])


def predictions_file(seed: int, split: str) -> str:
    """Returns the path of a fine-tuning's predictions, within its folder."""
    return f"predictions/seed-{seed}/{split}.jsonl"
