"""Finds the words whose letters make a short form, as "aplastic anemia" makes AA.

Schwartz and Hearst (2003) take the shortest words that have the letters in order, which for AA is
"anemia". Here each way to take the letters has a cost, initials are free, and the cheapest wins.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from keblm_ray.linking.normalization import CARDINALS, ROMAN

# These costs were chosen on the training splits of NCBI-disease and BC5CDR. Prices are paid for
# what is usual, and only choose among long forms.
INNER_LETTER = 2
FUNCTION_WORD = 2
"""To skip one is dearer than an inner letter, so that "dose of didanosine (DDI)" is the drug."""
# Flaws are costs that also put in doubt whether there is a long form at all.
NO_INITIAL = 3
"""A word gives letters, but not its first."""
SKIPPED_MINOR_WORD, SKIPPED_WORD, SKIPPED_LAST_WORD = 1, 4, 5
FUNCTION_WORD_FIRST = 4
MAX_FLAWS = 8

FUNCTION_WORDS = frozenset(
    """a an and are as at be been but by for from had has have her his in into is it its no not of
    on or our than that the their these this to was we were which who with""".split()  # noqa: SIM905
)
_GREEK = dict(
    zip("αβγδεκμω", "alpha beta gamma delta epsilon kappa mu omega".split(), strict=True)  # noqa: SIM905
)
GREEK_NAME = re.compile("|".join(name for name in _GREEK.values() if name != "mu"))
_MINOR_WORDS = {*_GREEK.values(), "disease", "syndrome", "gene", "locus", "test", "type"}
"""Short forms often leave these out, as in "von Hippel-Lindau disease (VHL)"."""
_NUMBERS = {
    word: str(number)
    for words in (list(ROMAN)[:10], CARDINALS[:9])
    for number, word in enumerate(words, start=1)
}


class Fit(NamedTuple):
    """Says how well the last `length` words make a short form. A lower cost is better."""

    cost: int
    length: int
    flaws: int


@lru_cache(maxsize=2**16)
def plain_word(word: str) -> str:
    """Returns a word's letters and digits in lower case, with Greek spelt out and no accents."""
    decomposed = unicodedata.normalize("NFKD", word).lower()
    return "".join(_GREEK.get(letter, letter) for letter in decomposed if letter.isalnum())


def letters_of(short: str) -> str:
    """Returns what a long form must supply. TNF-α and TNF-alpha both give `tnfa`."""
    return GREEK_NAME.sub(lambda name: name[0][0], plain_word(short))


def fits_of(letters: str, words: Sequence[str], any_order: bool) -> list[Fit]:
    """Returns the ways in which the last of these plain words make the letters, best first."""
    fits = list(_fits_in_order(letters, words))
    reordered = _fit_in_any_order(letters, words) if any_order else None
    if reordered and all(reordered.length < fit.length for fit in fits):
        fits.append(reordered)
    return sorted(fits)


def _fits_in_order(letters: str, words: Sequence[str]) -> Iterator[Fit]:
    """Yields a fit for each run of last words that has the letters, and begins with the first."""
    # It goes from right to left, and keeps the cost and flaws by the number of letters still due.
    states = {len(letters): (0, 0)}
    for count, word in enumerate(reversed(words), start=1):
        after: dict[int, tuple[int, int]] = {}
        for due, (cost, flaws) in states.items():
            for left, price, flaw in _moves(letters, due, word):
                state = cost + price + flaw, flaws + flaw
                if state[1] <= MAX_FLAWS and state <= after.get(left, state):
                    after[left] = state
        done = after.pop(0, None)
        if done and (word not in FUNCTION_WORDS or done[1] <= FUNCTION_WORD_FIRST + 1):
            yield Fit(done[0], count, done[1])
        if not (states := after):
            return


def _fit_in_any_order(letters: str, words: Sequence[str]) -> Fit | None:
    """Returns the last words whose initials are the letters, as in "myotonic dystrophy (DM)"."""
    due = list(letters)
    for count, word in enumerate(reversed(words), start=1):
        initial = _NUMBERS[word] if _NUMBERS.get(word) in due else word[0]
        if word in ("and", "or"):  # In "hepatitis B virus and hepatitis C (HCV)", V is not C's.
            return None
        if (word in FUNCTION_WORDS or word == "s") and count > 1:
            continue
        if initial in due:
            due.remove(initial)
        elif word != "type" or count == 1:
            return None
        if not due:
            return Fit(SKIPPED_WORD, count, 0)
    return None


def _moves(letters: str, due: int, word: str) -> Iterator[tuple[int, int, int]]:
    """Yields each way to use or skip a word: the letters then due, the price, and the flaw."""
    is_last, is_function_word = due == len(letters), word in FUNCTION_WORDS
    if is_function_word:
        yield due, FUNCTION_WORD, SKIPPED_LAST_WORD if is_last else SKIPPED_MINOR_WORD
    elif word.isdigit() or len(word) == 1 or word in _MINOR_WORDS:
        yield due, FUNCTION_WORD * is_last, SKIPPED_MINOR_WORD
    else:
        yield due, 0, SKIPPED_LAST_WORD if is_last else SKIPPED_WORD
    if _NUMBERS.get(word) == letters[due - 1]:
        yield due - 1, 0, 0
    end = len(word)
    for left in reversed(range(due)):
        if (end := word.rfind(letters[left], 0, end)) < 0:
            return
        if word[0] == letters[left]:
            flaw = FUNCTION_WORD_FIRST if is_function_word and not left else 0
            yield left, INNER_LETTER * (due - left - 1), flaw
        elif left and not is_function_word:
            yield left, INNER_LETTER * (due - left), NO_INITIAL
