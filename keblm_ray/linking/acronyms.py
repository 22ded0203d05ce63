"""Says where letter case tells two names apart, as it does "all" and "ALL", or "Co" and "CO".

Case is weak evidence: clinicians type "copd", notes shout "FEVER", and whole dictionaries are in
one case. So it counts only where the other reading is an ordinary word or a symbol.
"""

import re
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from keblm_ray.linking.normalization import UNITS, is_acronym, short_word, visible

if TYPE_CHECKING:
    from spellchecker import SpellChecker

FEWEST_USES = {2: 10_000, 3: 2000}
"""A word this short needs so many uses in pyspellchecker's counts, which have "mi" and "cad"."""
FEWEST_USES_OF_LONGER = 400
_WORD = re.compile(r"[^\W_]+")
_WORD_OF_PHRASE = re.compile(r"(?<!\d )\b[^\W_]+")
"""What follows a number is a unit in any case, as in "Metformin 500 Mg"."""
_ELEMENT = re.compile("al|as|br|ca|cd|cl|co|cr|cu|fe|hg|li|mg|mn|mo|na|ni|pb|pt|se|zn")
"""Medicine meets these symbols. Other words with one capital are only typed so, as in "Ct head"."""
_LINKING_WORDS = frozenset({"of", "and", "with", "the", "in", "to", "s"})


class WrittenName(NamedTuple):
    """Holds a name as its dictionary writes it, with what helps to read its case."""

    name: str
    label: str
    """Gives its concept's preferred name."""
    has_case: bool
    """This is false if the dictionary is all in capitals, or all in lower case."""

    @property
    def is_acronym(self) -> bool:
        word = short_word(self.name)
        if len(word) < 2 or not any(map(str.isalpha, word)):
            return False
        if _has_initials(self.label, word.lower()):
            return True
        if not self.has_case:
            return sum(map(str.isalpha, word)) <= 4 and not _is_word(word)
        if is_acronym(word):  # UMLS has "FEVER" beside "Fever".
            return len(word) <= 4 or not _is_word(word) or _is_made_from(self.label, word)
        return word[0].isupper() and (len(word) == 2 or not word.isalpha())


def rests_on_acronym(mention: str, name: WrittenName) -> bool:
    """Says whether either is only an acronym. A name shows that "SEPSIS" is a word in capitals."""
    if name.is_acronym:
        return True
    word = short_word(mention)
    is_shouted = len(word) > 3 and (word.lower() == short_word(name.name).lower() or _is_word(word))
    return is_acronym(word) and not is_shouted


def case_disagrees(mention: str, name: WrittenName) -> bool:
    """Says whether a word that both have may be another word in each, to judge by its case."""
    ours, theirs = short_word(mention), short_word(name.name)
    if not ours or ours.lower() != theirs.lower():
        return _phrases_disagree(visible(mention), visible(name.name))
    if name.is_acronym and not is_acronym(ours) and _is_word(ours):
        return True
    if ours.islower() or not name.has_case:
        return False
    if len(ours) == 2:
        return ours != theirs
    return len(ours) == 3 and is_acronym(ours) and not is_acronym(theirs)


def _phrases_disagree(mention: str, name: str) -> bool:
    """Other words make a coincidence unlikely, so only the shortest words count, and "all"."""
    if mention.isupper() or name.isupper():
        return False
    ours, theirs = (
        {
            word.lower(): word
            for word in _WORD_OF_PHRASE.findall(text)
            if len(word) == 2 or word.lower() == "all"
        }
        for text in (mention, name)
    )
    return any(
        ours[word].isupper() != theirs[word].isupper()
        and not name.islower()
        and (
            (_ELEMENT.fullmatch(word) and word not in (ours[word], theirs[word]))
            or (_is_word(word) and word not in UNITS)
        )
        for word in ours.keys() & theirs.keys()
    )


def _has_initials(label: str, letters: str) -> bool:
    """Says whether the letters are the initials of the label's words, in any order."""
    words = _WORD.findall(label.lower())
    kinds = words, [word for word in words if word not in _LINKING_WORDS]
    return any(sorted(word[0] for word in kind) == sorted(letters) for kind in kinds)


def _is_made_from(label: str, acronym: str) -> bool:
    """Says whether a label has the acronym, as "CHARGE syndrome" does, or has its initials."""
    words = _WORD.findall(label)
    initials = (word[0].upper() for word in words)
    return (acronym in words and not label.isupper()) or all(x in initials for x in acronym)


def _is_word(word: str) -> bool:
    """Counts a unit as a word, but only in lower case, since "Mg" is magnesium."""
    fewest = FEWEST_USES.get(len(word), FEWEST_USES_OF_LONGER)
    return word in UNITS or uses_in_english(word) >= fewest


def uses_in_english(word: str) -> int:
    return _english()[word.lower()]


@cache
def _english() -> "SpellChecker":
    from spellchecker import SpellChecker  # It takes a quarter of a second, and few links need it.

    return SpellChecker(language="en")
