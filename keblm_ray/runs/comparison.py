"""A model's scores on tasks without fine-tuning, beside those of a baseline and of TF-IDF."""

from typing import Literal

from pydantic import BaseModel, Field

from keblm_ray.runs.results import Gain
from keblm_ray.store import Record

Verdict = Literal["better", "worse", "within noise"]


class TaskScore(BaseModel):
    task: str
    metric: str
    count: int
    """The mentions or pairs that the metric is over."""
    tfidf: float
    baseline: float
    adapters: dict[str, float]
    """Each alone, if they were scored."""
    model: float
    gain: Gain
    """Over the baseline."""
    gain_over_tfidf: Gain
    is_mean: bool = False


class Comparison(Record):
    models: list[str]
    """Their fingerprints. Several are seeds of one recipe, and their scores are averaged."""
    baseline: str | None
    """None for the models' backbone."""
    split: str
    scores: list[TaskScore]
    means: list[TaskScore] = Field([])
    """Over the tasks, for each metric that several have."""
    notes: list[str] = Field([])


def verdict(gain: Gain) -> Verdict:
    """By its 95% interval."""
    if gain.low > 0:
        return "better"
    return "worse" if gain.high < 0 else "within noise"
