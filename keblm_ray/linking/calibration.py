"""Estimates the probability that a mention's first candidate is right, and decides on the mention.

The estimate is a logistic regression on a few features, which `calibration_fit.py` fits. Reports
read this file, so it does not import torch.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import BaseModel, Field, JsonValue

from keblm_ray.linking.candidate import Decision
from keblm_ray.store import Record

if TYPE_CHECKING:
    from keblm_ray.linking.linker import Match, MentionPart

EVEN_ODDS = 0.5
"""A mention must be more likely right than wrong to be accepted, whatever the others' precision."""
MIN_FOR_REVIEW = 0.1
"""Below this confidence, the decision is `none`."""
EQUAL_NAME_CONFIDENCE = 0.96
"""A mention that equals a name meant that name's concept in 92 to 100% of cases, in five corpora.
A dictionary's own names cannot show this, nor any higher confidence."""
OTHER_WORDS_CONFIDENCE = 0.9
"""Nor can they show more than this for a name with other words. "Hypothyroidism" is as near to
"hyperthyroidism" as a synonym would be, and the dictionary may have only one of them."""
LABELS_FOR_HALF = 100
"""This many labelled mentions raise those two limits halfway to 1."""
ACRONYM_CONFIDENCE = {1: 0.4, 2: 0.4, 3: 0.85}
"""An equal acronym of so few characters was right about this often, in NCBI-disease and BC5CDR."""
TOLERANCE = 0.02
"""The precision may fall this far short of what was asked for."""
RESOLUTION = 1e-4
"""No threshold separates confidences that are this close, since rounding would then decide."""
TYPICAL_LEAD = 0.45
COVERAGE_LEVELS = (0.8, 0.9, 0.95, 0.98)


class Calibration(Record):
    version: int = 0
    """It holds only for the matches of this version of the linker."""
    fitted_on: Literal["dev", "synonyms", "altered names"]
    examples: int
    weights: list[float]
    """Holds the weight of each of the `near_features`."""
    equal_weights: list[float] = Field([])
    """Holds the weight of each of the `equal_features`. Without labels, they are 0."""
    equal_floor: float = 0
    """A plain equal name has at least this confidence, until labels prove it too high."""
    thresholds: list[tuple[float, float]] = Field([])
    """Pairs each precision that the labels show with the least confidence that gives it."""

    def confidence(self, parts: Sequence["MentionPart"]) -> float:
        """Returns a mention's confidence. A composite is right only if all its parts are."""
        return math.prod(map(self._probability, parts))

    def threshold(self, accept_at: float) -> float:
        """Returns the least confidence that is accepted, for the precision `accept_at`.

        Synonyms are unlike real mentions, so each mention must reach that precision by itself,
        unless the labels show that a lower threshold gives it.
        """
        alone = accept_at
        if self.fitted_on == "dev" and accept_at <= EQUAL_NAME_CONFIDENCE:
            alone -= TOLERANCE  # Or else one wrong label could send all equal names to review.
        shown = (least for precision, least in self.thresholds if precision >= accept_at)
        return max(min([alone, *shown]), EVEN_ODDS + RESOLUTION)

    def can_accept(self, accept_at: float) -> bool:
        return self.threshold(accept_at) <= self._raised(EQUAL_NAME_CONFIDENCE)

    def decide(self, parts: Sequence["MentionPart"], threshold: float) -> Decision:
        if self.confidence(parts) >= threshold:
            return "accept"
        return "review" if any(map(self._is_worth_review, parts)) else "none"

    def describe(self) -> str:
        basis = {
            "dev": "dev mentions and the dictionary's own names",
            "synonyms": "of the dictionary's own synonyms, held out",
            "altered names": "altered names, as the dictionary has too few synonyms",
        }
        return f"Confidence is calibrated on {self.examples:,} {basis[self.fitted_on]}."

    def _probability(self, part: "MentionPart") -> float:
        return min(self._estimate(part), upper_limit(part.matches[0])) if part.matches else 0.0

    def _estimate(self, part: "MentionPart") -> float:
        first, highest = part.matches[0], EQUAL_NAME_CONFIDENCE
        if first.is_equal:
            prior = equal_name_prior(first)
            logit = math.log(prior / (1 - prior)) + np.dot(self.equal_weights, equal_features(part))
        else:
            logit = np.dot(self.weights, near_features(part))
            highest = highest if first.has_same_words else OTHER_WORDS_CONFIDENCE
        estimate = float((1 + np.tanh(logit / 2)) / 2)  # This sigmoid cannot overflow.
        lowest = self.equal_floor if is_plainly_equal(part) else 0
        return min(max(round(estimate, 12), lowest), self._raised(highest))

    def _raised(self, limit: float) -> float:
        """Moves a limit on the confidence towards 1, as labels take the place of assumptions."""
        labels = self.examples if self.fitted_on == "dev" else 0
        return limit + (1 - limit) * labels / (labels + LABELS_FOR_HALF)

    def _is_worth_review(self, part: "MentionPart") -> bool:
        """A name that many concepts share is unlikely to give the right one, but worth a look."""
        if not part.matches:
            return False
        first = part.matches[0]
        any_tied = self._estimate(part) * (1 + first.ties)
        is_likely = any_tied >= MIN_FOR_REVIEW or first.differs_only_in_numbers
        return first.is_equal or (is_likely and not first.refusals)


