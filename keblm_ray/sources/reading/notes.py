"""Tells a note whose lines were wrapped from a file with a text on each line."""

import re
from itertools import islice, pairwise

from keblm_ray.sources.reading.files import InputFile

WIDTHS = range(30, 133)
"""Editors, terminals and printers wrap lines at one of these."""
MAX_LINES = 5000
"""A file with more lines is no single note."""
_SENTENCE_END = re.compile(r"""[.!?]["')\]]*$""")


def is_wrapped_note(file: InputFile) -> bool:
    """Says whether a fifth of the lines break a sentence only because its next word would not fit.

    In a list of texts only the longest lines are that full, and their sentences end with them.
    Nor does a note often begin a line in lower case for any other reason.
    """
    lines = list[str]()
    for line in islice(map(str.rstrip, file.lines()), MAX_LINES + 1):
        if len(line) >= WIDTHS.stop or len(lines) == MAX_LINES:
            return False
        lines.append(line)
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
