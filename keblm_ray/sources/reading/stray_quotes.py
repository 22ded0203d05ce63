"""Tells a quoted cell of several lines from the rows between two stray quotation marks.

Both are valid CSV, so only the lines can decide. Rows have the table's number of cells, and beside
their text they have cells of the same kinds. Prose has a space after each comma, and no ids.
"""

import re
from collections.abc import Collection, Sequence

_THOUSANDS = re.compile(r"(?<= )\d{1,3}(,\d{3})+\b|^\d{1,3}(,\d{3})+(?= )")
_INCHES = re.compile(r"""(^|[\s'])\d{1,2}([./]\d+)?"\s*$""")


def hides_rows(
    cells: list[str], lines: Sequence[str], delimiter: str, width: int, prose: Collection[int]
) -> bool:
    """Says whether `lines`, which were read as the one row `cells`, are several rows.

    The table has `width` columns, two or more, and those at the places `prose` may hold paragraphs.
    """
    lines = [line.rstrip("\r\n") for line in lines if line.strip()]
    long = [place for place, cell in enumerate(cells) if "\n" in cell or "\r" in cell]
    is_prose = len(cells) == width and all(place in prose for place in long)
    if not is_prose and all(line.count(delimiter) + 1 == width for line in lines):
        return True
    place = min([*long, width - 1])
    if place and lines[0].startswith('"'):  # The program that wrote this quotes what it must.
        return False
    first, last = (_split(line, delimiter, width, place) for line in (lines[0], lines[-1]))
    if len(first) < width or len(last) < width:
        return False
    model = first[: place + 1] + last[place + 1 :]
    # The model says nothing of a line from which it has all that lies beside the text.
    judged = lines[1:] if place == width - 1 else lines[:-1] if place == 0 else lines
    return 2 * sum(_is_like(model, line, delimiter, place) for line in judged) > len(judged)


def hides_rows_of_one_cell(
    lines: Sequence[str], first_lines: Sequence[str], is_prose: bool
) -> bool:
    """Decides for a table of one column, where any line could be a row.

    A name has no line breaks. Prose is suspect if it ends as inches do, and no other is like it.
    """
    return not is_prose or (
        is_only_long_cell(lines, first_lines) and bool(_INCHES.search(lines[-1]))
    )


def is_only_long_cell(lines: Sequence[str], first_lines: Sequence[str]) -> bool:
    """Says whether no cell of a one-column table's first lines goes on below, but `lines`."""
    opening = (line for line in first_lines if line[0] == '"' and line.count('"') % 2)
    return all(line.rstrip() in (lines[0].rstrip(), lines[-1].rstrip()) for line in opening)


def _split(line: str, delimiter: str, width: int, place: int) -> list[str]:
    """Splits a line into `width` cells, and gives any further delimiters to the one at `place`."""
    *before, rest = line.split(delimiter, place)
    return [*before, *rest.rsplit(delimiter, width - place - 1)]


def _is_like(model: list[str], line: str, delimiter: str, place: int) -> bool:
    """Says whether a line has the cells of the row `model`, whose text is at `place`."""
    cells = _split(line, delimiter, len(model), place)
    if _THOUSANDS.sub("", line).count(delimiter) + 1 < len(model):
        return False
    is_spaced = any(cell.startswith(" ") for cell in cells[1:])
    if is_spaced and not any(cell.startswith(" ") for cell in model[1:]):
        return False
    pairs = [pair for at, pair in enumerate(zip(model, cells, strict=True)) if at != place]
    if any(_is_code(ours) and _is_code(theirs) for ours, theirs in pairs):
        return True
    # Words are a weak sign, since a wrapped line may well end in a comma.
    return not is_spaced and all(cell.strip() for cell in cells) and all(map(_are_words, pairs))


def _are_words(pair: tuple[str, str]) -> bool:
    """Says whether both cells are words of about one length, such as names or labels."""
    ours, theirs = pair
    return not any(map(_is_code, pair)) and len(theirs.split()) <= 2 * len(ours.split()) + 1


def _is_code(cell: str) -> bool:
    """Takes a number, an id or a date with its time for a code."""
    words = cell.split()
    return 0 < len(words) <= 2 and all(any(map(str.isdigit, word)) for word in words)
