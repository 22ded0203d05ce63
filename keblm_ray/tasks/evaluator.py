"""Scores a model, for every command: from an encoder to predictions, to counts, to metrics."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch

from keblm_ray.model.backbone import Pooling
from keblm_ray.model.device import autocast
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.fused import FusedModel
from keblm_ray.store import fingerprint
from keblm_ray.tasks.base import Floats, Prediction, Task, TaskData


@dataclass(frozen=True)
class Evaluator:
    """Scores models on one split of a task.

    `evaluate` goes the whole way. The steps are public because predictions are stored, and because
    the bootstrap resamples the counts.
    """

    task: Task
    data: TaskData
    split: str
    name: str = ""
    """Curves and tables that show several tasks call it by this name, which is its file's."""

    def evaluate(self, encoder: Encoder | None, pooling: Pooling | None = None) -> dict[str, float]:
        return self.score(self.predict(encoder, pooling))

    def predict(self, encoder: Encoder | None, pooling: Pooling | None = None) -> list[Prediction]:
        """Returns a prediction for each example, or without an encoder, that of TF-IDF.

        `pooling` is the model's. The task's key of that name overrules it.
        """
        task = self.task.with_pooling(pooling) if pooling else self.task
        if encoder is None:
            return task.predict_tfidf(self.data, self.split)
        with torch.no_grad():
            return task.predict(encoder, self.data, self.split)

    def counts(self, *seeds: Sequence[Prediction]) -> Floats:
        """Returns the task's counts for the predictions of each seed, as [seeds, examples, K]."""
        return np.array([self.task.counts(self.data, self.split, p) for p in seeds], np.float64)

    def score(self, *seeds: Sequence[Prediction]) -> dict[str, float]:
        """Returns each metric's mean over the seeds."""
        metrics = self.task.measure(self.counts(*seeds).sum(1))
        return {name: float(np.mean(metrics[name])) for name, size in self.sizes.items() if size}

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Returns the number of examples that each metric counts."""
        return self.task.sample_sizes(self.data, self.split)

    @property
    def main_metric(self) -> str:
        """Returns the metric of unseen examples if there are any, as it says most of an encoder."""
        unseen = self.task.unseen_metric
        return unseen if unseen and self.sizes[unseen] else self.task.metrics[0]

    @cached_property
    def words(self) -> int:
        """Counts the words that a model reads to predict the split."""
        return sum(len(text.split()) for text in set(self.task.texts(self.data, self.split)))

    @cached_property
    def fingerprint(self) -> str:
        """Returns a fingerprint of all that the predictions depend on, apart from the model."""
        settings = self.task.model_dump(mode="json", include={"task", *self.task.prediction_keys})
        data = self.data.final_fingerprint(), self.data.content(self.split)
        return fingerprint(settings, self.split, data)

    def with_known_names(self, names: set[str]) -> Self:
        """Returns the evaluator of a model that was pretrained on these names."""
        return replace(self, data=self.data.with_known_names(names))


def held_out_names(evaluators: Sequence[Evaluator]) -> set[str]:
    """Returns the names that any of the tasks counts as unseen, as `plain` spells them."""
    return {name for evaluator in evaluators for name in evaluator.data.held_out_names()}


@contextmanager
def inference_mode(fused: FusedModel, task: Task) -> Iterator[Encoder]:
    """Yields the model as an encoder without dropout or gradients, in the task's precision."""
    with torch.no_grad(), autocast(fused.device, task.prediction_precision):
        yield fused.eval().encoder()
