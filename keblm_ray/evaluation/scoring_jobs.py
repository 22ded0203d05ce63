"""Divides a comparison's predictions into jobs that can run in parallel.

A job loads one model and keeps its vectors. So the tasks that share a dictionary are always in one
job, and no name is embedded more often than it would be in one process.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from keblm_ray.evaluation.comparison import EvalModel
from keblm_ray.tasks.evaluator import Evaluator

SHARED_TEXTS = 0.1
"""Two tasks stay together if the one with fewer texts has this share of them in the other."""
SECONDS_A_WORD = 4e-6
"""One core takes about this long to index and search a word, with any model or none."""
SECONDS_A_WEIGHT, OVERHEAD_IN_WEIGHTS = 3e-11, 400_000
"""An encoder adds this much for each word and weight of its layers, and for its overhead."""


@dataclass(frozen=True)
class ScoringJob:
    """Predicts the tasks of these names with one model."""

    model: EvalModel
    tasks: tuple[str, ...]
    seconds: float
    """One core would take about this long."""
    memory: int
    """Its weights and vectors take about this many bytes."""

    @property
    def label(self) -> str:
        return f"{self.model.label}, on {', '.join(self.tasks)}"

    def __call__(self, evaluators: Sequence[Evaluator], device: str | None) -> None:
        self.model.predict([task for task in evaluators if task.name in self.tasks], device)


def scoring_jobs(
    models: Sequence[EvalModel], evaluators: Sequence[Evaluator], least_seconds: float
) -> list[ScoringJob]:
    """Returns the jobs for all missing predictions, with the longest first.

    Only a model's last job may be shorter than `least_seconds`, since each has to load the model.
    """
    texts = {task.name: set(task.task.texts(task.data, task.split)) for task in evaluators}
    groups, jobs = _sharing_texts(texts), list[ScoringJob]()
    for model in models:
        pending = {task.name: task for task in model.pending(evaluators)}
        parts = ([pending[name] for name in group if name in pending] for group in groups)
        jobs += _joined([_job(model, part, texts) for part in parts if part], least_seconds)
    return sorted(jobs, key=lambda job: -job.seconds)


def _sharing_texts(texts: dict[str, set[str]]) -> list[list[str]]:
    """Groups the names of the tasks that share many texts, directly or through a third."""

    def share_many(first: str, second: str) -> bool:
        fewer = min(len(texts[first]), len(texts[second]))
        return len(texts[first] & texts[second]) >= SHARED_TEXTS * fewer

    groups: list[list[str]] = []
    for name in texts:
        near = [group for group in groups if any(share_many(name, other) for other in group)]
        groups = [group for group in groups if group not in near]
        groups.append([*(other for group in near for other in group), name])
    return groups


def _job(model: EvalModel, tasks: list[Evaluator], texts: dict[str, set[str]]) -> ScoringJob:
    seconds, memory = SECONDS_A_WORD * sum(task.words for task in tasks), 0
    if model.saved:
        shape = model.saved.backbone.shape
        weights = shape.layer_weights
        read = set[str]().union(*(texts[task.name] for task in tasks if model.encodes(task)))
        words = sum(len(text.split()) for text in read)
        seconds += SECONDS_A_WEIGHT * (weights + OVERHEAD_IN_WEIGHTS) * words
        # The encoder caches each vector, and the index has a copy.
        memory = 4 * (weights + shape.width * (shape.vocabulary + 2 * len(read)))
    return ScoringJob(model, tuple(task.name for task in tasks), seconds, memory)


def _joined(jobs: list[ScoringJob], least_seconds: float) -> Iterator[ScoringJob]:
    """Joins each short job of one model with the next longer ones."""
    jobs, joined = sorted(jobs, key=lambda job: job.seconds), list[ScoringJob]()
    for job in jobs:
        joined.append(job)
        seconds = sum(part.seconds for part in joined)
        if seconds >= least_seconds or job is jobs[-1]:
            tasks = tuple(name for part in joined for name in part.tasks)
            yield ScoringJob(job.model, tasks, seconds, sum(part.memory for part in joined))
            joined = []
