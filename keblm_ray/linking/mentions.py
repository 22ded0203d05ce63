"""From a mention as an abstract has it to the texts that are searched for."""

import re
import string
import unicodedata
from collections.abc import Iterable, Mapping

from abbreviation_extractor import extract_abbreviation_definition_pairs

_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2212"
_AS_HYPHENS = str.maketrans(dict.fromkeys(_DASHES, "-"))
_PUNCTUATION = str.maketrans(dict.fromkeys(string.punctuation + _DASHES, " "))
_SIGNS = re.compile(r"[+<>]|(?<=\w)-(?![\w-]| (?:and|or) \w+-\w)|(?<![\w)])-(?=\w)|(?<=\()-(?=\))")
_BRACKETED = re.compile(r" \(([\w-]+)[),;]")
_JOINER = re.compile(r",?\s+(?:and\s*/\s*or|and|or)\s+|,\s+|\s*/\s*", re.IGNORECASE)


def normalize(text: str, strip_punctuation: bool) -> str:
    text = unicodedata.normalize(
        "NFC", text
    )  # macOS may write an accent as a character of its own.
    bare = text.translate(_PUNCTUATION) if strip_punctuation else text
    return " ".join((bare.strip() or text).lower().split())


def plain(text: str) -> str:
    """As the linker reads a name by default. Training spells names the same way."""
    return normalize(text, strip_punctuation=True)


def signs(text: str) -> str:
    """The punctuation that turns a meaning round, as in "HER2+", "ER-/PR-", "(-)" and "BMI > 30".

    A hyphen within a word is no sign, and nor is the first in "pre- and post-operative".
    """
    return "".join(_SIGNS.findall(text.translate(_AS_HYPHENS)))


def find_abbreviations(text: str, mentions: Iterable[tuple[int, int, str]] = ()) -> dict[str, str]:
    """Those that the text defines, by Schwartz and Hearst's method. The first definition counts.

    The method needs the letters in order, so it misses "myotonic dystrophy (DM)". Such a word in
    brackets stands for the mention just before it.
    """
    pairs = extract_abbreviation_definition_pairs(text, tokenize=False)
    defined = [(pair.abbreviation, pair.definition) for pair in pairs]
    for start, end, _ in mentions:
        bracketed = _BRACKETED.match(text, end)
        if bracketed and sum(map(str.isupper, bracketed[1])) > 1:
            defined.append((bracketed[1], text[start:end]))
    return dict(reversed(defined))


def expand(mention: str, abbreviations: Mapping[str, str]) -> str:
    """ "WD gene" is "Wilson disease gene", but "Wilson disease (WD)" does not say it twice."""
    if not abbreviations:
        return mention

    def long_form(found: re.Match[str]) -> str:
        definition = abbreviations[found[0]]
        return "" if definition.lower() in mention.lower() else definition

    short = "|".join(map(re.escape, sorted(abbreviations, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)(?:{short})(?!\w)", long_form, mention).strip() or mention


def split_composite(mention: str) -> tuple[str, ...]:
    """ "sporadic breast, skin and lung cancers" is three cancers, of which the first is sporadic.

    Only conjuncts that share their last words are split: "cleft lip and palate" stays whole.
    """
    *conjuncts, last = _JOINER.split(mention)
    own, _, head = last.partition(" ")
    is_list = re.search(r"\s(and|or)[\s/]|/", mention, re.IGNORECASE)  # Commas alone invert a name.
    if not (conjuncts and all(conjuncts) and own and head and is_list):
        return (mention,)
    return (*(each if each.endswith(head) else f"{each} {head}" for each in conjuncts), last)
