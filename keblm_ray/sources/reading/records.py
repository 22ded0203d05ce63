"""Opens a table of any kind by its columns: delimited text, a workbook, JSON or Parquet.

This module has the keys with which a user says how a table is laid out, and finds the separator
and the header where they do not say.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, takewhile
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from keblm_ray.config.settings import Settings
from keblm_ray.errors import InputError
from keblm_ray.sources.reading.files import MAX_ROW, InputFile
from keblm_ray.sources.reading.folders import warn_once
from keblm_ray.sources.reading.objects import JsonTable, ObjectTable, ParquetTable, as_cell
from keblm_ray.sources.reading.sheets import WORKBOOKS, DelimitedText, Grid, Sheet
from keblm_ray.sources.reading.workbooks import Worksheet

Records = Sheet | ObjectTable
Cells = dict[str, list[str]]
"""A row has the items of each cell, by the file's name for the column."""

MAX_PREAMBLE = 100
"""The header must appear within this many lines, below any title and comments."""
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *JSON_SUFFIXES, *WORKBOOKS, ".xls", ".ods")
"""The last two are here only to be refused as tables, rather than read as lines of text."""
TABLE_NAMES = (r".*\.(csv|tsv|jsonl|ndjson|parquet)", r".*\.(xlsx|xlsm|json)")
"""Beside files of the first kinds, those of the second are often their originals or metadata."""
_DELIMITERS = "\t,;|"
_CODE_SYSTEM = re.compile(r"[A-Za-z]{3,}[-_ ]?\d+\w*")
"""A title such as CPT4 has this form, but so has a gene's symbol such as BRCA1."""


def known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name} is no encoding. Common ones are cp1252 and utf-16") from None
    return name.lower()


def _name_or_position(column: object) -> object:
    if not (type(column) is str and column) and not (type(column) is int and column > 0):
        raise ValueError("give a column's name, or its position, counting from 1")
    return column


def _one_or_several(columns: object) -> object:
    if isinstance(columns, list) and columns:
        return list(map(_name_or_position, columns))
    return _name_or_position(columns)


def _as_cells(values: object) -> list[str]:
    items = values if isinstance(values, list) else [values]
    if not items or any(isinstance(item, dict | list) for item in items):
        raise ValueError('give a value or a list of values. "" is an empty cell')
    return list(map(as_cell, items))


_Scalar = str | float | bool | None
TextOrNumber = Annotated[str, Field(coerce_numbers_to_str=True)]
Encoding = Annotated[str, AfterValidator(known_encoding)]
Column = Annotated[str | int, BeforeValidator(_name_or_position)]
Columns = Annotated[str | int | list[str | int], BeforeValidator(_one_or_several)]
Values = Annotated[
    list[str], BeforeValidator(_as_cells, json_schema_input_type=_Scalar | list[_Scalar])
]


class TableKeys(Settings):
    """These keys say how a user's table is laid out, in a source or in a task."""

    where: dict[TextOrNumber, Values] = Field(default={})
    """Keep only the rows with these values in the files' columns, in any letter case:
    `{active: 1, invalid_reason: "", domain: [Drug, Device]}`."""
    unless: dict[TextOrNumber, Values] = Field(default={})
    """Leave out the rows with any of these values: `{status: retired}`."""
    header: bool | None = None
    """Whether there is a header to pass over, where `columns` are positions."""
    delimiter: Literal["\t", ",", ";", "|"] | None = None
    """The separator of cells. By default it is the one that splits the header or the first rows."""
    quoting: bool = True
    """With `false`, a quotation mark is a character like any other."""
    sheet: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The sheet of a workbook, if several have the columns or it is hidden."""
    root: str | None = None
    """The field of a JSON object that holds the list of rows."""

    @property
    def filter_columns(self) -> list[str]:
        return list(dict.fromkeys([*self.where, *self.unless]))

    def row_filter(self) -> Callable[[Cells], bool]:
        """Returns a function that says whether a row is kept. A row need not have every column."""
        rules = [
            (column, {_comparable(value) for value in values}, is_wanted)
            for filters, is_wanted in ((self.where, True), (self.unless, False))
            for column, values in filters.items()
        ]
        return lambda row: all(
            any(_comparable(item) in values for item in row[column] or [""]) == is_wanted
            for column, values, is_wanted in rules
            if column in row
        )


NO_KEYS = TableKeys()


class NoHeaderError(InputError):
    """The first lines of a file do not have the columns that were asked for."""


def open_records(
    file: InputFile,
    *layouts: Sequence[str],
    optional: Collection[str] = (),
    keys: TableKeys = NO_KEYS,
    positions: Sequence[int] = (),
) -> Records:
    """Opens a table that should have the columns of one of `layouts`, and may have `optional`.

    With `positions`, columns are called by their numbers, and those are the ones that are read.
    """
    if file.suffix in JSON_SUFFIXES:
        return JsonTable(file, dict.fromkeys(chain(optional, *layouts)), keys.root)
    if file.suffix == ".parquet":
        return ParquetTable(file)
    if positions:
        return _number_columns(file, positions, keys)
    return find_header(file, *layouts, keys=keys)


def column_positions(columns: Collection[str | int]) -> list[int]:
    """Returns the columns if they are all positions, and nothing if they are all names."""
    positions = [column for column in columns if isinstance(column, int)]
    if 0 < len(positions) < len(columns):
        raise InputError("columns: give them all by name, or all by position.")
    return positions


def filtered_rows(
    records: Records,
    columns: Sequence[str],
    prose: Collection[str],
    keys: TableKeys,
    separators: Mapping[str, str] | None = None,
) -> Iterator[tuple[int, Cells | None]]:
    """Yields each row's number and cells, with None for a row that `where` or `unless` drops."""
    filters = list(filter(records.has, keys.filter_columns))
    names, is_kept = list(dict.fromkeys([*columns, *filters])), keys.row_filter()
    for number, cells in _filled_items(records, names, prose, set(filters).difference(columns)):
        row = dict(zip(names, cells, strict=True))
        for column, separator in (separators or {}).items():
            if column in row:
                row[column] = split_items(row[column], separator)
        yield number, row if not filters or is_kept(row) else None


