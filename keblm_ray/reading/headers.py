"""Where a table begins, and what separates its cells. Every guess about that is in this file."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, takewhile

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
_ID_FIRST = ["concept_id", "name"]
_CODE_SYSTEM = re.compile(r"[A-Za-z]{3,}[-_ ]?\d+\w*")
"""Such as CPT4, which a gene's symbol also resembles."""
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
    """For rows of at least that many cells. The columns are called 1, 2 and so on."""
    grid, *equals = _best_splits(file, columns, keys)
    if equals:
        raise file.error("splits as well at either of two separators. Give the key delimiter")
    titles = [str(at) for at in range(1, _usual_length(grid, columns)[0] + 1)]
    if keys.header:
        return Sheet(grid, _title_lines(grid, min(2, columns)) + 1, titles)
    # A title has no separator. But in a workbook, neither has a row whose other cells are empty.
    has_title = keys.header is None and isinstance(grid, Delimited)
    rows = takewhile(lambda row: has_title and len(row) < min(2, columns), grid.first_rows)
    return Sheet(grid, len(list(rows)), titles)


def of_ids_and_names(file: InputFile) -> Sheet:
    """Two columns, as `concept_id` and `name`. The id is first, unless a header says otherwise."""
    grid, pairs = _two_columns(file)
    for place, (number, cells) in enumerate(pairs[:3]):  # A title may have two cells too.
        below = [cells for _, cells in pairs[place + 1 :]]
        for id, order in enumerate((_ID_FIRST, _ID_FIRST[::-1])):
            if _is_header(cells[id], cells[1 - id], [row[id] for row in below]):
                return Sheet(grid, number, order)
    sheet = Sheet(grid, _title_lines(grid, 2), _ID_FIRST)
    if stands_out(sheet, 0):
        raise sheet.error(sheet.line + 1, f"this may be a header or a row. {_HOW}")
    if sum(is_code(second) - is_code(first) for _, (first, second) in pairs) > len(pairs) / 2:
        raise file.error(f"seems to have its names first and its ids second. {_HOW}")
    return sheet


def stands_out(sheet: Sheet, place: int) -> bool:
    """Whether the first row has a word where those below have codes, as a header would."""
    cells = (row[place].strip() for row in sheet.grid.first_rows[sheet.line :] if row[place:])
    first, *others = list(filter(None, cells)) or [""]
    if _CODE_SYSTEM.fullmatch(first):
        numbers = [cell for cell in others if is_code(cell) and sum(map(str.isalpha, cell)) < 2]
        return len(numbers) > len(others) / 2
    return bool(others) and not is_code(first) and all(map(is_code, others))


def is_code(cell: str) -> bool:
    return any(map(str.isdigit, cell)) and " " not in cell.strip()


def _two_columns(file: InputFile) -> tuple[Grid, list[tuple[int, list[str]]]]:
    """With those of its first rows that have two cells, and their numbers."""
    with suppress(NoHeader):
        grid = _best_splits(file, 2, NO_KEYS)[0]
        rows = [(at, row) for at, row in enumerate(grid.first_rows, start=1) if any(row)]
        pairs = [
            (at, [x.strip() for x in row[:2]])
            for at, row in rows
            if _width(row) == _filled(row) == 2
        ]
        if 2 * sum(not _FIXED_WIDTH.match(cells[0]) for _, cells in pairs) >= max(1, len(rows)):
            return grid, pairs
    raise file.error(f"has neither two columns, nor a header with concept_id and name. {_HOW}")


def _is_header(id: str, name: str, ids_below: list[str]) -> bool:
    """A heading may be a name too: "Full code" above no codes, or "Title" beside a usual id."""
    if _ID_HEADING.fullmatch(id) and 2 * sum(map(is_code, ids_below)) > len(ids_below):
        return True
    shapes = [re.sub(r"\d+", "0", each) for each in (id, *ids_below)]
    return bool(_NAME_HEADING.fullmatch(name)) and not (is_code(id) and shapes[0] in shapes[1:])


def _best_splits(file: InputFile, columns: int, keys: TableKeys) -> list[Grid]:
    """Those that split the most rows alike: a tab alone, or else the earliest separator first."""
    grids = [grid for grid in _grids(file, keys) if _usual_length(grid, columns)[1]]
    if not grids:
        raise NoHeader(str(file.error(f"has no rows of {columns} cells or more")))
    _refuse_several(grids)
    most = max(_usual_length(grid, columns)[1] for grid in grids)
    best = [grid for grid in grids if _usual_length(grid, columns)[1] == most]
    tabs = [grid for grid in best if isinstance(grid, Delimited) and grid.delimiter == "\t"]
    best.sort(key=lambda grid: sum(len(row[0]) for row in grid.first_rows if row))
    return [*tabs] or best


def _title_lines(grid: Grid, cells: int) -> int:
    """Those above the first row that fills so many cells."""
    return len(list(takewhile(lambda row: _width(row) < cells, grid.first_rows)))


def _of_one_column(found: list[Sheet], column: str) -> Sheet:
    """One word is weak evidence: a title, or a cell of a row, may equal the column's name."""

    def is_table(sheet: Sheet) -> bool:
        below = [len(row) > 1 for row in sheet.grid.first_rows[sheet.line :] if any(row)]
        is_first = sheet.line == found[0].line
        return _filled(sheet.titles) > 1 and (is_first or 2 * sum(below) > len(below))

    sheet = next(filter(is_table, found), found[0])
    width = _filled(sheet.titles)
    above = list(map(_filled, sheet.grid.first_rows[: sheet.line - 1]))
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


def _usual_length(grid: Grid, least: int) -> tuple[int, int]:
    """The most common among its first rows, and how many of them have it."""
    lengths = Counter(len(row) for row in grid.first_rows if len(row) >= least and any(row))
    if isinstance(grid, Worksheet):  # Its rows end at their last cell.
        return max(lengths, default=0), lengths.total()
    return max(lengths.items(), key=lambda each: (each[1], -each[0]), default=(0, 0))


def _width(row: list[str]) -> int:
    """Up to its last cell that is not empty."""
    return max((at for at, cell in enumerate(row, start=1) if cell.strip()), default=0)


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
