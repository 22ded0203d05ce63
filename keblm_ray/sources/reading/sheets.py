"""Reads the rows below a header, from delimited text or from Excel's `.xlsx`.

Every cell is text. In a workbook, a formula gives its saved value, a number keeps the zeros that
its format shows, and a note beside the table is passed over.
"""

import csv
import datetime
import re
import warnings
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import IO, Any, Self

from keblm_ray.errors import InputError
from keblm_ray.sources.reading.files import MAX_LINE, InputFile

Row = tuple[int, list[str]]
"""A row has the number of its first line, and its cells."""

WORKBOOKS = (".xlsx", ".xlsm")
MAX_WORKBOOK_ROWS, MAX_WORKBOOK_CELL = 1_048_576, 32_767
ROUNDED_ID = r"^\d([.,]\d+)?[Ee]\+(1[1-9]|[2-9]\d)$"
"""A spreadsheet writes a number of twelve digits or more this way, and the digits are lost."""
ROUNDED_ID_ADVICE = "Go back to the original file, and import that column as text"
_ZERO_PADDED = re.compile(r'(?:"([^"]*)")?(0+)(?:\.(0+))?')
_ESCAPED = re.compile(r"_x(00[01][\dA-F])_", re.IGNORECASE)
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f]")
_QUOTING_ADVICE = "With format: table, the key quoting: false reads quotation marks as text"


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
        return [next(self._reader(iter([line]), trim=True), []) for line in self.first_lines]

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
            while line := put_back.popleft() if put_back else next(source, ""):
                is_comment = comments and not row_lines and line.lstrip('"')[:1] == "#"
                row_lines.append(line)
                yield "\n" if is_comment else line

        reader = self._reader(lines(), trim, strict=True)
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
            if len(row_lines) > 1 and self._hides_rows(cells, row_lines, width, prose):
                problem = "a quotation mark is not closed here, and the next line looks like a row"
                raise self._error(number, problem)
            yield number, cells
            number += len(row_lines)
            row_lines.clear()

    def _is_unquoted(self, line: str, width: int) -> bool:
        return self.delimiter == "\t" and '"' in line and line.count("\t") + 1 == width

    def _hides_rows(
        self, cells: list[str], lines: list[str], width: int, prose: Collection[int]
    ) -> bool:
        """Returns whether two stray quotation marks have made one cell of the rows between them."""
        is_prose = all(place in prose for place, cell in enumerate(cells) if "\n" in cell)
        if width == 1 or (is_prose and self.delimiter in ",;"):  # These are in sentences too.
            return False
        return {line.count(self.delimiter) + 1 for line in lines if line.strip()} == {width}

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


@dataclass(frozen=True)
class Worksheet:
    """Reads one sheet of a workbook, as `DelimitedText` reads a file."""

    file: InputFile
    title: str
    is_hidden: bool
    first_rows: list[list[str]]

    unit = "row"

    @classmethod
    def all_in(cls, file: InputFile, first_rows: int) -> list[Self]:
        with _open_workbook(file) as workbook:
            return [
                cls(file, tab.title, tab.sheet_state != "visible", list(_cells(tab, first_rows)))
                for tab in workbook.worksheets
            ]

    def rows(
        self, after: int, width: int, prose: Collection[int], comments: bool, exact: bool
    ) -> Iterator[Row]:
        with _open_workbook(self.file) as workbook:
            rows = enumerate(_cells(workbook[self.title]), start=1)
            for number, cells in islice(rows, after, None):
                if not (comments and cells and cells[0].startswith("#")):
                    cells = cells if exact else cells[:width]
                    yield number, cells + [""] * (width - len(cells))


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
        prose_places = [self.place(column) for column in prose if self.has(column)]
        on_one_line = [index for index, place in enumerate(places) if place not in prose_places]
        width = 1 + max(place for place, column in enumerate(self.header) if column)
        rows = self.grid.rows(self.line, len(self.titles), prose_places, comments, exact=False)
        for number, cells in self._refuse_shifted(rows, width):
            if not any(map(str.strip, cells)) or cells == self.titles:
                continue
            if len(cells) < width:
                raise self._width_error(number, len(cells), width)
            cells.append("")
            wanted = [cells[place].strip() for place in places]
            for index in on_one_line:
                if "\n" in wanted[index]:
                    wanted[index] = " ".join(wanted[index].split())
            yield number, wanted

    def whole_rows(self) -> Iterator[Row]:
        """Yields a cell for each title, as it is stored. An empty row is a row too."""
        width = len(self.titles)
        rows = self.grid.rows(self.line, width, range(width), comments=False, exact=True)
        for number, cells in self._refuse_shifted(rows, width):
            yield number, cells[:width] + [""] * (width - len(cells))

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


