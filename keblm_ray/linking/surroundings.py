"""Corrects a document's matches by what stands around them, and by its own short forms."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator

from keblm_ray.linking.acronyms import (
    uses_in_english,
)
from keblm_ray.linking.definitions import Definition, find_definitions, singular
from keblm_ray.linking.long_forms import FUNCTION_WORDS
from keblm_ray.linking.meanings import (
    EVERYDAY_USES,
    LONGER_FORM_CONFIDENCE,
    Meaning,
)
from keblm_ray.linking.normalization import MAX_ACRONYM, UNITS
from keblm_ray.linking.segmentation import Offsets, find_blocks

_LINE_BREAK = re.compile(r"[\n\r\v\f\x85\u2028\u2029]")
_CHANGED_BEFORE = re.compile(
    r"(?i)(?:\b(?:non|anti|pseudo|pre)[-\u2010\u2011]|\d[.,/:–-]|(?<![\w.)])\.|[<>≤≥])$"
)
_NON = re.compile(r"(?i)\bnon-?\s+$")
_CHANGED_AFTER = re.compile(r"(?<=\d)[.,/:–-]\d")
_PER_UNIT = re.compile(rf"(?i) ?/ ?[\d.]* ?(?:{'|'.join(UNITS)}|hr?|d|min)\b")
_NEXT_WORD = re.compile(r" ([a-zA-Z]+)")
_CAPITALS = re.compile(r"\b[A-Z]{2,}\b")


def is_changed_by_neighbours(text: str, start: int, end: int) -> bool:
    """Says whether a match is only part of its term, as in "non-Hodgkin lymphoma" or "0.5 mg"."""
    if start and not text[start - 1].isspace():
        before = _CHANGED_BEFORE.search(text, max(0, start - 8), start)
        if before and (text[start].isdigit() or before[0][0].isalpha()):
            return True
    elif _NON.search(text, max(0, start - 8), start):
        return True
    is_rate = _PER_UNIT.match(text, end) and any(map(str.isdigit, text[start:end]))
    return bool(is_rate or _CHANGED_AFTER.match(text, end))


def is_in_capitals(text: str, start: int, end: int) -> bool:
    """Says whether a word has its capitals as a heading, or as the ordinary words beside it do."""
    before, after = text[max(0, start - 30) : start], text[end : end + 30]
    if after.startswith(":") or not (before.rpartition("\n")[2] + after.partition("\n")[0]).strip():
        return bool(before.strip() or after.strip())
    beside = _CAPITALS.findall(" ".join([*before.split()[-2:], *after.split()[:2]]))
    return any(len(word) > MAX_ACRONYM or uses_in_english(word) >= EVERYDAY_USES for word in beside)


def without_false_inversions(text: str, meanings: dict[Offsets, Meaning]) -> dict[Offsets, Meaning]:
    """Drops an inverted name that joins two items of a list, as in "back pain, chest tightness"."""
    starts, kept = {start for start, _ in meanings}, dict(meanings)
    for (start, end), meaning in meanings.items():
        if (comma := text.rfind(", ", start, end)) < 0 or len(meaning.concepts) > 1:
            continue
        following = _NEXT_WORD.match(text, end) if text[end - 4 : end].isalpha() else None
        if comma + 2 in starts or (following and following[1].lower() not in FUNCTION_WORDS):
            del kept[start, end]
    return kept


def within_blocks(text: str, meanings: dict[Offsets, Meaning]) -> dict[Offsets, Meaning]:
    """Drops the matches that run from one item of a list, or one paragraph, into the next."""
    broken = [place for place in meanings if _LINE_BREAK.search(text, *place)]
    if not broken:
        return meanings
    starts = [start for start, _ in find_blocks(text)]
    crossing = {(a, b) for a, b in broken if bisect_right(starts, a) != bisect_left(starts, b)}
    return {place: meaning for place, meaning in meanings.items() if place not in crossing}


def _definitions_at(text: str, mentions: Iterable[Offsets]) -> list[Definition]:
    """Returns the definitions whose long or short form may be a mention. Others change nothing."""
    ends, written = sorted(end for _, end in mentions), {text[a:b] for a, b in mentions}

    def matters(start: int, end: int) -> bool:
        before = text[max(0, start - 20) : start - 1].rstrip(" \t\r\n\"”'\u2019,")
        has_mention = bisect_left(ends, max(0, start - 20) + len(before)) < bisect_right(ends, end)
        return has_mention or text[start:end].removesuffix("s") in written

    return find_definitions(text, matters)


def add_short_forms(text: str, meanings: dict[Offsets, Meaning]) -> None:
    """Gives each short form the meaning of its long form, or none if that has none."""
    definitions, starts = _definitions_at(text, meanings), defaultdict[int, list[int]](list)
    for start, end in meanings:
        starts[end].append(start)
    for definition, reach in zip(definitions, _reaches(definitions, len(text)), strict=True):
        start, end = definition.long_at
        endings = [at for at in starts[end] if (at, end) in meanings]
        meaning = meanings[min(endings), end] if endings else None
        if meaning and min(endings) > start:
            confidence = min(meaning.confidence, LONGER_FORM_CONFIDENCE)
            meaning = meaning._replace(confidence=confidence)
        for place in _occurrences(text, singular(definition.short), *reach):
            if meaning:
                meanings[place] = meaning
                starts[place[1]].append(place[0])
            else:
                meanings.pop(place, None)


def _reaches(definitions: list[Definition], length: int) -> list[list[int]]:
    """Returns where each holds: up to its short form's next. The first also holds in a title."""
    reaches, latest = [], dict[str, list[int]]()
    for definition in definitions:
        short, start = singular(definition.short), 0
        if short in latest:
            start = latest[short][1] = min(definition.short_at[0], definition.long_at[0])
        latest[short] = [start, length]
        reaches.append(latest[short])
    return reaches


def _occurrences(text: str, short: str, at: int, stop: int) -> Iterator[Offsets]:
    """Yields each place from `at` to `stop` where a short form, or its plural, is a whole word."""
    while (start := text.find(short, at, stop)) >= 0:
        at = start + len(short)
        end = at + text.startswith("s", at)
        is_whole = not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum())
        if is_whole and not is_changed_by_neighbours(text, start, end):
            yield start, end
