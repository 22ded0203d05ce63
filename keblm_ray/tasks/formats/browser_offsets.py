"""Turns the offsets of tools that run in a browser into offsets that count characters.

No export says what it counts. doccano counts UTF-16 units, or graphemes if a project asks for that.
Label Studio counts characters, and its older releases UTF-16 units. CR LF may count as one, and
spans that a script imported stay as they were.
"""

import re
from dataclasses import replace

from keblm_ray.tasks.formats.annotations import Annotation

_JOINS = "\u0300-\u036f\ufe0f\U0001f3fb-\U0001f3ff"
_COUNTS_DIFFER = re.compile(f"[\r{_JOINS}\U00010000-\U0010ffff]")
_UNITS = (
    (".", True),
    (".", False),
    ("\r\n|.", True),
    ("\r\n|.", False),
    (f"\r\n|.(?:[{_JOINS}]|\u200d.)*", False),
)
"""Each way to count has a pattern for its unit, and says whether an emoji counts twice."""


def in_characters(text: str, marks: list[Annotation]) -> list[Annotation] | None:
    """Returns the marks at their characters, or None if no way to count fits one of them.

    A mark that quotes its text goes where that stands. The others follow the way to count that puts
    the most marks at the edges of words.
    """
    ways = [marks]
    if marks and _COUNTS_DIFFER.search(text):
        all_starts = (_starts(text, *unit) for unit in _UNITS)
        ways = [[_moved(mark, starts) for mark in marks] for starts in all_starts]
        ways.sort(key=lambda way: -sum(_clean_edges(text, mark) for mark in way))
    placed = []
    for options in zip(*ways, strict=True):
        fitting = [mark for option in options for mark in _spellings(option) if mark.is_at(text)]
        if not fitting:
            return None
        placed.append(min(fitting, key=lambda mark: mark.quoted != mark.text_in(text)))
    return placed


def _starts(text: str, unit: str, counts_twice: bool) -> list[int]:
    """Returns the character at which each offset lies."""
    starts = []
    for found in re.finditer(unit, text, re.DOTALL):
        starts += [found.start()] * (2 if counts_twice and ord(found[0][0]) > 0xFFFF else 1)
    return [*starts, len(text)]


def _moved(mark: Annotation, starts: list[int]) -> Annotation:
    start, end, _ = mark.span
    is_inside = max(start, end) < len(starts)
    return replace(mark, pieces=((starts[start], starts[end]) if is_inside else (0, 0),))


def _clean_edges(text: str, mark: Annotation) -> int:
    """Counts the ends of a mark that neither cut a word nor take in a space."""
    start, end, _ = mark.span
    if start >= end:
        return -2
    edges = (text[start], text[start - 1 : start]), (text[end - 1], text[end : end + 1])
    return sum(not inner.isspace() and not outer.isalnum() for inner, outer in edges)


def _spellings(mark: Annotation) -> tuple[Annotation, Annotation]:
    """Label Studio may quote a line break as a backslash and an n."""
    return mark, replace(mark, quoted=mark.quoted and mark.quoted.replace("\\n", "\n"))
