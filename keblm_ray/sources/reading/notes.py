"""Tells a single note from a file with a text on each line."""

import re
from itertools import pairwise

from keblm_ray.sources.reading.files import MAX_LINE, InputFile

WIDTHS = range(30, 133)
"""Editors, terminals and printers wrap lines at one of these."""
MAX_LINES = 5000
"""A file with more lines is no single note."""
_HEADING = re.compile(r"[A-Z][A-Za-z /&]{1,40}:(?= |$)")
_SENTENCE_END = re.compile(r"""[.!?]["')\]]*$""")


def is_one_note(file: InputFile) -> bool:
    lines, length = list[str](), 0
    for line in file.lines():
        length += len(line)
        if length > MAX_LINE or len(lines) == MAX_LINES:
            return False
        lines.append(line.rstrip())
    return _has_sections(lines) or _is_wrapped(lines)


def _has_sections(lines: list[str]) -> bool:
    """Says whether three or more headings open paragraphs. Several notes would repeat them."""
    openings = (line for above, line in pairwise(["", *lines]) if not above)
    headings = [found[0] for found in map(_HEADING.match, openings) if found]
    return len(set(headings)) == len(headings) >= 3


def _is_wrapped(lines: list[str]) -> bool:
    """Says whether a fifth of the lines break a sentence only because its next word would not fit.

    In a list of texts only the longest lines are that full, and their sentences end with them.
    Nor does a note often begin a line in lower case for any other reason.
    """
    width, wraps, open_wraps = max(map(len, lines), default=0), 0, 0
    for line, following in pairwise(lines):
        word = following.lstrip().partition(" ")[0]
        if not (word and len(line) + 1 + len(word) > width) or _SENTENCE_END.search(line):
            open_wraps = 0
            continue
        open_wraps += word[0].islower()
        if _SENTENCE_END.search(following) or ". " in following:
            wraps, open_wraps = wraps + open_wraps, 0
    others = sum(line.lstrip()[:1].islower() for line in lines) - wraps
    return width in WIDTHS and 5 * wraps >= sum(map(bool, lines)) and wraps > 2 * others
