"""Normalizes mentions and concept ids, which each corpus and dictionary writes in its own way."""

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
_CONJUNCTION = re.compile(r",?\s+(?:and\s*/\s*or|and|or)\s+|,\s+|\s*/\s*", re.IGNORECASE)

NO_CONCEPT = frozenset({"", "-", "-1", "cui-less"})
_PREFIX = re.compile(r"(?i)^(MESH|OMIM|UMLS):\s*")
_CODE = re.compile(r"(\w+:\s*)*[A-Za-z_]*\d[\w.]*(-\d+)?")
_VARIANT = re.compile(r"(?i)(^|[,;\s])[cgmnpr]?\|(SUB|DEL|INS|INDEL|DELINS|DUP|FS|Allele)\|")
"""Matches tmVar's ids, such as `p|SUB|A|10|T`, whose bars and plus signs separate nothing."""


def normalize(text: str, strip_punctuation: bool) -> str:
    """Returns the text in lower case, with single spaces between its words."""
    text = unicodedata.normalize("NFC", text)  # macOS may write an accent as its own character.
    bare = text.translate(_PUNCTUATION) if strip_punctuation else text
    return " ".join((bare.strip() or text).lower().split())


def normalize_name(text: str) -> str:
    """Normalizes a name as the linker does by default. Training spells names in the same way."""
    return normalize(text, strip_punctuation=True)


def signs(text: str) -> str:
    """Returns the punctuation that reverses a meaning, as in "ER-/PR+", "(-)" and "BMI > 30".

    A hyphen within a word is no sign, and nor is the first in "pre- and post-operative".
    """
    return "".join(_SIGNS.findall(text.translate(_AS_HYPHENS)))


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


def concept_ids(cell: str) -> tuple[str, ...]:
    """Returns the bare ids in a cell: `MESH:D1 | D2+OMIM:3, UMLS:C4` has D1, D2, 3 and C4."""
    if _VARIANT.search(cell):
        return tuple(filter(None, map(str.strip, re.split(r"[,;]", cell))))
    summands = (summand for part in cell.split("|") for summand in _split_at_plus(part))
    bare = (_PREFIX.sub("", id) for summand in summands for id in _split_at_commas(summand))
    return tuple(id for id in bare if id.lower() not in NO_CONCEPT)


def _split_at_plus(cell: str) -> list[str]:
    """Splits `D1+D2` into two ids, but leaves `CD4+` whole."""
    items = [item.strip() for item in cell.split("+")]
    return items if all(items) else [cell.strip()]


def _split_at_commas(cell: str) -> list[str]:
    """Splits a list of codes, but leaves an id such as `1,2-diol` whole."""
    items = [item.strip() for item in re.split(r"[,;]", cell)]
    are_codes = all(_CODE.fullmatch(item) or item.lower() in NO_CONCEPT for item in items)
    return items if are_codes else [cell.strip()]
