"""Finds the abbreviations that a document defines, and expands them in its mentions."""

import re
from collections.abc import Iterable, Mapping

from abbreviation_extractor import extract_abbreviation_definition_pairs

_BRACKETED = re.compile(r" \(([\w-]+)[),;]")


def find_abbreviations(text: str, mentions: Iterable[tuple[int, int, str]] = ()) -> dict[str, str]:
    """Returns the first definition of each abbreviation in a text, by Schwartz and Hearst's method.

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


def expand_abbreviations(mention: str, abbreviations: Mapping[str, str]) -> str:
    """Turns "WD gene" into "Wilson disease gene", but does not double "Wilson disease (WD)"."""
    if not abbreviations:
        return mention

    def long_form(found: re.Match[str]) -> str:
        definition = abbreviations[found[0]]
        return "" if definition.lower() in mention.lower() else definition

    short = "|".join(map(re.escape, sorted(abbreviations, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)(?:{short})(?!\w)", long_form, mention).strip() or mention
