"""Gives every interval, by a paired bootstrap: is a model better, or lucky in seeds and examples?

This is the Multi-Bootstrap of Sellam et al. (2022). Each resample draws documents, the same for
both models, and then each model's seeds. It draws documents, not examples, because one abstract
names a disease ten times.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from keblm_ray.runs.results import Gain
from keblm_ray.tasks.base import Floats, Prediction
from keblm_ray.tasks.evaluator import Evaluator

RESAMPLES, AT_ONCE = 10_000, 250
FEWEST_DOCUMENTS = 10
"""A split with fewer is resampled by example, since so few would show almost no spread."""
ONE_SEED = "With one seed, the intervals leave out luck in training."
Measure = Callable[[Floats], dict[str, Floats]]
Seeds = list[list[Prediction]]
"""A model has one list of predictions on a split for each of its seeds."""


class Difference(NamedTuple):
    """Holds the difference between two models' scores, as observed and in each resample."""

    observed: float
    resamples: Floats
    disagreements: int
    """The models score differently on this many documents."""

    @classmethod
    def mean_of(cls, tasks: Sequence[Self]) -> Self:
        resamples = np.mean([task.resamples for task in tasks], axis=0)
        observed = float(np.mean([task.observed for task in tasks]))
        return cls(observed, resamples, sum(task.disagreements for task in tasks))

    def gain(self) -> Gain:
        """Returns the 95% percentile interval and the two-sided p-value."""
        resamples = self.resamples.round(12)
        low, high = np.quantile(resamples, [0.025, 0.975])
        rarer = min((resamples <= 0).sum(), (resamples >= 0).sum())
        p = min(1, 2 * (rarer + 1) / (RESAMPLES + 1))
        # Nearly every resample keeps one of four wins, yet a coin wins four times quite often.
        # So with fewer than six disagreements, the sign test widens the interval to zero.
        sign_test = min(1, 2 * 0.5**self.disagreements)
        if sign_test > 0.05:
            low, high, p = min(low, 0), max(high, 0), max(p, sign_test)
        return Gain(mean=self.observed, low=low, high=high, p=p)


def resampling_units(evaluator: Evaluator) -> tuple[str, list[str]]:
    """Returns the word for what is resampled, and the unit that each example belongs to."""
    documents = [example.document for example in evaluator.data.splits[evaluator.split]]
    if len(set(documents)) < FEWEST_DOCUMENTS:
        return "examples", list(map(str, range(len(documents))))
    return "documents", documents


def compare_predictions(
    evaluator: Evaluator, ours: Seeds, theirs: Seeds, task: int = 0
) -> dict[str, Difference]:
    _, units = resampling_units(evaluator)
    counts = evaluator.counts(*ours), evaluator.counts(*theirs)
    return paired_bootstrap(*counts, units, evaluator.task.measure, task)


def paired_bootstrap(
    ours: Floats, theirs: Floats, units: Sequence[str], measure: Measure, task: int = 0
) -> dict[str, Difference]:
    """Resamples two models' counts, each [seeds, examples, K]. Their numbers of seeds may differ.

    Each number `task` draws its own units. All draw the same seeds, so that the resamples of
    several tasks can be averaged.
    """
    names, unit_of = np.unique(units, return_inverse=True)
    seed_rng, unit_rng = np.random.default_rng(0), np.random.default_rng([1, task])

    def by_unit(counts: Floats) -> Floats:
        totals = np.zeros((len(counts), len(names), counts.shape[2]))
        np.add.at(totals.swapaxes(0, 1), unit_of, counts.swapaxes(0, 1))
        return totals

    def resampled(side: Floats, weights: Floats) -> Floats:
        scores = np.stack(list(measure(weights @ side).values()))  # [metrics, seeds, resamples]
        return (scores * _draw(len(side), seed_rng).T).sum(1) / len(side)

    ours, theirs = by_unit(ours), by_unit(theirs)
    blocks = (_draw(len(names), unit_rng) for _ in range(RESAMPLES // AT_ONCE))
    gains = np.hstack([resampled(ours, block) - resampled(theirs, block) for block in blocks])
    new, old = measure(ours.sum(1)), measure(theirs.sum(1))
    disagreements = _disagreements(ours.mean(0), theirs.mean(0), measure)
    return {
        metric: Difference(new[metric].mean() - old[metric].mean(), gain, disagreements[metric])
        for metric, gain in zip(new, gains, strict=True)
    }


def _disagreements(ours: Floats, theirs: Floats, measure: Measure) -> dict[str, int]:
    """Counts the units in which our counts would change their score. Both are [units, K]."""
    totals = theirs.sum(0)
    before, after = measure(totals), measure(totals + ours - theirs)
    return {metric: int((abs(after[metric] - before[metric]) > 1e-12).sum()) for metric in before}


def _draw(count: int, rng: np.random.Generator) -> Floats:
    """Returns how often each item is drawn, with the shape [resamples, count]."""
    return rng.multinomial(count, np.full(count, 1 / count), AT_ONCE).astype(np.float64)
