"""Compares the numbers, units and signs of two names, to which an encoder is nearly blind.

All texts here are normalized. A quantity is a short key, such as "4", "0.05 mg", ">=" or "+".
"""

import re
from decimal import Decimal
from typing import Literal, NamedTuple

from keblm_ray.linking.normalization import CARDINALS, ORDINALS, ROMAN, UNITS

Agreement = Literal["same", "missing", "different"]
"""With `missing`, one name only says more than the other, as "diabetes type 2" does."""

_CONVERSIONS = {
    **{"kg": (6, "mg"), "g": (3, "mg"), "mcg": (-3, "mg"), "ng": (-6, "mg"), "pg": (-9, "mg")},
    **{"l": (3, "ml"), "dl": (2, "ml"), "ul": (-3, "ml"), "cm": (1, "mm"), "um": (-3, "mm")},
    **{"umol": (-3, "mmol"), "nmol": (-6, "mmol"), "iu": (0, "unit")},
}
"""Gives each unit as a power of ten of another, since RxNorm writes 50 mcg as 0.05 mg."""
_NUMBER_WORDS = {word: str(n) for words in (CARDINALS, ORDINALS) for n, word in enumerate(words, 1)}
del _NUMBER_WORDS["one"]  # It is more often a pronoun, or the end of a ketone's name.
_SIGN_WORDS = {"positive": "+", "pos": "+", "negative": "-", "neg": "-"}
_COMPARISONS = {
    **dict.fromkeys(["less than", "under", "below"], "<"),
    **dict.fromkeys(["greater than", "more than", "over", "above"], ">"),
    **dict.fromkeys(["less than or equal to", "at most"], "<="),
    **dict.fromkeys(["greater than or equal to", "more than or equal to", "at least"], ">="),
}
_COMPARISON = re.compile(rf"\b(?:{'|'.join(_COMPARISONS)})(?= -?\d)")
_SYMBOLS = frozenset(["<", ">", "<=", ">=", "%", "#", "±", "↑", "↓"])
_LETTERED = frozenset(["type", "group", "class", "grade", "stage", "vitamin", "hepatitis"])
"""After these, one letter does the work of a number."""
_TELLING_WORDS = frozenset({*_NUMBER_WORDS, *_SIGN_WORDS, *_LETTERED, *ROMAN})
_NO_LETTER = re.compile(r"[^a-z ]")
_NUMBER = re.compile(r"[-.]?\d")
_DECIMAL = re.compile(r"\d{1,12}(?:\.(?!000$)\d{1,12})?")


class Quantities(NamedTuple):
    stated: tuple[str, ...] = ()
    """Holds the numbers with their units, and the signs, in their order."""
    implied: frozenset[str] = frozenset()
    """Another name may state these without conflict, as it may state "50" of "50 mg"."""
    signs: frozenset[str] = frozenset()
    signed_words: tuple[str, ...] = ()
    """Holds each plus or minus with the word before it, as in "er+"."""
    words: tuple[str, ...] = ()
    """These are the other words."""

    @property
    def sought(self) -> list[str]:
        """Returns the keys that a mention looks for among names."""
        return sorted({*self.stated, *self.signed_words})

    @property
    def offered(self) -> list[str]:
        """Returns the keys by which a name is found."""
        return sorted({*self.stated, *self.signed_words, *self.implied})


def quantities(text: str) -> Quantities:
    tokens = text.split()
    if _TELLING_WORDS.isdisjoint(tokens) and not _NO_LETTER.search(text):
        return Quantities(words=(*tokens,))
    tokens = _COMPARISON.sub(lambda found: _COMPARISONS[found[0]], text).split()
    stated, implied, signs, signed, words = [], set[str](), set[str](), [], []
    padded = ["", *(token.rstrip("+-") for token in tokens), ""]
    for place, token in enumerate(tokens):
        before, word, after = padded[place : place + 3]
        if _is_unit(word) and _NUMBER.match(_NUMBER_WORDS.get(before, before)):
            pass  # It is a part of that number's key.
        elif word in _SYMBOLS:
            stated.append(word)
            signs.add(word)
        elif _NUMBER.match(word) or (word in _NUMBER_WORDS and before != "per"):
            keys, others = _number_keys(before, _NUMBER_WORDS.get(word, word), after)
            stated += keys
            implied.update(others)
        elif word in ROMAN and before and not after and before not in _LETTERED:
            stated.append(word)  # The spelling could not tell whether it is a number.
            implied.add(str(ROMAN[word]))
        elif "/" in word or (before in _LETTERED and len(word) == 1 and after != "linked"):
            stated.append(word)
        elif word and word not in _SIGN_WORDS:
            words.append(word)
        if sign := _SIGN_WORDS.get(word) or token[len(word) :]:
            stated.append(sign)
            signs.add(sign)
            signed.append((before if word in _SIGN_WORDS else word) + sign)
    return Quantities(tuple(stated), frozenset(implied), frozenset(signs), (*signed,), (*words,))


def agreement(first: Quantities, second: Quantities) -> Agreement:
    """A sign that only one has is a difference: "HER2-" is no more "HER2" than it is "HER2+"."""
    if first.stated == second.stated and first.signed_words == second.signed_words:
        return "same"
    swapped = str.maketrans("+-", "-+")
    opposites = {word[:-1] + word[-1].translate(swapped) for word in first.signed_words}
    is_reversed = bool(opposites.intersection(second.signed_words) - {*first.signed_words})
    if first.signs != second.signs or is_reversed:
        return "different"
    if {*first.stated} == {*second.stated}:  # Among the same words, the order says which is whose.
        return "different" if first.words == second.words else "same"
    only_first = {*first.stated} - {*second.stated} - second.implied
    only_second = {*second.stated} - {*first.stated} - first.implied
    return "different" if only_first and only_second else "missing"


def _is_unit(word: str) -> bool:
    return word.partition("/")[0] in UNITS or word == "%"


def _number_keys(before: str, number: str, after: str) -> tuple[list[str], list[str]]:
    """Returns the keys that a number states, and those that it implies."""
    if _is_unit(after):
        unit, slash, denominator = after.partition("/")
        amount = number
        if unit in _CONVERSIONS and _DECIMAL.fullmatch(number):
            power, unit = _CONVERSIONS[unit]
            amount = f"{Decimal(number).scaleb(power).normalize():f}"
        return [f"{amount} {unit}{slash}{denominator}"], [number]
    stated = [number]
    if len(after) == 1 and after.isalpha() and after != "x":  # Stage 3a is not stage 3b.
        stated.append(number + after)
    implied = [numeral for numeral in ("i", "iv", "v", "x") if str(ROMAN[numeral]) == number]
    if before.isdecimal():  # A dictionary that has lost its punctuation writes 11.2 as "11 2".
        implied += [f"{before}{mark}{number}" for mark in ".-/:"]
    return stated, implied
