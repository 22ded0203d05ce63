"""Reduces words to the forms in which the matcher compares them.

A word's *base* drops what never changes its meaning: its case, a plural and a British spelling.
Its *stem* also drops a derivation, so that "cardiac abnormality" can meet "abnormal heart" halfway.
That can change the meaning, as from "depression" to "depressant", so stems only propose a match.
"""

import re
from functools import lru_cache

import Stemmer

from keblm_ray.linking.normalization import ROMAN, normalize
from keblm_ray.linking.segmentation import WORD, unwrap

WORDS_CACHED = 2**20
MAX_NUMERAL = 7
"""Normalizing changes only the case of a word with more letters than "xxviiia" or "percent"."""
SILENT = frozenset({"the", "-", "'", '"', "“", "”", "`"})
"""A name matches with or without these."""
POSSESSIVE = re.compile(r"['\u2019][sS]\b")

_BRITISH = {
    r"(?<=\w)ae(?=\w\w)|(?:^|(?<=\w\w)|(?<=^[fc]))oe(?=[^s]\w|s\w\w|a)": "e",
    r"(?<=\w{3})our(?=s?$|al|ed|ing|less|ig)": "or",
    r"(?<=\w{3})is(?=e[ds]?$|ation|ing)": "iz",
    r"(?<=\w\w[bt])re(?=s?$)": "er",
    r"(?<=^leu)c(?=[oe])": "k",
    r"(?<=sul)ph": "f",
}
_PLURALS = {
    r"(?<=[^aeiou])ies$": "y",
    r"(?<=[om]m|to)ata$": "a",
    r"itides$": "itis",
    r"(?<=\w\w[oy])ses$|(?<=sta)ses$|(?<=the)ses$|(?<=re)ses$": "sis",
    r"(?<=ss|sh|\wx)es$|(?<=\w{3}us)es$|(?<=[^a]ch)es$": "",
    r"(?<=[^siu])s$": "",
    r"ae$": "a",
    r"(?<=\w\w[^i])i$": "us",
    r"(?<=[ft])ee(?=th?$)": "oo",
}
"""Only the first ending that fits is replaced. The result need not be a word."""
_MAY_BE_BRITISH = re.compile("[ao]e|our|is[aei]|[bt]re|leuc|sulph")
_PLURAL_ENDINGS = ("s", "ata", "ae", "i", "eet", "eeth")
"""These two only save time. Most words need none of the rules above."""
_NO_PLURALS = frozenset(
    {"aids", "mumps", "shingles", "measles", "hives", "bends", "piles", "lens", "hers"}
)
_LATIN_ENDING = re.compile(r"(?<=\w{3})(?:ia|us|um)$|(?<=\w{3}o)(?:sis|tic)$")
_SPELLINGS, _ENDINGS = (
    [(re.compile(pattern), new) for pattern, new in rules.items()] for rules in (_BRITISH, _PLURALS)
)
_snowball = Stemmer.Stemmer("english", 0).stemWord


def bases_in(text: str) -> list[str]:
    """Returns the bases of all words and punctuation marks of a name or a mention."""
    return [base for word in WORD.findall(POSSESSIVE.sub("", text)) for base in bases_of(word)]


@lru_cache(WORDS_CACHED)
def bases_of(word: str) -> tuple[str, ...]:
    """Returns a word's base. "5mg" has two, and a silent word has none."""
    if word.isascii() and (word.isdecimal() or (word.isalpha() and len(word) > MAX_NUMERAL)):
        return (_base(word.lower()),)
    parts = normalize(unwrap(word), strip_punctuation=word.isalpha()).split()
    return tuple([_base(part) for part in parts if part not in SILENT])


@lru_cache(WORDS_CACHED)
def stem_of(base: str) -> str:
    if base.endswith("itis"):  # Snowball gives "hepatitis" the stem of "hepatic".
        return base
    return _snowball(_LATIN_ENDING.sub("", base))


def _base(word: str) -> str:
    if word in ROMAN:  # One word cannot show whether "IV" is a number. The matcher checks later.
        return str(ROMAN[word])
    if len(word) < 4 or word in _NO_PLURALS:
        return word
    for pattern, american in _SPELLINGS if _MAY_BE_BRITISH.search(word) else ():
        word = pattern.sub(american, word)
    for pattern, singular in _ENDINGS if word.endswith(_PLURAL_ENDINGS) else ():
        if found := pattern.search(word):
            return word[: found.start()] + singular + word[found.end() :]
    return word
