"""Tells a single note from a file with a text on each line."""

import re
from itertools import pairwise

from keblm_ray.sources.reading.files import MAX_LINE, InputFile

WIDTHS = range(30, 201)
"""Editors, terminals and printers wrap lines at one of these."""
MAX_LINES = 5000
"""A file with more lines is no single note."""
LINES_IN_A_SECTION = 30
"""If a file has more lines than this for each heading, it is a list that happens to have some."""
_HEADING = re.compile(r"[A-Z][A-Za-z /&]{1,40}:(?= |$)")
_CLINICAL_TITLE = re.compile(
    r"[soap]|a/p|cc|hpi|pmhx?|psh|ros|subjective|objective|chief complaint|review of systems"
    r"|((past|medical|surgical|family|social|clinical) )*history( of present illness)?"
    r"|(physical )?exam(ination)?|vitals|vital signs|labs|allergies|meds|assessment|plan"
    r"|assessment (and|&) plan|(discharge |final )?(diagnos[ie]s|medications)|hospital course"
    r"|indications?|technique|comparison|findings|impression|(gross|microscopic) description"
)
_SALUTATION = re.compile(r"Dear [^,:]{1,40}[,:]")
_SENTENCE_END = re.compile(r"""[.!?]["')\]]*$""")
_LOOSE_END = re.compile(r"(,| (and|or|of|with|for|to|the|an|was|has))$")
"""No text ends so, however much room is left on its line."""


def is_one_note(file: InputFile) -> bool:
    lines, length = list[str](), 0
    for line in file.lines():
        length += len(line)
        if length > MAX_LINE or len(lines) == MAX_LINES:
            return False
        lines.append(line.rstrip())
    words = [line for line in lines if any(map(str.isalnum, line))]  # A ruler has its own width.
    is_letter = sum(bool(_SALUTATION.fullmatch(line)) for line in words) == 1
    return is_letter or _has_sections(lines) or _has_clinical_headings(words) or _is_wrapped(words)


def _has_sections(lines: list[str]) -> bool:
    """Says whether three or more headings open paragraphs. Several notes would repeat them."""
    openings = (line for above, line in pairwise(["", *lines]) if not above)
    headings = [found[0] for found in map(_HEADING.match, openings) if found]
    return len(set(headings)) == len(headings) >= 3


def _has_clinical_headings(lines: list[str]) -> bool:
    """Says whether two or more lines open the usual sections of a note, none of them twice."""
    titles = []
    for line, following in pairwise([*lines, ""]):
        title = line.partition(":")[0].strip("#* \t").lower()
        # A bare word may be a term in a list. A heading stands out from the sentence below it.
        stands_out = line.isupper() and not following.isupper() and _SENTENCE_END.search(following)
        if (":" in line or line[0] in "#*" or stands_out) and _CLINICAL_TITLE.fullmatch(title):
            titles.append(title)
    return len(set(titles)) == len(titles) >= max(2, len(lines) / LINES_IN_A_SECTION)


def _is_wrapped(lines: list[str]) -> bool:
    """Says whether a fifth of the lines break a sentence only because its next word would not fit.

    In a list of texts only the longest lines are that full, and their sentences end with them.
    Nor does a note often begin a line in lower case for any other reason. In capitals that sign
    is lacking, so half of the lines must be such, and a full stop must end the last.
    """
    width, wraps, open_wraps = max(map(len, lines), default=0), 0, 0
    is_upper = "".join(lines).isupper() and lines[-1].endswith(".")
    for line, following in pairwise(lines):
        word = following.lstrip().partition(" ")[0]
        is_broken = len(line) + 1 + len(word) > width or _LOOSE_END.search(line)
        if not is_broken or _SENTENCE_END.search(line):
            open_wraps = 0
            continue
        open_wraps += is_upper or word[0].islower()
        if _SENTENCE_END.search(following) or ". " in following:
            wraps, open_wraps = wraps + open_wraps, 0
    others = sum(line.lstrip()[:1].islower() for line in lines) - wraps
    are_many = wraps > 1 and 2 * wraps >= len(lines) if is_upper else 5 * wraps >= len(lines)
    return width in WIDTHS and are_many and wraps > 2 * others
