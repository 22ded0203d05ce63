"""Fits a linker's calibration on its dictionary's own names, and on any labelled mentions.

Users' mentions often mean a concept that their dictionary lacks, which labelled ones seldom do. So
each example is seen five times, each time without another fifth of the concepts.
"""

import string
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keblm_ray.linking.calibration import (
    EQUAL_NAME_CONFIDENCE,
    EVEN_ODDS,
    LABELS_FOR_HALF,
    RESOLUTION,
    TOLERANCE,
    Calibration,
    equal_features,
    equal_name_prior,
    is_plainly_equal,
    near_features,
    upper_limit,
)
from keblm_ray.linking.linker import Linker, Match, MentionPart
from keblm_ray.linking.settings import VERSION

FOLDS = 5
DEPTH = 8
"""An example has this many matches, so that two are left when a fold is hidden."""
MAX_HIDDEN_NAMES, MIN_SYNONYMS = 1000, 100
MIXED_NAMES = 100
NONSENSE_TEXTS, NONSENSE_WEIGHT = 200, 0.15
"""A fit adds this many texts of random letters, with this weight beside the dictionary's names."""
NAMES_WEIGHT = 50
"""Beside labelled mentions, the dictionary's names count as this many."""
WRONG_NAME_WEIGHT = 1.5
"""A name that is linked wrongly counts this many times, since real mentions are harder."""
STANDARD_ERRORS = 2
"""The labels must show by this margin that a precision is within the tolerance."""
NEAR_MEANS = np.array([0, 0, 0, 0, 0, -2, 0, 2])
NEAR_SPREADS = np.array([10, 2, 10, 5, 1, 1, 1, 1])
"""Each weight of the `near_features` has a normal prior with this mean and standard deviation.

Altered names have neither other numbers nor the same words, so the means stand in for them. The
cosine's prior is narrow, or those names would teach that only the spelling counts. Labels widen
these priors."""
EQUAL_SPREADS = np.array([0.35, 1, 2, 2, 0.25, 0.35])
"""Those of the `equal_features` are narrow, so that it takes many labels to move them far."""


class Example(NamedTuple):
    """Holds a linked mention, and tells which of its matches are right."""

    parts: Sequence[MentionPart]
    is_right: Callable[[Match], bool]
    group: Hashable
    """The repeats of a mention in one document share this, since they stand or fall together."""

    def is_linked_right(self) -> bool:
        return all(matches and self.is_right(matches[0]) for _, matches in self.parts)


class _Row(NamedTuple):
    part: MentionPart
    is_right: bool
    weight: float

    @property
    def first(self) -> Match:
        return self.part.matches[0]


def calibrate(linker: Linker, labelled: Sequence[Example] = ()) -> Calibration:
    """Fits on the dictionary's names, to which the labelled mentions add.

    These should have `DEPTH` matches, and must not have trained the model or be in the dictionary.
    """
    folds = np.random.default_rng(0).permutation(len(linker.dictionary.concepts)) % FOLDS
    synonyms = _held_out_synonyms(linker)
    names = synonyms or _altered_names(linker)
    share = NAMES_WEIGHT / max(len(names), 1)
    rows = [row for example in names for row in _rows(example, folds, share)]
    rows = [
        row if row.is_right else row._replace(weight=WRONG_NAME_WEIGHT * row.weight) for row in rows
    ]
    # An altered name that equals another says nothing of a mention that equals a name.
    rows = [row for row in rows + _nonsense_rows(linker) if not row.first.is_equal]
    repeats = Counter(example.group for example in labelled)
    squares = sum(count**2 for count in repeats.values())
    for example in labelled:  # Together they weigh as much as their effective sample size.
        rows += _rows(example, folds, len(labelled) / squares / len(example.parts))
    fitted = Calibration(
        version=VERSION,
        fitted_on="dev" if labelled else "synonyms" if synonyms else "altered names",
        examples=len(labelled or names),
        weights=_fit_near(rows, NEAR_SPREADS * (1 + len(repeats) / LABELS_FOR_HALF)),
        equal_weights=_fit_equal(rows),
        equal_floor=_equal_floor(rows),
    )
    views = (view for example in labelled for view in _views(example, folds))
    outcomes = ((fitted.confidence(v.parts), v.is_linked_right(), v.group) for v in views)
    return fitted.model_copy(update={"thresholds": thresholds(outcomes)})