def split_items(items: Iterable[str], separator: str) -> list[str]:
    return [part for item in items for part in map(str.strip, item.split(separator)) if part]


def _filled_items(
    records: Records, columns: list[str], prose: Collection[str], any_type: Collection[str]
) -> Iterator[tuple[int, list[list[str]]]]:
    if isinstance(records, Sheet):
        for number, cells in records.rows(columns, prose):
            yield number, [[cell] if cell else [] for cell in cells]
    else:
        for number, lists in records.items(columns, any_type):
            yield number, [[*filter(None, map(str.strip, items))] for items in lists]


def _comparable(cell: str) -> str:
    return cell.strip().casefold().removesuffix(".0")  # Beside empty cells, pandas writes 1.0.


def find_header(file: InputFile, *layouts: Sequence[str], keys: TableKeys = NO_KEYS) -> Sheet:
    """Returns the rows below the first line that has all the columns of one of `layouts`."""
    found, missing = [], list(layouts[0])
    for sheet in _possible_headers(_grids(file, keys)):
        absent = ([column for column in layout if not sheet.has(column)] for layout in layouts)
        if lacking := min(absent, key=len):
            missing = min(missing, lacking, key=len)
        else:
            found.append(sheet)
    if not found:
        problem = f"has no header with {', '.join(missing)} in its first {MAX_PREAMBLE} lines"
        raise NoHeaderError(str(file.error(problem)))
    _refuse_several_sheets([sheet.grid for sheet in found])
    return _header_of_one_column(found, layouts[0][0]) if len(layouts[0]) == 1 else found[0]


def best_grids(file: InputFile, width: int, keys: TableKeys = NO_KEYS) -> list[Grid]:
    """Returns the ways to split a file that give the most rows of one length, `width` or more.

    A tab is in no ordinary text, so it wins a tie.
    """
    grids = [grid for grid in _grids(file, keys) if _usual_length(grid, width)[1]]
    if not grids:
        raise NoHeaderError(str(file.error(f"has no rows of {width} cells or more")))
    _refuse_several_sheets(grids)
    most = max(_usual_length(grid, width)[1] for grid in grids)
    best = [grid for grid in grids if _usual_length(grid, width)[1] == most]
    return [grid for grid in best if getattr(grid, "delimiter", "") == "\t"] or best


def is_word_above_codes(cells: Iterable[str]) -> bool:
    """Returns whether the first of a column's cells stands out from the rest, as a title would."""
    first, *others = list(filter(None, map(str.strip, cells))) or [""]
    if _CODE_SYSTEM.fullmatch(first):
        numbers = [cell for cell in others if is_code(cell) and sum(map(str.isalpha, cell)) < 2]
        return len(numbers) > len(others) / 2
    return bool(others) and not is_code(first) and all(map(is_code, others))


def is_code(cell: str) -> bool:
    return any(map(str.isdigit, cell)) and " " not in cell.strip()


