"""Where a table begins, and what separates its cells. Every guess about that is in this file."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from keblm_ray.errors import InputError
from keblm_ray.reading.delimited import DELIMITERS, Delimited
from keblm_ray.reading.files import InputFile
from keblm_ray.reading.keys import TableKeys
from keblm_ray.reading.sheets import Grid, Sheet
from keblm_ray.reading.workbooks import WORKBOOKS, Worksheet, worksheets

log = logging.getLogger(__name__)

MAX_PREAMBLE = 100
"""Lines in which the header must appear, below any title and comments."""
NO_KEYS = TableKeys()
_ID_HEADING = re.compile(
    r"\D*(?:(?i:(?:\b|_)(?:concept_?)?(?:id|code|cui|identifier))|[a-z]I[Dd])"
    r"|(?i:icd[-_ ]?(?:9|1[01])[-_ ]?(?:cm|pcs)?[-_ ]?(?:code)?)"
)
_NAME_HEADING = re.compile(
    r"(?i)((preferred|concept|long|short)[ _]?)?(name|term|label|synonym|title|text|description)s?"
)
_FIXED_WIDTH = re.compile(r"\S*\d\S*( {2,}\S| [A-Z][a-z]+ \w)")
"""A code and a name, in what a comma further on has made one cell."""
_HOW = (
    "Name its columns with the key columns, as in columns.concept_id=code, or number them, as in "
    "columns.concept_id=1 with header=true or false"
)


class NoHeader(InputError):
    pass


def by_header(file: InputFile, *layouts: Sequence[str], keys: TableKeys = NO_KEYS) -> Sheet:
    """The header is the first line with all the columns of one of `layouts`."""
    rows, found, missing = _first_rows(_grids(file, keys)), [], list(layouts[0])
    for sheet in rows:
        lacking = min(([x for x in layout if not sheet.has(x)] for layout in layouts), key=len)
        missing = min(missing, lacking, key=len)
        if not lacking:
            found.append(sheet)
    if not found:
        problem = f"has no header with {', '.join(missing)} in its first {MAX_PREAMBLE} lines"
        raise NoHeader(str(file.error(problem)))
    _refuse_several([sheet.grid for sheet in found])
    return _of_one_column(found, layouts[0][0]) if len(layouts[0]) == 1 else found[0]


def by_position(file: InputFile, columns: int, keys: TableKeys = NO_KEYS) -> Sheet:
    """From the first row with at least that many cells. The columns are called 1, 2 and so on."""

    def evidence(grid: Grid) -> tuple[int, bool, int]:
        # Of two separators that split as many rows, a tab, or the earlier: text may hold the other.
        _, rows = _usual_width(grid, columns)
        is_tab = isinstance(grid, Delimited) and grid.delimiter == "\t"
        return rows, is_tab, -sum(len(row[0]) for row in grid.first_rows if row)

    grids = [grid for grid in _grids(file, keys) if _usual_width(grid, columns)[1]]
    if not grids:
        raise NoHeader(str(file.error(f"has no rows of {columns} cells or more")))
    _refuse_several(grids)
    grid = max(grids, key=evidence)
    width, _ = _usual_width(grid, columns)
    title = next(at for at, row in enumerate(grid.first_rows) if _width(row) >= min(2, columns))
    return Sheet(grid, title + bool(keys.header), [str(at) for at in range(1, width + 1)])


def of_ids_and_names(file: InputFile) -> Sheet:
    """Two columns, as `concept_id` and `name`. The id is first, unless a header says otherwise."""
    columns, sheet = ["concept_id", "name"], None
    with suppress(NoHeader):
        sheet = by_position(file, 2)
    rows = (
        [(at, row) for at, row in enumerate(sheet.grid.first_rows, 1) if any(row)] if sheet else []
    )
    pairs = [(at, [x.strip() for x in row]) for at, row in rows if _width(row) == _filled(row) == 2]
    if not sheet or 2 * len(pairs) < len(rows) or _FIXED_WIDTH.match(pairs[-1][1][0]):
        raise file.error(f"has neither two columns, nor a header with concept_id and name. {_HOW}")
    for place, (number, cells) in enumerate(pairs[:3]):  # A title may have two cells too.
        for id, order in enumerate((columns, columns[::-1])):
            codes = [is_code(below[id]) for _, below in pairs[place + 1 :]]
            heads_ids = _ID_HEADING.fullmatch(cells[id]) and 2 * sum(codes) > len(codes)
            is_row = is_code(cells[id]) and not stands_out(replace(sheet, line=number - 1), id)
            if heads_ids or (_NAME_HEADING.fullmatch(cells[1 - id]) and not is_row):
                return Sheet(sheet.grid, number, order)
    if stands_out(sheet, 0):
        raise sheet.error(sheet.line + 1, f"this may be a header or a row. {_HOW}")
    if sum(is_code(cells[1]) - is_code(cells[0]) for _, cells in pairs) > len(pairs) / 2:
        raise file.error(f"seems to have its names first and its ids second. {_HOW}")
    return replace(sheet, titles=columns)


def stands_out(sheet: Sheet, place: int) -> bool:
    """Whether the first row has a word where those below have codes, as a header would."""
    rows = (row for row in sheet.grid.first_rows[sheet.line :] if row[place:])
    first, *others = [row[place].strip() for row in rows if row[place].strip()] or [""]
    if not others or not all(map(is_code, others)):
        return False
    is_word = re.fullmatch(r"[^\W\d]{3}[^:]*", first)  # Such as ICD10.
    return not is_code(first) or bool(is_word and not any(x[:2].isalpha() for x in others))


def is_code(cell: str) -> bool:
    return any(map(str.isdigit, cell)) and " " not in cell.strip()


def _of_one_column(found: list[Sheet], column: str) -> Sheet:
    """One word is weak evidence: a title, or a cell of a row, may equal the column's name."""

    def is_table(sheet: Sheet) -> bool:
        below = [len(row) > 1 for row in sheet.grid.first_rows[sheet.line :] if any(row)]
        is_first = sheet.line == found[0].line
        return _filled(sheet.titles) > 1 and (is_first or 2 * sum(below) > len(below))

    sheet = next(filter(is_table, found), found[0])
    width, above = (
        _filled(sheet.titles),
        list(map(_filled, sheet.grid.first_rows[: sheet.line - 1])),
    )
    titles_as_wide = 1 if width == 2 else 0  # A title with a comma in it has two cells.
    if width > 1 and sum(cells >= width for cells in above) > titles_as_wide:
        raise sheet.error(sheet.line, f"{column} is in this row, and not in the header above it")
    if any(above):
        log.warning(f"{sheet.file}: the header is line {sheet.line}. What is above is left out.")
    return sheet


