"""Excel's `.xlsx`, with every cell as text."""

import datetime
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any, Self

from keblm_ray.errors import InputError
from keblm_ray.reading.files import InputFile

WORKBOOKS = (".xlsx", ".xlsm")
MAX_ROWS, MAX_CELL = 1_048_576, 32_767
_EXACT = 10**15
"""A spreadsheet keeps 15 digits of a number."""
_PADDED = re.compile(r'(?:"([^"]*)")?(0+)(?:\.(0+))?')
_ESCAPED = re.compile(r"_x(00[01][\dA-F])_", re.IGNORECASE)
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f]")


class Typed(str):
    """The text of a number or a date, which is written to a workbook as one again."""

    value: object
    number_format: str

    @classmethod
    def of(cls, text: str, value: object, number_format: str = "General") -> Self:
        typed = cls(text)
        typed.value, typed.number_format = value, number_format
        return typed


@dataclass(frozen=True)
class Worksheet:
    file: InputFile
    title: str
    is_hidden: bool
    first_rows: list[list[str]]

    unit = "row"

    def rows(
        self, after: int, width: int, prose: Collection[int], comments: bool, exact: bool
    ) -> Iterator[tuple[int, list[str]]]:
        """As `Delimited.rows`. A note beside the table belongs to no column, and is passed over."""
        with _opened(self.file) as workbook:
            rows = enumerate(_rows_of(workbook[self.title]), start=1)
            for number, cells in islice(rows, after, None):
                if not (comments and cells and cells[0].startswith("#")):
                    own = cells if exact else cells[:width]
                    yield number, own + [""] * (width - len(own))


def worksheets(file: InputFile, first_rows: int) -> list[Worksheet]:
    with _opened(file) as workbook:
        return [
            Worksheet(
                file,
                sheet.title,
                sheet.sheet_state != "visible",
                list(islice(_rows_of(sheet), first_rows)),
            )
            for sheet in workbook.worksheets
        ]


def write_workbook(rows: Iterable[Sequence[str]], stream: IO[bytes]) -> None:
    """Text is stored as text, so no cell becomes a formula."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def cell_of(text: str) -> object:
        if isinstance(text, Typed):
            cell = WriteOnlyCell(sheet, text.value)  # type: ignore[arg-type]
            cell.number_format = text.number_format
        else:
            cell = WriteOnlyCell(sheet, _UNWRITABLE.sub(lambda x: f"_x{ord(x[0]):04X}_", text))
            cell.data_type = "s"
        return cell if text else None

    for row in rows:
        sheet.append(list(map(cell_of, row)))
    workbook.save(stream)


@contextmanager
def _opened(file: InputFile) -> Iterator[Any]:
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
        raise file.error("cannot be read as a workbook: it is damaged, or not .xlsx") from None


def _rows_of(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs state too few, and openpyxl would stop there.
    for row in sheet.iter_rows():
        yield list(map(_text, row))


def _text(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, str):
        return _ESCAPED.sub(lambda code: chr(int(code[1], 16)), value or "")
    if isinstance(value, bool):
        text = str(value).upper()
    elif isinstance(value, int | float):
        text = _number(value, cell.number_format)
    elif isinstance(value, datetime.datetime) and value.time() == datetime.time():
        text = str(value.date())
    else:
        text = str(value)
    return Typed.of(text, value, cell.number_format)


def _number(value: float, number_format: str) -> str:
    """With the zeros that its format shows, as in 007, 250.10 or HP:0118, and never rounded."""
    if abs(value) >= _EXACT:
        return f"{value:.14E}"
    text, padded = f"{value:.15g}", _PADDED.fullmatch(number_format or "")
    if not padded or "e" in text:
        return text
    whole, _, fraction = text.partition(".")
    fraction = fraction.ljust(len(padded[3] or ""), "0")
    return (padded[1] or "") + whole.zfill(len(padded[2])) + (f".{fraction}" if fraction else "")
