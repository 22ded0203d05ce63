"""Reads and writes Excel's `.xlsx`.

Every cell is text. A formula gives its saved value, a number keeps the zeros that its format shows,
and cells that are merged downwards each have the value of the first.
"""

import datetime
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import repeat, takewhile
from typing import IO, Any, Self

from keblm_ray.errors import InputError
from keblm_ray.sources.reading.files import MAX_COLUMNS, MAX_LINE, InputFile

MAX_WORKBOOK_ROWS, MAX_WORKBOOK_CELL = 1_048_576, 32_767
SMALL_WORKBOOK = 8 << 20
"""Up to so many bytes of XML, a workbook may be packed as tightly as it likes."""
_ZERO_PADDED = re.compile(r'(?:"([^"]*)")?(0+)(?:\.(0+))?')
_ESCAPED = re.compile(r"_x(00[01][\dA-F])_", re.IGNORECASE)
_CONTROL, _NONCHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f]"), re.compile("[\ufffe\uffff]")
_MERGED = re.compile(rb"""mergeCell ref=["']([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})["']""")
_RECALCULATES = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")

SparseRow = tuple[int, dict[int, str]]
"""A row has its number, and its filled cells by their places from 0."""


class TypedCell(str):
    """Holds the text of a number or a date, which is written to a workbook as one again."""

    value: object
    number_format: str

    @classmethod
    def of(cls, text: str, value: object, number_format: str = "General") -> Self:
        cell = cls(text)
        cell.value, cell.number_format = value, number_format
        return cell


class UnsavedFormula(str):
    """Stands for a formula that a program wrote, and that no spreadsheet has calculated since."""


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
        def start_of(tab: Any) -> list[list[str]]:
            rows = takewhile(lambda row: row[0] <= first_rows, _stored_rows(file, tab))
            return [_dense(cells) for _, cells in _without_gaps(rows)]

        with _open_workbook(file) as workbook:
            tabs = workbook.worksheets
            return [
                cls(file, tab.title, tab.sheet_state != "visible", start_of(tab)) for tab in tabs
            ]

    def rows(
        self, after: int, width: int, prose: Collection[int], comments: bool, exact: bool
    ) -> Iterator[tuple[int, list[str]]]:
        """Yields the rows below row `after`, up to the last that has anything in it."""
        with _open_workbook(self.file) as workbook:
            tab = workbook[self.title]
            merged, above = _merged_downwards(tab, after), dict[int, tuple[int, str]]()
            for number, cells in _without_gaps(_stored_rows(self.file, tab)):
                above = {place: kept for place, kept in above.items() if number <= kept[0]}
                cells = {place: text for place, (_, text) in above.items()} | cells
                for place, last in merged.get(number, {}).items():
                    above[place] = last, cells.get(place, "")
                if number > after and not (comments and cells.get(0, "").startswith("#")):
                    yield number, _dense(cells, width, keeps_more=exact)


def cell_name(place: int, number: int) -> str:
    from openpyxl.utils import get_column_letter

    return f"{get_column_letter(place + 1)}{number}"


