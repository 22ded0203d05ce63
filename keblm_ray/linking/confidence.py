"""The chance that a mention's first candidate is right, and what to do with the mention.

The chance is a logistic regression on a few clues. It is fitted on mentions whose concepts are
known, which `calibrating.py` gathers.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from keblm_ray.linking.candidate import Decision
from keblm_ray.store import Record

if TYPE_CHECKING:
    from keblm_ray.linking.linker import Part
    from keblm_ray.linking.ranking import Match

EVEN = 0.5
"""A mention must be more likely right than wrong to be accepted, whatever the others' precision."""
HOPELESS = 0.15
"""Below this confidence, the decision is `none`."""
EQUAL_NAME = 0.96
"""How often a mention that equals a name means that name's concept: 92 to 98% on the dev splits of
three corpora. A dictionary's own names cannot show this, nor any higher confidence."""
SAME = 1e-4
"""No threshold separates confidences that are this close, since rounding would then decide."""


class Calibration(Record):
    fitted_on: Literal["dev", "synonyms", "altered names"]
    examples: int
    weights: list[float]
    """One for each of the `clues`."""
    outcomes: list[tuple[float, bool]] = Field([])
    """Each dev mention's confidence, and whether its first candidate was right."""

    def with_outcomes(self, mentions: Sequence[Sequence["Part"]], right: Sequence[bool]) -> Self:
        outcomes = sorted(zip(map(self.confidence, mentions), right, strict=True), reverse=True)
        return self.model_copy(update={"outcomes": outcomes})

    def confidence(self, parts: Sequence["Part"]) -> float:
        """A composite has that of its least certain part."""
        return min(self._chance(part.matches) for part in parts)

    def threshold(self, accept_at: float) -> float:
        """The least confidence that is accepted.

        On dev, it accepts the most mentions that have this precision with one more error among
        them. Synonyms are unlike real mentions, so there each mention must reach it by itself.
        """
        if self.fitted_on != "dev":
            return max(accept_at, EVEN + SAME)
        threshold, right = math.inf, 0
        following = [*(confidence for confidence, _ in self.outcomes[1:]), 0.0]
        for count, (confidence, is_right) in enumerate(self.outcomes, start=1):
            right += is_right
            can_end = confidence > EVEN + SAME and confidence - following[count - 1] > SAME
            if can_end and right >= accept_at * (count + 1):
                threshold = confidence - SAME / 2
        return threshold

    def can_accept(self, accept_at: float) -> bool:
        return self.threshold(accept_at) <= (1 if self.fitted_on == "dev" else EQUAL_NAME)

    def decide(self, parts: Sequence["Part"], threshold: float) -> Decision:
        if self.confidence(parts) >= threshold:
            return "accept"
        return "review" if any(self._has_hope(part.matches) for part in parts) else "none"

    def describe(self) -> str:
        if self.fitted_on == "dev":
            return f"Confidence is calibrated on {self.examples:,} dev mentions."
        basis = f"{self.examples:,} of the dictionary's own synonyms, held out"
        if self.fitted_on == "altered names":
            basis = f"{self.examples:,} altered names, as the dictionary has too few synonyms"
        return (
            f"There are no dev mentions, so confidence is calibrated on {basis}. Your mentions may "
            "be easier or harder: label some, and fine-tune."
        )

    def _chance(self, matches: Sequence["Match"]) -> float:
        """Dev may have too few ties, signs and refusals to learn from, so they set limits."""
        if not matches:
            return 0.0
        first = matches[0]
        limit = 1 / (1 + first.ties) if first.has_same_signs else min(EVEN, 1 / (1 + first.ties))
        if first.refusals:
            uses = first.name.uses if first.is_equal else 0
            limit = min(limit, uses / (uses + first.refusals))
        return min(self._estimate(matches), limit)

    def _estimate(self, matches: Sequence["Match"]) -> float:
        estimate = float(_sigmoid(np.dot(self.weights, clues(matches))))
        if self.fitted_on == "dev":
            return estimate
        return EQUAL_NAME if matches[0].is_equal else min(estimate, EQUAL_NAME)

    def _has_hope(self, matches: Sequence["Match"]) -> bool:
        """A name that many concepts share is unlikely to give the right one, but worth a look."""
        if not matches:
            return False
        first = matches[0]
        any_tied = self._estimate(matches) * (1 + first.ties)
        return first.is_equal or (not first.refusals and any_tied >= HOPELESS)


def clues(matches: Sequence["Match"]) -> list[float]:
    """A constant, the first match's scores, its lead, and its share of the uses of its name."""
    first, *others = matches
    lead = first.rank_score - others[0].rank_score if others else 0
    rival = others[0] if others else None
    share = 1.0
    if rival and (rival.name.text, rival.has_same_signs) == (first.name.text, first.has_same_signs):
        share = (first.name.uses + 0.5) / (first.name.uses + rival.name.uses + 1)
    return [1, first.cosine, first.rank_score, max(lead, 0) ** 0.5, first.is_equal, math.log(share)]


def logistic_regression(x: NDArray, y: NDArray, counts: NDArray) -> NDArray[np.float64]:
    """The weights for x [N, k], whose first column is 1, and y [N]. A row counts `counts` times.

    Newton's method, with a unit normal prior on the weights of the standardised columns.
    """
    mean, spread = x.mean(0), x.std(0)
    mean[0], spread[spread < 1e-6] = 0, 1
    z, weights = (x - mean) / spread, np.zeros(x.shape[1])
    prior = np.diag([0.01] + [1.0] * (len(weights) - 1))
    for _ in range(25):
        p = _sigmoid(z @ weights)
        gradient = z.T @ (counts * (p - y)) + prior @ weights
        hessian = (z.T * (counts * p * (1 - p))) @ z + prior
        weights -= np.linalg.solve(hessian, gradient)
    weights /= spread
    weights[0] -= weights @ mean
    return weights


def _sigmoid(x: NDArray) -> NDArray:
    return (1 + np.tanh(x / 2)) / 2
