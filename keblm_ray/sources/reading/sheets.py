"""Reads the rows below a header, from delimited text or from a workbook. Every cell is text."""

import csv
import re
from array import array
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice

from keblm_ray.errors import InputError
from keblm_ray.sources.reading.files import MAX_COLUMNS, MAX_LINE, MAX_ROW, InputFile
from keblm_ray.sources.reading.folders import warn_once
from keblm_ray.sources.reading.stray_quotes import (
    hides_rows,
    hides_rows_of_one_cell,
    is_only_long_cell,
)
from keblm_ray.sources.reading.workbooks import UnsavedFormula, Worksheet, cell_name

Row = tuple[int, list[str]]
"""A row has the number of its first line, and its cells."""

WORKBOOKS = (".xlsx", ".xlsm")
ROUNDED_ID = r"^\d([.,]\d+)?[Ee]\+(1[1-9]|[2-9]\d)$"
"""A spreadsheet writes a number of twelve digits or more this way, and the digits are lost."""
ROUNDED_ID_ADVICE = "Go back to the original file, and import that column as text"
_QUOTING_ADVICE = (
    "Put a cell with a quotation mark in quotes, and double the mark. In a source or a task, "
    "the key quoting: false reads all marks as text"
)


@lru_cache(maxsize=1024)
def normalize_title(title: str) -> str:
    """Returns the same text for `hpo_id`, `HPO ID` and `#HPO_ID`, which are one column."""
    return re.sub(r"[\W_]", "", title).casefold()


@dataclass(frozen=True)
class DelimitedText:
    """Reads a file with a separator between its cells, which may be quoted as in a spreadsheet."""

    file: InputFile
    delimiter: str
    quoting: bool
    first_lines: list[str]

    unit = "line"

    @cached_property
    def first_rows(self) -> list[list[str]]:
        """Splits each of the first lines alone, since a title may have a stray quotation mark."""
        rows = (next(self._reader(iter([line]), trim=True), []) for line in self.first_lines)
        return [cells[: MAX_COLUMNS + 1] for cells in rows]

    def rows(
        self, after: int, width: int, prose: Collection[int], comments: bool, exact: bool
    ) -> Iterator[Row]:
        """Yields the rows below line `after`.

        A row should have `width` cells, and those at the places `prose` may hold paragraphs. With
        `exact`, cells keep their line endings, and their spaces unless the header too has them.
        """
        source = islice(self.file.lines(newline="" if exact else None), after, None)
        trim = not exact or f"{self.delimiter} " in self.first_lines[after - 1]
        number, row_lines, put_back = after + 1, list[str](), deque[str]()

        def lines() -> Iterator[str]:
            length = 0
            while line := put_back.popleft() if put_back else next(source, ""):
                length = length + len(line) if row_lines else len(line)
                if length > MAX_ROW:
                    raise self.file.line_error(number, f"this row has over {MAX_ROW:,} characters")
                is_comment = comments and not row_lines and line.lstrip('"')[:1] == "#"
                row_lines.append(line)
                yield "\n" if is_comment else line

        reader, has_long_cell = self._reader(lines(), trim, strict=True), False
        while True:
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if self.delimiter != "\t":
                    problem = f"cannot split the row, check its quotes: {error}"
                    raise self._error(number, problem) from None
                cells = None
            # Published files with tabs, such as MeSH's, have no quoting, and have cells such as
            # `"Big" kidney`. A quotation mark that opens no cell is therefore text.
            if cells is None or (len(cells) != width and self._is_unquoted(row_lines[0], width)):
                cells = row_lines[0].rstrip("\r\n").split("\t")
                put_back.extendleft(reversed(row_lines[1:]))
                del row_lines[1:]
                reader = self._reader(lines(), trim, strict=True)
            last = number + len(row_lines) - 1
            if last > number and self._hides_rows(cells, row_lines, width, prose):
                problem = f"a quotation mark is not closed here, and takes in rows to line {last}"
                raise self._error(number, problem)
            if last > number and width == 1 and not has_long_cell:
                has_long_cell = True
                if is_only_long_cell(row_lines, self.first_lines):
                    warn_once(f"{self.file}: lines {number} to {last} are quoted, so are one text.")
            yield number, cells
            number += len(row_lines)
            row_lines.clear()

    def _is_unquoted(self, line: str, width: int) -> bool:
        return self.delimiter == "\t" and '"' in line and line.count("\t") + 1 == width

    def _hides_rows(
        self, cells: list[str], lines: list[str], width: int, prose: Collection[int]
    ) -> bool:
        if width == 1:
            return hides_rows_of_one_cell(lines, self.first_lines, 0 in prose)
        return hides_rows(cells, lines, self.delimiter, width, prose)

    def _error(self, number: int, problem: str) -> InputError:
        return self.file.line_error(number, f"{problem}. {_QUOTING_ADVICE}")

    def _reader(
        self, lines: Iterator[str], trim: bool, strict: bool = False
    ) -> Iterator[list[str]]:
        csv.field_size_limit(MAX_LINE)
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
            skipinitialspace=trim,
            strict=strict,
        )


Grid = DelimitedText | Worksheet


