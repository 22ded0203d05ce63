"""Estimates the probability that a mention's first candidate is right, and decides on the mention.

The estimate is a logistic regression on a few features. It is fitted on dev mentions, or else on
the dictionary's own names. Reports read this file, so it does not import torch.
"""

import math
import string
from collections.abc import Sequence
from random import Random
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, JsonValue

from keblm_ray.linking.candidate import Decision
from keblm_ray.store import Record

if TYPE_CHECKING:
    from keblm_ray.linking.linker import Linker, Match, MentionPart

EVEN_ODDS = 0.5
"""A mention must be more likely right than wrong to be accepted, whatever the others' precision."""
MIN_FOR_REVIEW = 0.15
"""Below this confidence, the decision is `none`."""
EQUAL_NAME_CONFIDENCE = 0.96
"""A mention that equals a name meant that name's concept in 92 to 98% of cases, on the dev splits
of three corpora. A dictionary's own names cannot show this, nor any higher confidence."""
RESOLUTION = 1e-4
"""No threshold separates confidences that are this close, since rounding would then decide."""
NONSENSE_TEXTS, NONSENSE_WEIGHT = 200, 0.15
"""A fit adds this many texts of random letters, with this weight beside all other examples'."""
EQUAL_NAMES = 20
MAX_HIDDEN_NAMES, MIN_SYNONYMS = 1000, 100
COVERAGE_LEVELS = (0.8, 0.9, 0.95, 0.98)


class Calibration(Record):
    fitted_on: Literal["dev", "synonyms", "altered names"]
    examples: int
    weights: list[float]
    """Holds the regression's weight for each of the `features`."""
    outcomes: list[tuple[float, bool]] = Field([])
    """Lists each dev mention's confidence and whether it was right, the most confident first."""

    def confidence(self, parts: Sequence["MentionPart"]) -> float:
        """Returns a mention's confidence. A composite has that of its least certain part."""
        return min(self._probability(part.matches) for part in parts)

    def threshold(self, accept_at: float) -> float:
        """Returns the least confidence that is accepted, for the precision `accept_at`.

        On dev, it accepts the most mentions that have this precision with one more error among
        them. Synonyms are unlike real mentions, so there each mention must reach it by itself.
        """
        if self.fitted_on != "dev":
            return max(accept_at, EVEN_ODDS + RESOLUTION)
        threshold, right = math.inf, 0
        following = [*(confidence for confidence, _ in self.outcomes[1:]), 0.0]
        for count, (confidence, is_right) in enumerate(self.outcomes, start=1):
            right += is_right
            can_end = confidence - max(EVEN_ODDS, following[count - 1]) > RESOLUTION
            if can_end and right >= accept_at * (count + 1):
                threshold = confidence - RESOLUTION / 2
        return threshold

    def can_accept(self, accept_at: float) -> bool:
        highest = 1 if self.fitted_on == "dev" else EQUAL_NAME_CONFIDENCE
        return self.threshold(accept_at) <= highest

    def decide(self, parts: Sequence["MentionPart"], threshold: float) -> Decision:
        if self.confidence(parts) >= threshold:
            return "accept"
        return "review" if any(self._is_worth_review(part.matches) for part in parts) else "none"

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

    def _probability(self, matches: Sequence["Match"]) -> float:
        """Caps the estimate by ties, signs and refusals, of which dev may have too few to learn."""
        if not matches:
            return 0.0
        first = matches[0]
        limit = min(1 / (1 + first.ties), 1.0 if first.has_same_signs else EVEN_ODDS)
        if first.refusals:
            uses = first.name.uses if first.is_equal else 0
            limit = min(limit, uses / (uses + first.refusals))
        return min(self._estimate(matches), limit)

    def _estimate(self, matches: Sequence["Match"]) -> float:
        logit = np.dot(self.weights, features(matches))
        estimate = float((1 + np.tanh(logit / 2)) / 2)  # This sigmoid cannot overflow.
        if self.fitted_on == "dev":
            return estimate
        return min(1.0 if matches[0].is_equal else estimate, EQUAL_NAME_CONFIDENCE)

    def _is_worth_review(self, matches: Sequence["Match"]) -> bool:
        """A name that many concepts share is unlikely to give the right one, but worth a look."""
        if not matches:
            return False
        first = matches[0]
        any_tied = self._estimate(matches) * (1 + first.ties)
        return first.is_equal or (not first.refusals and any_tied >= MIN_FOR_REVIEW)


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


def calibrate_on_dev(
    linker: "Linker", mentions: Sequence[Sequence["MentionPart"]], right: Sequence[Sequence[bool]]
) -> Calibration:
    """Fits on linked mentions. `right` says of each part whether its first match is right."""
    examples = [
        (part.matches, is_right)
        for parts, are_right in zip(mentions, right, strict=True)
        for part, is_right in zip(parts, are_right, strict=True)
    ]
    fitted = Calibration(fitted_on="dev", examples=len(mentions), weights=_fit(linker, examples))
    outcomes = zip(map(fitted.confidence, mentions), map(all, right), strict=True)
    return fitted.model_copy(update={"outcomes": sorted(outcomes, reverse=True)})