def count_title_lines(grid: Grid, width: int) -> int:
    """Counts the lines above the first that has something in column `width` or further right."""
    titles = takewhile(lambda row: not count_filled(row[width - 1 :]), grid.first_rows)
    return len(list(titles))


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _number_columns(file: InputFile, positions: Sequence[int], keys: TableKeys) -> Sheet:
    """Returns a sheet whose columns are called 1, 2 and so on."""
    width = max(positions)
    grid, *ties = best_grids(file, width, keys)
    if ties:
        raise file.error("splits as well at either of two separators. Give the key delimiter")
    line = 0
    if keys.header:
        line = count_title_lines(grid, min(2, width)) + 1
    elif keys.header is None and isinstance(grid, DelimitedText):
        # A title has no separator. In a workbook, neither has a row whose other cells are empty.
        line = len(list(takewhile(lambda row: len(row) < min(2, width), grid.first_rows)))
    sheet = Sheet(grid, line, [str(place + 1) for place in range(_usual_length(grid, width)[0])])
    rows = grid.first_rows[line:]
    columns = ([row[place - 1] for row in rows if len(row) >= place] for place in positions)
    if keys.header is not False and any(map(is_word_above_codes, columns)):
        if keys.header is None:
            problem = "this may be a header or a row. Say which with the key header: true or false"
            raise sheet.error(line + 1, problem)
        warn_once(f"{file}: line {line + 1} is read as a row, though it looks like a header.")
    return sheet


def _header_of_one_column(found: list[Sheet], column: str) -> Sheet:
    """Chooses among the lines that have `column`, which a title or a row's cell may equal too."""

    def heads_a_table(sheet: Sheet) -> bool:
        below = [len(row) > 1 for row in sheet.grid.first_rows[sheet.line :] if any(row)]
        is_first = sheet.line == found[0].line
        return count_filled(sheet.titles) > 1 and (is_first or 2 * sum(below) > len(below))

    sheet = next(filter(heads_a_table, found), found[0])
    width = count_filled(sheet.titles)
    above = list(map(count_filled, sheet.grid.first_rows[: sheet.line - 1]))
    titles_as_wide = 1 if width == 2 else 0  # A title with a comma in it has two cells.
    if width > 1 and sum(cells >= width for cells in above) > titles_as_wide:
        raise sheet.error(sheet.line, f"{column} is in this row, and not in the header above it")
    if any(above):
        warn_once(f"{sheet.file}: the header is line {sheet.line}. What is above is left out.")
    return sheet


def _grids(file: InputFile, keys: TableKeys) -> Sequence[Grid]:
    """Returns a workbook's sheets, or a text as each separator would split it."""
    if file.suffix not in WORKBOOKS:
        lines, delimiters = _first_lines(file), keys.delimiter or _DELIMITERS
        return [DelimitedText(file, delimiter, keys.quoting, lines) for delimiter in delimiters]
    tabs = Worksheet.all_in(file, MAX_PREAMBLE)
    if keys.sheet is None:
        return [tab for tab in tabs if not tab.is_hidden]
    if named := [tab for tab in tabs if tab.title.casefold() == keys.sheet.casefold()]:
        return named
    raise file.error(f"has no sheet {keys.sheet}. It has {', '.join(tab.title for tab in tabs)}")


def _first_lines(file: InputFile) -> list[str]:
    """Returns the lines that may hold the header, or fewer if they are very long."""
    lines = list[str]()
    for line in islice(file.lines(), MAX_PREAMBLE):
        lines.append(line)
        if sum(map(len, lines)) > MAX_ROW:
            break
    return lines


def _possible_headers(grids: Sequence[Grid]) -> Iterator[Sheet]:
    """Takes each line for the header: from the top, and of one line the finest split first."""
    for above in range(MAX_PREAMBLE):
        long_enough = (grid for grid in grids if above < len(grid.first_rows))
        sheets = (Sheet(grid, above + 1, grid.first_rows[above]) for grid in long_enough)
        yield from sorted(sheets, key=lambda sheet: -len(sheet.titles))


def _refuse_several_sheets(grids: Sequence[Grid]) -> None:
    titles = list(dict.fromkeys(grid.title for grid in grids if isinstance(grid, Worksheet)))
    if len(titles) > 1:
        advice = "Choose one with the key sheet, or with --sheet for --csv"
        raise grids[0].file.error(f"has the columns in the sheets {', '.join(titles)}. {advice}")


def _usual_length(grid: Grid, least: int) -> tuple[int, int]:
    """Returns the most common length among the first rows, and how many of them have it."""
    lengths = Counter(len(row) for row in grid.first_rows if len(row) >= least and any(row))
    if isinstance(grid, Worksheet):  # Its rows end at their last cell.
        return max(lengths, default=0), lengths.total()
    length = max(sorted(lengths), key=lengths.__getitem__, default=0)
    return length, lengths[length]