class TypedCell(str):
    """Holds the text of a number or a date, which is written to a workbook as one again."""

    value: object
    number_format: str

    @classmethod
    def of(cls, text: str, value: object, number_format: str = "General") -> Self:
        cell = cls(text)
        cell.value, cell.number_format = value, number_format
        return cell


def write_workbook(rows: Iterable[Sequence[str]], stream: IO[bytes]) -> None:
    """Writes one sheet. Text is stored as text, so no cell becomes a formula."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def to_cell(text: str) -> object:
        if isinstance(text, TypedCell):
            cell = WriteOnlyCell(sheet, text.value)  # type: ignore[arg-type]
            cell.number_format = text.number_format
        else:
            escaped = _UNWRITABLE.sub(lambda control: f"_x{ord(control[0]):04X}_", text)
            cell = WriteOnlyCell(sheet, escaped)
            cell.data_type = "s"
        return cell if text else None

    for row in rows:
        sheet.append(list(map(to_cell, row)))
    workbook.save(stream)


@contextmanager
def _open_workbook(file: InputFile) -> Iterator[Any]:
    from openpyxl import load_workbook  # It is slow to import, and few inputs are workbooks.

    # openpyxl warns of each feature that it could not write back.
    warnings.filterwarnings("ignore", module="openpyxl")
    try:
        with (
            file.open_seekable() as stream,
            closing(load_workbook(stream, read_only=True, data_only=True)) as workbook,
        ):
            yield workbook
    except InputError:
        raise
    except Exception:  # Damage shows as any of a dozen errors, some of which quote a cell.
        problem = "cannot be read as a workbook: it is damaged, has a password, or is not .xlsx"
        raise file.error(problem) from None


def _cells(tab: Any, max_rows: int | None = None) -> Iterator[list[str]]:
    tab.reset_dimensions()  # Some programs state too few, and openpyxl would stop there.
    return (list(map(_cell_text, row)) for row in islice(tab.iter_rows(), max_rows))


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, str):
        return _ESCAPED.sub(lambda code: chr(int(code[1], 16)), value or "")
    if isinstance(value, bool):
        text = str(value).upper()
    elif isinstance(value, int | float):
        text = _number_text(value, cell.number_format)
    elif isinstance(value, datetime.datetime) and value.time() == datetime.time():
        text = str(value.date())
    else:
        text = str(value)
    return TypedCell.of(text, value, cell.number_format)


def _number_text(value: float, number_format: str) -> str:
    """Keeps the zeros that the format shows, as in 007, 250.10 or HP:0118, and never rounds."""
    if abs(value) >= 10**15:  # A spreadsheet keeps 15 digits, so this one has lost some.
        return f"{value:.14E}"
    text, padded = f"{value:.15g}", _ZERO_PADDED.fullmatch(number_format or "")
    if not padded or "e" in text:
        return text
    whole, _, fraction = text.partition(".")
    fraction = fraction.ljust(len(padded[3] or ""), "0")
    return (padded[1] or "") + whole.zfill(len(padded[2])) + (f".{fraction}" if fraction else "")