def calibrate_on_names(linker: "Linker") -> Calibration:
    """Hides one synonym each of some concepts, and searches for it among the other names.

    If too few concepts have synonyms, it searches for altered names instead.
    """
    dictionary, rng = linker.dictionary, np.random.default_rng(0)
    concepts = dictionary.names["concept"].to_numpy()
    order = rng.permutation(len(concepts))
    _, firsts, sizes = np.unique(concepts[order], return_index=True, return_counts=True)
    hidden = rng.permutation(order[firsts[sizes > 1]])[:MAX_HIDDEN_NAMES].tolist()
    has_synonyms = len(hidden) >= MIN_SYNONYMS
    if has_synonyms:
        names = dictionary.names_at(hidden)
        found = linker.match([name.name for name in names], 2, hidden)
    else:
        names, random = dictionary.names_at(np.resize(order, MAX_HIDDEN_NAMES).tolist()), Random(0)
        found = linker.match([_altered(name.text, random) for name in names], 2)
    examples = [
        (matches, matches[0].name.concept == name.concept)
        for name, matches in zip(names, found, strict=True)
        if matches and not matches[0].is_equal
    ]
    return Calibration(
        fitted_on="synonyms" if has_synonyms else "altered names",
        examples=len(examples),
        weights=_fit(linker, examples),
    )


def features(matches: Sequence["Match"]) -> list[float]:
    """Returns a constant, the first match's scores, its lead, and its share of its name's uses."""
    first, lead, share = matches[0], 0.0, 1.0
    if len(matches) > 1:
        second = matches[1]
        lead = first.rank_score - second.rank_score
        if (second.name.text, second.has_same_signs) == (first.name.text, first.has_same_signs):
            share = (first.name.uses + 0.5) / (first.name.uses + second.name.uses + 1)
    return [1, first.cosine, first.rank_score, max(lead, 0) ** 0.5, first.is_equal, math.log(share)]


def logistic_regression(rows: NDArray, targets: NDArray, counts: NDArray) -> NDArray[np.float64]:
    """Returns the weights for `rows` [N, k], whose first column is 1, and probabilities [N].

    A row counts `counts` times. The weights of the standardized columns have a unit normal prior.
    """
    from sklearn.linear_model import LogisticRegression  # A stored calibration needs no import.

    mean, spread = rows.mean(0), rows.std(0)
    spread[spread < 1e-6] = 1  # What varies so little is only rounding.
    mean[0], spread[0] = 0, 0.1  # The intercept gets a prior that is ten times as wide.
    scaled = (rows - mean) / spread
    # scikit-learn takes only classes, so each row is given once as right and once as wrong.
    classes = np.repeat([1, 0], len(targets))
    shares = np.concatenate([counts * targets, counts * (1 - targets)])
    model = LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-10)
    weights = model.fit(np.tile(scaled, (2, 1)), classes, shares).coef_[0] / spread
    weights[0] -= weights @ mean
    return weights


def _fit(linker: "Linker", examples: list[tuple[list["Match"], bool]]) -> list[float]:
    """Adds nonsense as wrong and equal names as right, since the examples may have neither."""
    random, dictionary = Random(0), linker.dictionary
    rows = [(matches, float(is_right), 1.0) for matches, is_right in examples if matches]

    weight = NONSENSE_WEIGHT * max(len(rows), NONSENSE_TEXTS) / NONSENSE_TEXTS
    found = linker.match([_nonsense(random) for _ in range(NONSENSE_TEXTS)], 2)
    rows += [(matches, 0.0, weight) for matches in found if matches and not matches[0].is_equal]

    names = dictionary.names_at(random.choices(range(len(dictionary.names)), k=EQUAL_NAMES))
    found = linker.match([name.name for name in names], 2)
    rows += [(matches, EQUAL_NAME_CONFIDENCE / (1 + matches[0].ties), 1.0) for matches in found]

    all_matches, targets, counts = zip(*rows, strict=True)
    table = np.array(list(map(features, all_matches)), float)
    return logistic_regression(table, np.array(targets), np.array(counts)).tolist()


def _nonsense(random: Random) -> str:
    lengths = [random.randint(3, 9) for _ in range(random.choice([1, 1, 2]))]
    return " ".join("".join(random.choices(string.ascii_lowercase, k=k)) for k in lengths)


def _altered(text: str, random: Random) -> str:
    """Returns the text without one of its words, or else without one of its letters."""
    words = text.split()
    pieces, joiner = (words, " ") if len(words) > 1 and random.random() < 0.7 else (list(text), "")
    dropped = random.randrange(len(pieces) or 1)
    return joiner.join(pieces[:dropped] + pieces[dropped + 1 :])
