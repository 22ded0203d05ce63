"""Finds where a text defines a short form, as in "aplastic anemia (AA)"."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from keblm_ray.linking.long_forms import GREEK_NAME, Fit, fits_of, letters_of, plain_word
from keblm_ray.linking.segmentation import Offsets, find_blocks

MAX_LONG_FORM = 200
"""A long form, and whatever stands in one pair of brackets, has at most this many characters."""
MAX_SHORT_FORM = 12

_INSIDE = r"[^()\[\]]"
_BRACKETS = re.compile(
    rf"[(\[](?=((?:{_INSIDE}|[(\[]{_INSIDE}{{0,40}}+[)\]]){{2,{MAX_LONG_FORM}}}+)[)\]])"
)
"""Matches an opening bracket. It looks ahead for the content, so that inner pairs match too."""
_SEPARATOR = re.compile(r"\s*(?:[;:]|,(?!\d))\s*")
_WORD = re.compile(r"[^\W_](?:[^\W_]++|[\u0300-\u036f\u200b-\u200d]|\xad\s*+)*+")
_BREAK = re.compile(
    r"""[!?;:=•]
    | \.(?<!\bSt\.)(?<!\bvs\.)(?<!\b[A-Za-z]\.)["”']?\s
    | \.(?<!\bSt\.)(?=\s+[A-Z]|[A-Z][a-z])""",
    re.VERBOSE,
)
"""No long form crosses the end of a sentence or clause."""
_ASIDE = re.compile(rf"\s[(\[](?:{_INSIDE}|[(\[]{_INSIDE}*+[)\]])*+[)\]]")
_UP_TO_OPEN_BRACKET = re.compile(rf".*[(\[](?=(?:{_INSIDE}|[(\[]{_INSIDE}*+[)\]])*+$)", re.DOTALL)
_PREFIX = re.compile(
    rf"(?<!\S)(?:\S*[(\[]|(?:(?:[\d,'\u2032]++|{GREEK_NAME.pattern}|\w)-|\w?\([^\s()]+\)-?)++)$"
)
"""Matches what belongs to the word after it, as in "1,2-dimethylhydrazine" or "(+)-morphine"."""
_SHORT_FORM = re.compile(r"[^\W_][\w.+/&'\u2019\-\u2010-\u2013,]*(?:\s[\w.+\-]+|\(\w{1,3}\))?")
_LAST_WORD = re.compile(r"(?<![^\s(\[\"“])[^\s()\[\]\"“]+$")
_REFERENCE = re.compile(r"(?i)(figs?|figures?|tables?|refs?|group|grade|stage|type|o?mim|ec)\b.+")
_PLURAL = re.compile(r"(?<=\w[A-Z\d])['\u2019]?s$")
_GAP = re.compile(r"[^\S\n]*\n?[^\S\n]*")
ROMAN = re.compile(r"[IVX]+")
_REMARK = re.compile(
    "po|iv|im|sc|sq|sl|pr|prn|od|qd|bd|bid|tid|tds|qid|qds|qhs|qod|er|xr|sr|xl|"
    "lt|rt|left|right|a?or|a?hr|a?rr|ci|sd|se|sem|iqr|ns"
)
"""Matches a route, a frequency, a side or a statistic, as in "potassium (PO)". Only initials define
these, or a word such as "intravenous"."""


class Definition(NamedTuple):
    """Holds a short form and its long form as the text spells them, and where they stand."""

    short: str
    long: str
    short_at: Offsets
    long_at: Offsets


def find_definitions(
    text: str, matters: Callable[[int, int], bool] = lambda start, end: True
) -> list[Definition]:
    """Returns each definition in a text, in the order of their brackets.

    It may be "mitral stenosis (MS)", "MS (mitral stenosis)" or "(mitral stenosis, MS)", in round or
    square brackets, and a remark may follow, as in "(MS; n = 12)". To save time, `matters` may rule
    out a pair of brackets by the offsets of its content.
    """
    found = _BRACKETS.finditer(text) if "(" in text or "[" in text else ()
    if not (brackets := [bracket.start() for bracket in found if matters(*bracket.span(1))]):
        return []
    return [
        _definition(text, (start + short[0], start + short[1]), (start + long[0], start + long[1]))
        for start, end in _blocks(text)
        for inside in [brackets[bisect_left(brackets, start) : bisect_left(brackets, end)]]
        for short, long in _places_in(text[start:end], [at - start for at in inside])
    ]


def find_guesses(text: str, mentions: Iterable[Offsets]) -> Iterator[Definition]:
    """Yields each mention that an acronym in brackets follows, whatever its letters."""
    for start, end in sorted(mentions):
        gap = _GAP.match(text, end)
        if gap and (bracket := _BRACKETS.match(text, gap.end())):
            first, *others = _items(text, *bracket.span(1))
            short = text[slice(*first)]
            is_other = (
                ROMAN.fullmatch(short) or _REMARK.fullmatch(letters_of(short)) or " " in short
            )
            if _is_acronym(short) and not (is_other or _is_list(text, first, others)):
                yield _definition(text, first, (start, end))


def _blocks(text: str) -> list[Offsets]:
    """Returns the paragraphs and items. A bracket that opens a line belongs to the line above."""
    if len(text.splitlines()) == 1:
        return [(0, len(text))]
    blocks: list[Offsets] = []
    for start, end in find_blocks(text):
        is_joined = blocks and text[start] in "([" and _GAP.fullmatch(text, blocks[-1][1], start)
        blocks.append((blocks.pop()[0] if is_joined else start, end))
    return blocks


def _places_in(text: str, brackets: list[int]) -> Iterator[tuple[Offsets, Offsets]]:
    """Yields the places of each short form and its long form in one paragraph or item."""
    for bracket in filter(None, (_BRACKETS.match(text, at) for at in brackets)):
        first, *others = _items(text, *bracket.span(1))
        places = None if _is_list(text, first, others) else _define(text, bracket.start(), first)
        if others and not places:
            places = _if_whole(text, others[0], first)
        if places:
            yield places


def _define(text: str, bracket: int, item: Offsets) -> tuple[Offsets, Offsets] | None:
    """Returns where the short form and the long form are, if a bracket's first item is either."""
    if long_at := _long_form_before(text, bracket, text[slice(*item)]):
        return item, long_at
    start = max(0, bracket - 2 * MAX_SHORT_FORM)
    before = _LAST_WORD.search(text, start, start + len(text[start:bracket].rstrip()))
    if before and not _BREAK.search(text, before.end() - 1, bracket):
        return _if_whole(text, before.span(), item)
    return None


def _if_whole(text: str, short_at: Offsets, long_at: Offsets) -> tuple[Offsets, Offsets] | None:
    """Returns both places if all of an item in brackets is the long form of an acronym."""
    short = text[slice(*short_at)]
    if not _is_acronym(short):
        return None
    # A remark often follows a short form, and a few letters fit it by chance.
    found = _long_form_before(text, long_at[1], short, max_flaws=2 if len(short) < 4 else 5)
    if not found or text[long_at[0] : found[0]].strip("\"“' ").lower() not in ("", "a", "the"):
        return None
    is_remark = len(short) < 3 and text[slice(*found)].isalpha()  # It is as in "MI (mild)".
    return None if is_remark else (short_at, found)


def _long_form_before(
    text: str, end: int, short: str, max_flaws: int | None = None
) -> Offsets | None:
    """Returns the place of the words that end at `end` and make the short form, if any do."""
    if not _may_be_short_form(short):
        return None
    letters, clause = letters_of(singular(short)), _clause_before(text, end)
    found = list(_WORD.finditer(clause))
    words = [plain_word(word[0]) for word in found]
    for fit in fits_of(letters, words, any_order=_is_acronym(short)):
        start = end - len(clause) + _with_prefix(clause, found[-fit.length].start())
        long = text[start:end].rstrip().rstrip("\"”'\u2019,")
        is_close = max_flaws is None or fit.flaws <= max_flaws
        if is_close and _is_plausible(short, letters, long, fit):
            return start, start + len(long)
    return None


def _is_plausible(short: str, letters: str, long: str, fit: Fit) -> bool:
    """Returns whether words that have a short form's letters have them by more than chance."""
    if len(long) < len(short) + 2 or plain_word(short) in map(plain_word, _WORD.findall(long)):
        return False
    if len(letters) < 3 and ", " in long:
        return False
    if _REMARK.fullmatch(letters):
        return (not fit.flaws and fit.length == len(letters)) or long.lower().startswith(
            ("intra", "sub")
        )
    if sum(map(str.isupper, short)) > 1 or not short.isalpha():
        return fit.flaws <= 2 * len(letters)
    # What is spelt like a word, such as "left" or "Dex", needs better evidence.
    return not fit.flaws and (len(short) < 5 if short.lower() != short else not fit.cost)


def _clause_before(text: str, end: int) -> str:
    """Returns the clause that ends at `end`, with spaces in place of what it has in brackets."""
    start = max(0, end - MAX_LONG_FORM)
    start = max((found.end() for found in _BREAK.finditer(text, start, end)), default=start)
    clause = text[start:end]
    if "(" in clause or "[" in clause:
        if outside := _UP_TO_OPEN_BRACKET.match(clause):
            clause = clause[outside.end() :]
        clause = _ASIDE.sub(lambda aside: " " * len(aside[0]), clause)
    return clause


def _with_prefix(clause: str, start: int) -> int:
    """Moves a long form's start to that of its word, unless that is another word's compound."""
    if not start or clause[start - 1].isspace():
        return start
    if prefix := _PREFIX.search(clause, 0, start):
        return prefix.start()
    compound = clause[:start].split()[-1]  # tPA is "tissue-type plasminogen activator".
    is_alike = compound[0].lower() == clause[start].lower() and compound[:-1].isalpha()
    return start - len(compound) if is_alike and compound.endswith("-") else start


def _items(text: str, start: int, end: int) -> list[Offsets]:
    """Returns the places of the first two items in brackets, without the space around them."""
    items = []
    for item in _SEPARATOR.split(text[start:end], 2)[:2]:
        start = text.index(item := item.strip().strip('"“”'), start)
        items.append((start, start := start + len(item)))
    return items


def _is_list(text: str, first: Offsets, others: list[Offsets]) -> bool:
    """Returns whether a second short form follows the first, as in "stroke (TIA, SAH)"."""
    return bool(others) and all(_is_acronym(text[slice(*item)]) for item in (first, others[0]))


def _may_be_short_form(short: str) -> bool:
    if not (2 <= len(short) <= MAX_SHORT_FORM and _SHORT_FORM.fullmatch(short)):
        return False
    capitals = sum(map(str.isupper, short))
    if _REFERENCE.fullmatch(short) or (capitals < 2 and len(short.split()) > 1):
        return False
    return len(letters_of(short)) > 1 and (capitals > 0 or short[0].isalpha())


def _is_acronym(short: str) -> bool:
    return _may_be_short_form(short) and sum(map(str.isupper, short)) > 1


def _definition(text: str, short_at: Offsets, long_at: Offsets) -> Definition:
    return Definition(text[slice(*short_at)], text[slice(*long_at)], short_at, long_at)


def singular(short: str) -> str:
    """Turns AEs into AE."""
    return _PLURAL.sub("", short)
