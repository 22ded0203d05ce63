"""When a stage stops to score itself on the way, for the curves of held-out and task scores."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from keblm_ray.model.batch import Batch
from keblm_ray.runs.stage import Progress
from keblm_ray.tasks.untuned import UntunedTask

MOST_POINTS = 10
TRAINED_FOR_EACH_SCORED = {"cpu": 5, "cuda": 60}
"""Tokens on each worker, since all wait while one scores. A scored token costs about half as much
as a trained one, so scoring takes a tenth of the time on CPUs, and under 1% on GPUs."""
TOKENS_IN_A_WORD = 3
"""Of a biomedical name, with its share of the special tokens."""


@dataclass
class ScoringSchedule:
    every: int | None
    steps: int
    tokens: int
    """Those that one scoring reads."""
    last: Progress
    workers: int

    @classmethod
    def of_held_out(
        cls,
        held_out: Mapping[str, list[Batch]],
        every: int | None,
        steps: int,
        start: Progress,
        workers: int,
    ) -> Self:
        tokens = sum(len(batch.ids) for own in held_out.values() for batch in own)
        return cls(every, steps, tokens, start, workers)

    @classmethod
    def of_task(
        cls, task: UntunedTask, among: int, steps: int, start: Progress, workers: int
    ) -> Self:
        """The tasks share as much time again."""
        return cls(None, steps, among * TOKENS_IN_A_WORD * task.words, start, workers)

    def take(self, now: Progress) -> bool:
        """Whether to score now. The last step is scored anyway."""
        steps, tokens = now.step - self.last.step, now.tokens - self.last.tokens
        price = TRAINED_FOR_EACH_SCORED[now.device or "cpu"] * self.tokens
        has_earned = tokens / self.workers >= price
        is_cheap = steps * MOST_POINTS >= self.steps and has_earned
        is_due = (steps >= self.every if self.every else is_cheap) and now.step < self.steps
        if is_due:
            self.last = now
        return is_due