def thresholds(outcomes: Iterable[tuple[float, bool, Hashable]]) -> list[tuple[float, float]]:
    """Returns each precision that the outcomes show, with the least confidence that gives it.

    An outcome has a confidence, whether it was right, and its group. Outcomes of one group are
    not independent, so the standard error is that of Kish's effective sample size.
    """
    ordered = sorted(outcomes, key=lambda outcome: -outcome[0])
    following = [*(confidence for confidence, _, _ in ordered[1:]), 0.0]
    found, seen, squares, right = list[tuple[float, float]](), Counter[Hashable](), 0, 0
    for count, (confidence, is_right, group) in enumerate(ordered, start=1):
        right, squares = right + is_right, squares + 2 * seen[group] + 1
        seen[group] += 1
        if confidence - max(EVEN_ODDS, following[count - 1]) > RESOLUTION:
            bound = _wilson_lower_bound(right / count, count**2 / squares)
            precision = min(right / count, bound + TOLERANCE)
            while found and found[-1][0] <= precision:
                found.pop()
            found.append((precision, confidence - RESOLUTION / 2))
    return found


def logistic_regression(
    rows: Any, targets: NDArray, counts: NDArray, spreads: NDArray, offsets: NDArray | float = 0
) -> NDArray[np.float64]:
    """Returns the likeliest weights for `rows` [N, k], under normal priors with `spreads` [k].

    A row counts `counts` times, and has `offsets` added to its logit, which scikit-learn lacks. The
    rows may be one of scipy's sparse arrays.
    """
    from scipy.optimize import minimize  # A stored calibration needs no import.
    from scipy.special import expit

    scaled = rows * spreads

    def loss(weights: NDArray) -> tuple[float, NDArray]:
        logits = scaled @ weights + offsets
        value = counts @ (np.logaddexp(0, logits) - targets * logits) + weights @ weights / 2
        return value, counts * (expit(logits) - targets) @ scaled + weights

    # BFGS keeps a matrix of k² numbers, and sparse rows have many thousands of columns.
    method, tolerance = ("BFGS", 1e-8) if isinstance(rows, np.ndarray) else ("L-BFGS-B", 1e-6)
    start = np.zeros(len(spreads))
    return spreads * minimize(loss, start, method=method, jac=True, tol=tolerance).x


def _fit_near(rows: list[_Row], spreads: NDArray) -> list[float]:
    rows = [row for row in rows if not row.first.is_equal]
    table, targets, counts = _arrays(rows, near_features, len(spreads))
    mean = np.r_[0, table[:, 1:].sum(0) / max(len(table), 1)]
    weights = logistic_regression(table - mean, targets, counts, spreads, table @ NEAR_MEANS)
    weights[0] -= weights @ mean
    weights += NEAR_MEANS
    return weights.tolist()


def _fit_equal(rows: list[_Row]) -> list[float]:
    """Fits how the labels depart from the prior. A match that is capped would only blur that."""
    rows = [row for row in rows if row.first.is_equal and upper_limit(row.first) == 1]
    priors = np.array([equal_name_prior(row.first) for row in rows])
    arrays = _arrays(rows, equal_features, len(EQUAL_SPREADS))
    return logistic_regression(*arrays, EQUAL_SPREADS, np.log(priors / (1 - priors))).tolist()


def _equal_floor(rows: list[_Row]) -> float:
    """Keeps equal names accepted for as long as chance could explain the labels' errors."""
    rows = [row for row in rows if is_plainly_equal(row.part) and upper_limit(row.first) == 1]
    if not (size := sum(row.weight for row in rows)):
        return 0.0
    wrong = sum(row.weight for row in rows if not row.is_right) / size
    return min(EQUAL_NAME_CONFIDENCE, 1 - _wilson_lower_bound(wrong, size)) - TOLERANCE


def _arrays(
    rows: list[_Row], features: Callable[[MentionPart], list[float]], width: int
) -> tuple[NDArray, NDArray, NDArray]:
    table = np.array([features(row.part) for row in rows], float).reshape(-1, width)
    return table, np.array([row.is_right for row in rows]), np.array([row.weight for row in rows])


