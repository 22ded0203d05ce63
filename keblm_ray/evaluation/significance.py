"""Whether one model is better than another, or was lucky in its seeds or in the examples.

This is the Multi-Bootstrap of Sellam et al. (2022). Each resample draws documents, the same for
both models, and then each model's seeds. Documents, because one abstract names a disease ten times.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from keblm_ray.runs.results import Gain
from keblm_ray.tasks.examples import Example
from keblm_ray.tasks.labelled import Floats

RESAMPLES, AT_ONCE = 10_000, 250
FEWEST_DOCUMENTS = 10
"""Resampling fewer would show almost no spread."""
Measure = Callable[[Floats], dict[str, Floats]]


class Resampled(NamedTuple):
    """A difference between two models' scores: as it is, and in each resample."""

    seen: float
    resamples: Floats
    disagreements: int
    """The documents on which the models score differently."""

    @classmethod
    def mean_of(cls, tasks: Sequence[Self]) -> Self:
        resamples = np.mean([each.resamples for each in tasks], axis=0)
        seen = float(np.mean([each.seen for each in tasks]))
        return cls(seen, resamples, sum(each.disagreements for each in tasks))

    def gain(self) -> Gain:
        resamples = self.resamples.round(12)
        low, high = np.quantile(resamples, [0.025, 0.975])
        rarer = min((resamples <= 0).sum(), (resamples >= 0).sum())
        p = min(1, 2 * (rarer + 1) / (RESAMPLES + 1))
        # Nearly every resample keeps one of four wins, yet a coin wins four times quite often.
        by_coin = min(1, 2 * 0.5**self.disagreements)
        if by_coin > 0.05:
            low, high, p = min(low, 0), max(high, 0), max(p, by_coin)
        return Gain(mean=self.seen, low=low, high=high, p=p)


def units_of(examples: Sequence[Example]) -> tuple[str, list[str]]:
    """What is resampled, in a word, and which of those each example belongs to."""
    documents = [example.document for example in examples]
    if len(set(documents)) < FEWEST_DOCUMENTS:
        return "examples", list(map(str, range(len(examples))))
    return "documents", documents


def paired_gains(
    ours: Floats, theirs: Floats, documents: Sequence[str], measure: Measure
) -> dict[str, Gain]:
    """Both are [seeds, examples, counts]. Their numbers of seeds may differ."""
    differences = resample(ours, theirs, documents, measure)
    return {metric: each.gain() for metric, each in differences.items()}


def resample(
    ours: Floats, theirs: Floats, documents: Sequence[str], measure: Measure, task: int = 0
) -> dict[str, Resampled]:
    """Each `task` draws its own documents. All draw the same seeds, so their means hold too."""
    names, document_of = np.unique(documents, return_inverse=True)
    for_seeds, for_documents = np.random.default_rng(0), np.random.default_rng([1, task])
    sides = []
    for counts in (ours, theirs):
        sides.append(np.zeros((len(counts), len(names), counts.shape[2])))
        np.add.at(sides[-1].swapaxes(0, 1), document_of, counts.swapaxes(0, 1))

    def resampled(side: Floats, weights: Floats) -> Floats:
        scores = np.stack(list(measure(weights @ side).values()))  # [metrics, seeds, resamples]
        return (scores * _draw(len(side), for_seeds).T).sum(1) / len(side)

    blocks = (_draw(len(names), for_documents) for _ in range(RESAMPLES // AT_ONCE))
    gains = np.hstack([resampled(sides[0], each) - resampled(sides[1], each) for each in blocks])
    seen = [measure(side.sum(1)) for side in sides]
    disagreements = _disagreements(sides[0].mean(0), sides[1].mean(0), measure)
    return {
        metric: Resampled(
            seen[0][metric].mean() - seen[1][metric].mean(), each, disagreements[metric]
        )
        for metric, each in zip(seen[0], gains, strict=True)
    }


def _disagreements(ours: Floats, theirs: Floats, measure: Measure) -> dict[str, int]:
    """In how many documents our answers would change their score. Both are [documents, counts]."""
    totals = theirs.sum(0)
    own, with_one_of_ours = measure(totals), measure(totals + ours - theirs)
    return {key: int((abs(with_one_of_ours[key] - own[key]) > 1e-12).sum()) for key in own}


def _draw(count: int, rng: np.random.Generator) -> Floats:
    """[resamples, count] how often each is drawn."""
    return rng.multinomial(count, np.full(count, 1 / count), AT_ONCE).astype(np.float64)
