"""Finding the header of a table of which we know only one or two columns."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from keblm_ray.sources.delimited import MAX_PREAMBLE, NoHeader, Sheet, split_line
from keblm_ray.sources.files import line_error, read_lines
from keblm_ray.sources.records import Records, open_records
from keblm_ray.store import Location

log = logging.getLogger(__name__)


def open_table(file: Location, columns: Sequence[str]) -> Records:
    """One word is weak evidence: a title or a cell of a row may equal the column's name."""
    sheet = open_records(file, columns, lists=())
    if not isinstance(sheet, Sheet):
        return sheet
    lines = list(islice(read_lines(file), MAX_PREAMBLE))
    if _filled(sheet.titles) == 1:
        with suppress(NoHeader):
            wider = Sheet.with_columns(file, columns, after=sheet.line)
            below = [wider.delimiter in line for line in lines[wider.line :] if line.strip()]
            if _filled(wider.titles) > 1 and 2 * sum(below) > len(below):
                sheet = wider
    width = _filled(sheet.titles)
    above = [_filled(split_line(line, sheet.delimiter)) for line in lines[: sheet.line - 1]]
    # A title with a comma in it has two cells.
    wide_titles = 1 if width == 2 else 0
    if width > 1 and sum(cells >= width for cells in above) > wide_titles:
        problem = f"{columns[0]} is in this row, and not in the header above it"
        raise line_error(file, sheet.line, problem)
    if any(above):
        log.warning(f"{file}: the header is line {sheet.line}. What is above it is left out.")
    return sheet


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