def write_workbook(rows: Iterable[Sequence[str]], stream: IO[bytes]) -> None:
    """Writes one sheet. Text is stored as text, so no cell becomes a formula."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def to_cell(text: str, place: int, number: int) -> object:
        if found := _NONCHARACTER.search(text):
            raise InputError(
                f"--out: cell {cell_name(place, number)} would have the character "
                f"U+{ord(found[0]):X}, which no workbook can hold. Remove it, or write CSV."
            )
        if isinstance(text, TypedCell):
            cell = WriteOnlyCell(sheet, text.value)  # type: ignore[arg-type]
            cell.number_format = text.number_format
        else:
            escaped = _CONTROL.sub(lambda control: f"_x{ord(control[0]):04X}_", text)
            cell = WriteOnlyCell(sheet, escaped)
            cell.data_type = "s"
        return cell if text else None

    with closing(sheet):  # After an error, its open XML would raise another when it is collected.
        for number, row in enumerate(rows, start=1):
            sheet.append([to_cell(text, place, number) for place, text in enumerate(row)])
    workbook.save(stream)


@contextmanager
def _open_workbook(file: InputFile) -> Iterator[Any]:
    from openpyxl import load_workbook  # It is slow to import, and few inputs are workbooks.

    # openpyxl warns of each feature that it could not write back.
    warnings.filterwarnings("ignore", module="openpyxl")
    try:
        with file.open_seekable() as stream:
            with zipfile.ZipFile(stream) as archive:  # No entry yields more than it states.
                size = sum(entry.file_size for entry in archive.infolist())
            file.check_unpacked(size, SMALL_WORKBOOK)
            options = {"read_only": True, "data_only": True, "keep_links": False}
            with closing(load_workbook(stream, **options)) as workbook:
                yield workbook
    except InputError:
        raise
    except Exception:  # Damage shows as any of a dozen errors, some of which quote a cell.
        problem = "cannot be read as a workbook: it is damaged, has a password, or is not .xlsx"
        raise file.error(problem) from None


def _stored_rows(file: InputFile, tab: Any) -> Iterator[SparseRow]:
    """Yields the rows that the sheet stores, and refuses what lies beyond a limit."""
    for number, cells in _parse(tab):
        if number > MAX_WORKBOOK_ROWS:
            raise file.line_error(number, f"a sheet has at most {MAX_WORKBOOK_ROWS:,} rows", "row")
        for place, text in cells.items():
            if place >= MAX_COLUMNS:
                raise file.line_error(number, f"a sheet has at most {MAX_COLUMNS:,} columns", "row")
            if len(text) > MAX_LINE:
                problem = f"cell {cell_name(place, number)} has over {MAX_LINE:,} characters"
                raise file.line_error(number, problem, "row")
        yield number, cells


def _parse(tab: Any) -> Iterator[SparseRow]:
    """Uses the private parser of openpyxl 3.1.

    Its public rows have an object for every gap before a far cell, and do not tell a formula
    without a value from an empty cell.
    """
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    book = tab.parent
    # XlsxWriter, and so pandas, saves 0 for each formula, and asks for them to be calculated.
    settings = (name for name in book._archive.namelist() if name.endswith("/workbook.xml"))
    is_stale = any(_RECALCULATES.search(book._archive.read(name)) for name in settings)

    class Parser(WorkSheetParser):
        def parse_cell(self, element: Any) -> Any:
            cell = ReadOnlyCell(tab, **super().parse_cell(element))
            is_empty = cell.value is None and element.get("t") != "str"  # That is the result "".
            may_lack_value = is_empty or (is_stale and cell.value == 0)
            if may_lack_value and element.find(FORMULA_TAG) is not None:
                return cell.column - 1, UnsavedFormula("=")
            return cell.column - 1, _cell_text(cell)

    with tab._get_source() as source:
        formats = book._date_formats, book._timedelta_formats
        parser: Any = Parser(source, tab._shared_strings, True, book.epoch, *formats)
        for number, cells in parser.parse():
            yield number, {place: text for place, text in cells if text}


def _without_gaps(rows: Iterable[SparseRow]) -> Iterator[SparseRow]:
    """Yields every row up to the last that is filled, since formats often reach far below it."""
    last = 0
    for number, cells in rows:
        if cells:
            yield from zip(range(last + 1, number), repeat({}))
            yield number, cells
            last = number


def _dense(cells: dict[int, str], width: int = 0, keeps_more: bool = True) -> list[str]:
    length = max(width, max(cells, default=-1) + 1) if keeps_more else width
    return [cells.get(place, "") for place in range(length)]


def _merged_downwards(tab: Any, after: int) -> dict[int, dict[int, int]]:
    """Returns the last row of each merged range below row `after`, by its first row and place.

    The ranges follow the rows in the XML, and searching its bytes is far quicker than parsing it.
    """
    from openpyxl.utils import range_boundaries

    merged, rest = dict[int, dict[int, int]](), b""
    with tab._get_source() as source:
        while block := source.read(1 << 20):
            for reference in _MERGED.findall(rest + block):
                bounds: Any = range_boundaries(reference.decode())
                column, first, _, last = bounds
                if after < first < last:
                    merged.setdefault(first, {})[column - 1] = last
            rest = block[-64:]
    return merged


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