def _held_out_synonyms(linker: Linker) -> list[Example]:
    """Hides one synonym each of some concepts, and searches for it. Too few give no examples."""
    dictionary, rng = linker.dictionary, np.random.default_rng(0)
    concepts = dictionary.names["concept"].to_numpy()
    order = rng.permutation(len(concepts))
    _, firsts, sizes = np.unique(concepts[order], return_index=True, return_counts=True)
    hidden = rng.permutation(order[firsts[sizes > 1]])[:MAX_HIDDEN_NAMES].tolist()
    if len(hidden) < MIN_SYNONYMS:
        return []
    names = dictionary.names_at(hidden)
    return _examples(linker, [(name.name, name.concept) for name in names], hidden)


def _altered_names(linker: Linker) -> list[Example]:
    """Returns names that lack a piece, and a few that have another's word, which mean no concept.

    A small dictionary has no close neighbours, but its users mention some all the same.
    """
    dictionary, random = linker.dictionary, Random(0)
    order = np.random.default_rng(0).permutation(len(dictionary.names))
    names = dictionary.names_at(np.resize(order, MAX_HIDDEN_NAMES).tolist())
    mentions = [(_altered(name.name, random), name.concept) for name in names]
    for name in random.sample(names, MIXED_NAMES):
        words, others = name.text.split(), random.choice(names).text.split()
        if len(words) > 1 and (new := [word for word in others if word not in words]):
            words[random.randrange(len(words))] = random.choice(new)
            mentions.append((" ".join(words), -1))
    return _examples(linker, mentions)


def _examples(
    linker: Linker, mentions: list[tuple[str, int]], hidden: Sequence[int] = ()
) -> list[Example]:
    """Links each text, whose right concept is beside it."""

    def example(text: str, concept: int, matches: list[Match]) -> Example:
        parts = [MentionPart(text, matches)]
        return Example(parts, lambda match: match.name.concept == concept, text)

    found = linker.match([text for text, _ in mentions], DEPTH, hidden)
    return [example(*mention, matches) for mention, matches in zip(mentions, found, strict=True)]


def _nonsense_rows(linker: Linker) -> list[_Row]:
    """Returns wrong rows that are far from every name, since the examples may have none."""
    random, weight = Random(0), NONSENSE_WEIGHT * NAMES_WEIGHT / NONSENSE_TEXTS
    texts = [_nonsense(random) for _ in range(NONSENSE_TEXTS)]
    parts = map(MentionPart, texts, linker.match(texts, 2))
    return [_Row(part, False, weight) for part in parts if part.matches]


def _rows(example: Example, folds: NDArray, weight: float) -> Iterator[_Row]:
    for view in _views(example, folds):
        for part in view.parts:
            if part.matches:
                yield _Row(part, example.is_right(part.matches[0]), weight / FOLDS)


def _views(example: Example, folds: NDArray) -> Iterator[Example]:
    """Yields the example as each dictionary would link it that lacks one fold of the concepts."""
    for fold in range(FOLDS):
        parts = [
            MentionPart(text, _without(matches, folds, fold)) for text, matches in example.parts
        ]
        yield example._replace(parts=parts)


def _without(matches: list[Match], folds: NDArray, fold: int) -> list[Match]:
    """Needs no new search, since a concept's score does not depend on the other concepts."""
    kept = [match for match in matches if folds[match.name.concept] != fold]
    if kept and kept[0].ties:
        tied = (match for match in matches if match.sort_key == kept[0].sort_key)
        gone = sum(folds[match.name.concept] == fold for match in tied)
        kept[0] = replace(kept[0], ties=kept[0].ties - int(gone))
    return kept


def _wilson_lower_bound(share: float, size: float) -> float:
    z = STANDARD_ERRORS
    margin = z * (share * (1 - share) / size + z**2 / (4 * size**2)) ** 0.5
    return (share + z**2 / (2 * size) - margin) / (1 + z**2 / size)


def _nonsense(random: Random) -> str:
    lengths = [random.randint(3, 9) for _ in range(random.choice([1, 1, 2]))]
    return " ".join("".join(random.choices(string.ascii_lowercase, k=k)) for k in lengths)


def _altered(text: str, random: Random) -> str:
    """Returns the text without one of its words, or else without one of its letters."""
    words = text.split()
    pieces, joiner = (words, " ") if len(words) > 1 and random.random() < 0.7 else (list(text), "")
    dropped = random.randrange(len(pieces) or 1)
    return joiner.join(pieces[:dropped] + pieces[dropped + 1 :])
