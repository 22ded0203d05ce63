"""When a stage stops to score itself on the way, for the held-out curves."""

from collections.abc import Mapping
from dataclasses import dataclass

from keblm_ray.model.batch import Batch
from keblm_ray.runs.stage import Progress

MOST_POINTS = 10
TRAINED_FOR_EACH_SCORED = 5
"""Tokens. A scored one costs about half as much, so scoring stays near a tenth of the time."""


@dataclass
class ScoringSchedule:
    every: int | None
    steps: int
    held_out: Mapping[str, list[Batch]]
    last: Progress

    def take(self, now: Progress) -> bool:
        """Whether to score now. The last step is scored anyway."""
        steps, tokens = now.step - self.last.step, now.tokens - self.last.tokens
        scored = sum(len(batch.ids) for own in self.held_out.values() for batch in own)
        is_cheap = steps * MOST_POINTS >= self.steps and tokens >= TRAINED_FOR_EACH_SCORED * scored
        is_due = (steps >= self.every if self.every else is_cheap) and now.step < self.steps
        if is_due:
            self.last = now
        return is_due