@dataclass
class Sheet:
    """Reads a grid whose header has been found."""

    grid: Grid
    line: int
    """The header is on this line, and the rows are below it."""
    titles: list[str]
    """Titles are the header's cells as the file spells them, or the columns' positions."""

    @property
    def file(self) -> InputFile:
        return self.grid.file

    @cached_property
    def header(self) -> list[str]:
        return list(map(normalize_title, self.titles))

    def has(self, *columns: str) -> bool:
        return all(normalize_title(column) in self.header for column in columns)

    def place(self, column: str) -> int:
        if len(self.titles) > MAX_COLUMNS:
            raise self.error(self.line, f"a table has at most {MAX_COLUMNS:,} columns")
        if self.header.count(normalize_title(column)) > 1:
            raise self.error(self.line, f"two columns are called {column}")
        return self.header.index(normalize_title(column))

    def error(self, number: int, problem: str) -> InputError:
        return self.file.line_error(number, problem, self.grid.unit)

    def rows(
        self, columns: Sequence[str], prose: Collection[str] = (), comments: bool = False
    ) -> Iterator[Row]:
        """Yields the trimmed cells under `columns`. Those of an absent column are empty.

        Only with `comments` is a line that starts with # not a row. Only the cells of `prose` keep
        their line breaks. The header may come again, as it does in files that were joined.
        """
        places = [self.place(column) if self.has(column) else -1 for column in columns]
        present = [place for place in places if place >= 0]
        prose_places = [self.place(column) for column in prose if self.has(column)]
        on_one_line = [index for index, place in enumerate(places) if place not in prose_places]
        width = 1 + max(place for place, column in enumerate(self.header) if column)
        rows = self.grid.rows(self.line, len(self.titles), prose_places, comments, exact=False)
        for number, cells in self._refuse_shifted(rows, width):
            if not any(map(str.strip, cells)) or cells == self.titles:
                continue
            if len(cells) < width:
                raise self._width_error(number, len(cells), width)
            self._refuse_formulas(number, cells, present)
            cells.append("")
            wanted = [cells[place].strip() for place in places]
            for index in on_one_line:
                if "\n" in wanted[index]:
                    wanted[index] = " ".join(wanted[index].split())
            yield number, wanted

    def whole_rows(self, names: Collection[int] = ()) -> Iterator[Row]:
        """Yields a cell for each title, as it is stored. An empty row is a row too.

        The cells at the places `names` are no prose, and a row that has anything must have them.
        """
        width = len(self.titles)
        for number, cells in self._stored_rows(names, names):
            self._refuse_formulas(number, cells, range(width))
            yield number, cells[:width] + [""] * (width - len(cells))

    def raw_rows(self, columns: Sequence[str], any_type: Collection[str] = ()) -> Iterator[Row]:
        """Yields the cells under `columns` as they are stored, even those of a row that is empty.

        With several columns, an empty line is no row. Nor is the header of a joined file, or an
        empty row below the last that is filled.
        """
        places, width = list(map(self.place, columns)), len(self.titles)
        empty_rows = array("q")
        for number, cells in self._stored_rows(places):
            if width > 1 and not any(map(str.strip, cells)):
                empty_rows.extend([number] if len(cells) > 1 else [])
            elif width == 1 or cells != self.titles:
                yield from ((line, [""] * len(places)) for line in empty_rows)
                del empty_rows[:]
                self._refuse_formulas(number, cells, places)
                yield number, [cells[place] if cells else "" for place in places]

    def _stored_rows(self, needed: Collection[int], names: Collection[int] = ()) -> Iterator[Row]:
        """Refuses a row that ends before a needed cell, as the rest of an unquoted note does."""
        width, least = len(self.titles), max(needed, default=0) + 1
        prose = set(range(width)).difference(names)
        rows = self.grid.rows(self.line, width, prose, comments=False, exact=True)
        for number, cells in self._refuse_shifted(rows, width):
            if len(cells) < least and any(map(str.strip, cells)):
                raise self._width_error(number, len(cells), width)
            yield number, cells

    def _refuse_formulas(self, number: int, cells: list[str], places: Iterable[int]) -> None:
        for place in places if isinstance(self.grid, Worksheet) else ():
            if isinstance(cells[place], UnsavedFormula):
                problem = f"cell {cell_name(place, number)} has a formula without a saved value"
                raise self.error(number, f"{problem}. Open the file in a spreadsheet, and save it")

    def _refuse_shifted(self, rows: Iterator[Row], width: int) -> Iterator[Row]:
        """Passes the rows on, and refuses one whose cells a stray separator has shifted.

        If its last cell was empty, only its length shows it: some programs end every row with a
        separator, but none ends only some. With two columns, nothing can have moved that way.
        """
        first, can_shift = None, width > 2 and isinstance(self.grid, DelimitedText)
        for number, cells in rows:
            if len(cells) > width and any(map(str.strip, cells[width:])):
                raise self._width_error(number, len(cells), width)
            if can_shift and any(cells) and cells != self.titles:
                length = max(len(cells), len(self.titles))
                first = first or (length, number)
                if length != first[0]:
                    longer, line = max(first, (length, number))
                    raise self._width_error(line, longer, len(self.titles))
            yield number, cells

    def _width_error(self, number: int, cells: int, width: int) -> InputError:
        others = "other rows have" if self.titles[0] == "1" else "header has"
        return self.error(number, f"{cells} cells, but the {others} {width}")