def _grids(file: InputFile, keys: TableKeys) -> Sequence[Grid]:
    """A workbook's sheets, or a text as each separator would split it."""
    if file.suffix not in WORKBOOKS:
        lines = list(islice(file.lines(), MAX_PREAMBLE))
        return [Delimited(file, each, keys.quoting, lines) for each in keys.delimiter or DELIMITERS]
    sheets = worksheets(file, MAX_PREAMBLE)
    if keys.sheet is None:
        return [sheet for sheet in sheets if not sheet.is_hidden]
    if named := [sheet for sheet in sheets if sheet.title.casefold() == keys.sheet.casefold()]:
        return named
    raise file.error(f"has no sheet {keys.sheet}. It has {', '.join(x.title for x in sheets)}")


def _first_rows(grids: Sequence[Grid]) -> Iterator[Sheet]:
    """Each as if it were the header: from the top, and of one line the finest split first."""
    for at in range(MAX_PREAMBLE):
        ways = [Sheet(grid, at + 1, grid.first_rows[at]) for grid in grids if grid.first_rows[at:]]
        yield from sorted(ways, key=lambda way: -len(way.titles))


def _refuse_several(grids: Sequence[Grid]) -> None:
    titles = list(dict.fromkeys(grid.title for grid in grids if isinstance(grid, Worksheet)))
    if len(titles) > 1:
        how = "Choose one with the key sheet, or with --sheet for --csv"
        raise grids[0].file.error(f"has the columns in the sheets {', '.join(titles)}. {how}")


def _usual_width(grid: Grid, least: int) -> tuple[int, int]:
    """The most common among its first rows, and how many of them have it."""
    widths = [_width(row) for row in grid.first_rows if _width(row) >= least]
    if isinstance(grid, Worksheet):
        return max(widths, default=0), len(widths)
    lengths = Counter(len(row) for row in grid.first_rows if _width(row) >= least)
    length, rows = max(lengths.items(), key=lambda each: (each[1], -each[0]), default=(0, 0))
    return length, rows


def _width(row: list[str]) -> int:
    """Up to its last cell that is not empty."""
    return max((at for at, cell in enumerate(row, start=1) if cell.strip()), default=0)


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
