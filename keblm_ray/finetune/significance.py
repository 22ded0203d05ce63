"""Whether one model is better than another, or was lucky in its seeds or in the examples.

This is the Multi-Bootstrap of Sellam et al. (2022). Each resample draws documents, the same for
both models, and then each model's seeds. Documents, because one abstract names a disease ten times.
"""

from collections.abc import Callable, Sequence

import numpy as np

from keblm_ray.runs.results import Gain
from keblm_ray.tasks.base import Floats

RESAMPLES, AT_ONCE = 10_000, 250
Measure = Callable[[Floats], dict[str, Floats]]


def paired_gains(
    ours: Floats, theirs: Floats, documents: Sequence[str], measure: Measure
) -> dict[str, Gain]:
    """Both are [seeds, examples, counts]. Their numbers of seeds may differ."""
    names, document_of = np.unique(documents, return_inverse=True)
    rng, sides = np.random.default_rng(0), []
    for counts in (ours, theirs):
        sides.append(np.zeros((len(counts), len(names), counts.shape[2])))
        np.add.at(sides[-1].swapaxes(0, 1), document_of, counts.swapaxes(0, 1))

    def draw(count: int) -> Floats:
        return rng.multinomial(count, np.full(count, 1 / count), AT_ONCE).astype(np.float64)

    def resampled(side: Floats, weights: Floats) -> Floats:
        scores = np.stack(list(measure(weights @ side).values()))  # [metrics, seeds, resamples]
        return (scores * draw(len(side)).T).mean(1)

    blocks = (draw(len(names)) for _ in range(RESAMPLES // AT_ONCE))
    gains = np.hstack([resampled(sides[0], each) - resampled(sides[1], each) for each in blocks])
    seen = [measure(side.sum(1)) for side in sides]
    return {
        metric: _gain(seen[0][metric].mean() - seen[1][metric].mean(), each.round(12))
        for metric, each in zip(seen[0], gains, strict=True)
    }


def _gain(mean: float, resamples: Floats) -> Gain:
    low, high = np.quantile(resamples, [0.025, 0.975])
    rarer = min((resamples <= 0).sum(), (resamples >= 0).sum())
    return Gain(mean=mean, low=low, high=high, p=min(1, 2 * (rarer + 1) / (RESAMPLES + 1)))
