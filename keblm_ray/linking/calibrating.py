"""The examples that confidence is fitted on: dev mentions, or else the dictionary's own names."""

import string
from collections.abc import Sequence
from random import Random

import numpy as np

from keblm_ray.linking.confidence import EQUAL_NAME, Calibration, clues, logistic_regression
from keblm_ray.linking.linker import Linker, Part
from keblm_ray.linking.ranking import Match

NONSENSE, NONSENSE_WEIGHT = 200, 0.15
"""How many texts of random letters are added, and their weight beside all other examples'."""
EQUAL_NAMES = 20
MOST_NAMES, FEWEST_SYNONYMS = 1000, 100

Example = tuple[list[Match], bool]
"""A text's matches, and whether the first is right."""


def on_dev(
    linker: Linker, mentions: Sequence[Sequence[Part]], right: Sequence[Sequence[bool]]
) -> Calibration:
    """`right` says of each part of each mention whether its first match is."""
    examples = [
        (part.matches, is_right)
        for parts, own in zip(mentions, right, strict=True)
        for part, is_right in zip(parts, own, strict=True)
    ]
    fitted = Calibration(fitted_on="dev", examples=len(mentions), weights=_fit(linker, examples))
    return fitted.with_outcomes(mentions, list(map(all, right)))


def on_own_names(linker: Linker) -> Calibration:
    """One synonym each of some concepts is hidden, and searched for among the other names."""
    dictionary, rng = linker.dictionary, np.random.default_rng(0)
    concepts = dictionary.names["concept"].to_numpy()
    order = rng.permutation(len(concepts))
    _, firsts, sizes = np.unique(concepts[order], return_index=True, return_counts=True)
    hidden = rng.permutation(order[firsts[sizes > 1]])[:MOST_NAMES].tolist()
    has_synonyms = len(hidden) >= FEWEST_SYNONYMS
    if has_synonyms:
        names = dictionary.names_at(hidden)
        found = linker.match([each.name for each in names], 2, hidden)
    else:
        names, random = dictionary.names_at(np.resize(order, MOST_NAMES).tolist()), Random(0)
        found = linker.match([_altered(each.text, random) for each in names], 2)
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


def _fit(linker: Linker, examples: list[Example]) -> list[float]:
    """The examples may have no nonsense and no equal names, so some of each are added."""
    random, dictionary = Random(0), linker.dictionary
    rows = [(clues(matches), float(is_right), 1.0) for matches, is_right in examples if matches]

    weight = NONSENSE_WEIGHT * max(len(rows), NONSENSE) / NONSENSE
    found = linker.match([_nonsense(random) for _ in range(NONSENSE)], 2)
    rows += [(clues(own), 0.0, weight) for own in found if own and not own[0].is_equal]

    names = dictionary.names_at(random.choices(range(len(dictionary.names)), k=EQUAL_NAMES))
    found = linker.match([each.name for each in names], 2)
    rows += [(clues(own), EQUAL_NAME / (1 + own[0].ties), 1.0) for own in found]

    x, y, counts = (np.array(column, float) for column in zip(*rows, strict=True))
    return logistic_regression(x, y, counts).tolist()


def _nonsense(random: Random) -> str:
    lengths = [random.randint(3, 9) for _ in range(random.choice([1, 1, 2]))]
    return " ".join("".join(random.choices(string.ascii_lowercase, k=k)) for k in lengths)


def _altered(text: str, random: Random) -> str:
    """Without one of its words, or else without one of its letters."""
    words = text.split()
    pieces, joiner = (words, " ") if len(words) > 1 and random.random() < 0.7 else (list(text), "")
    place = random.randrange(len(pieces) or 1)
    return joiner.join(pieces[:place] + pieces[place + 1 :])
