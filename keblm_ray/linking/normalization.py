"""Normalizes mentions and names, which each corpus and dictionary writes in its own way."""

import re
import string
import unicodedata

_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2212"
_AS_HYPHENS = str.maketrans(dict.fromkeys(_DASHES, "-"))
_PUNCTUATION = str.maketrans(dict.fromkeys(string.punctuation + _DASHES, " "))
_SIGNS = re.compile(r"[+<>]|(?<=\w)-(?![\w-]| (?:and|or) \w+-\w)|(?<![\w)])-(?=\w)|(?<=\()-(?=\))")
_CONJUNCTION = re.compile(r",?\s+(?:and\s*/\s*or|and|or)\s+|,\s+|\s*/\s*", re.IGNORECASE)


def normalize(text: str, strip_punctuation: bool) -> str:
    """Returns the text in lower case, with single spaces between its words."""
    text = unicodedata.normalize("NFC", text)  # macOS may write an accent as its own character.
    bare = text.translate(_PUNCTUATION) if strip_punctuation else text
    return " ".join((bare.strip() or text).lower().split())


def normalize_name(text: str) -> str:
    """Normalizes a name as the linker does by default. Training spells names in the same way."""
    return normalize(text, strip_punctuation=True)


def is_acronym(text: str) -> bool:
    """Says whether the text is only a short acronym, such as "MS" or "T2DM"."""
    return len(text.split()) == 1 and len(text) <= 6 and sum(map(str.isupper, text)) > 1


def signs(text: str) -> str:
    """Returns the punctuation that reverses a meaning, as in "ER-/PR+", "(-)" and "BMI > 30".

    A hyphen within a word is no sign, and nor is the first in "pre- and post-operative".
    """
    return "".join(_SIGNS.findall(text.translate(_AS_HYPHENS)))


def split_composite(mention: str) -> tuple[str, ...]:
    """Splits "sporadic breast, skin and lung cancers" into three, of which the first is sporadic.

    Only conjuncts that share their last words are split: "cleft lip and palate" stays whole.
    """
    *conjuncts, last = _CONJUNCTION.split(mention)
    modifier, _, head = last.partition(" ")
    is_list = re.search(r"\s(and|or)[\s/]|/", mention, re.IGNORECASE)  # Commas alone invert a name.
    if not (conjuncts and all(conjuncts) and modifier and head and is_list):
        return (mention,)
    return (*(text if text.endswith(head) else f"{text} {head}" for text in conjuncts), last)