def has_conflict(match: "Match") -> bool:
    """Says whether the spelling speaks against a match, so that it is never accepted."""
    is_other_acronym = match.is_acronym and not match.is_equal
    return match.numbers_disagree or match.case_disagrees or match.is_opposite or is_other_acronym


def upper_limit(first: "Match") -> float:
    """Caps a confidence by ties, conflicts and refusals, of which the examples may have too few."""
    limit = min(1 / (1 + first.ties), EVEN_ODDS if has_conflict(first) else 1.0)
    if first.refusals:
        uses = first.name.uses if first.is_equal else 0
        limit = min(limit, uses / (uses + first.refusals))
    return limit


def equal_name_prior(first: "Match") -> float:
    """Returns the confidence in an equal name, before any label is seen."""
    length = len(first.name.text.replace(" ", "")) if first.is_acronym else 0
    return ACRONYM_CONFIDENCE.get(length, EQUAL_NAME_CONFIDENCE)


def is_plainly_equal(part: "MentionPart") -> bool:
    """Says whether the mention equals a name of just one concept, and is no short acronym."""
    first, *others = part.matches[:2]
    is_unique = first.is_equal and not any(match.is_equal for match in others)
    return is_unique and equal_name_prior(first) == EQUAL_NAME_CONFIDENCE


def equal_features(part: "MentionPart") -> list[float]:
    """Returns a constant, and how an equal name differs from a typical one of a dictionary."""
    matches = part.matches
    first, share = matches[0], 1.0
    if len(matches) > 1 and matches[1].is_equal and not has_conflict(matches[1]):
        share = (first.name.uses + 0.5) / (first.name.uses + matches[1].name.uses + 1)
    usage = math.log(share), math.log1p(first.name.uses), first.name.is_added
    return [1, first.is_acronym, _lead(matches) - TYPICAL_LEAD, *usage]


def near_features(part: "MentionPart") -> list[float]:
    """Returns a constant, the first match's scores, its lead, and how its spelling differs."""
    first = part.matches[0]
    spelling = first.is_acronym, first.numbers_disagree, first.numbers_missing
    scores = first.cosine, first.rank_score, _lead(part.matches)
    return [1, *scores, *spelling, first.has_same_words]


def _lead(matches: Sequence["Match"]) -> float:
    """Returns the root of the first match's lead over the second."""
    if len(matches) < 2:
        return TYPICAL_LEAD
    return max(matches[0].rank_score - matches[1].rank_score, 0) ** 0.5


class Coverage(BaseModel):
    """Says what share of the mentions was accepted, and what share of those was right."""

    accept_at: float
    coverage: float
    precision: float | None


class Evidence(BaseModel):
    """Holds the figures that let a reader judge a linker's scores on one split."""

    mentions: int
    unseen_count: int
    """This many distinct mentions are no name in the dictionary."""
    tfidf: dict[str, float]
    """Holds the scores of character trigram TF-IDF, with the same mentions and dictionary."""
    coverage: list[Coverage]

    def beside(self, scores: dict[str, float]) -> dict[str, JsonValue]:
        """Joins it to the scores, as `evaluate` prints them. A share of no mentions is null."""
        unseen = {"unseen_top1": scores.get("unseen_top1"), "unseen_count": self.unseen_count}
        tfidf = sorted(({"unseen_top1": None} | self.tfidf).items())
        baseline = {f"tfidf_{metric}": score for metric, score in tfidf}
        table: JsonValue = [row.model_dump() for row in self.coverage]
        return {**scores, **unseen, **baseline, "coverage": table}


def coverage(calibration: Calibration, outcomes: Sequence[tuple[float, bool]]) -> list[Coverage]:
    """Measures each level, from each mention's confidence and whether it is right."""
    rows = []
    for level in COVERAGE_LEVELS:
        threshold = calibration.threshold(level)
        accepted = [is_right for confidence, is_right in outcomes if confidence >= threshold]
        precision = sum(accepted) / len(accepted) if accepted else None
        share = len(accepted) / len(outcomes)
        rows.append(Coverage(accept_at=level, coverage=share, precision=precision))
    return rows
