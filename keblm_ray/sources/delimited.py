"""Rows of a delimited file with known columns, also as a spreadsheet saves it."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from keblm_ray.errors import InputError
from keblm_ray.sources.lines import line_error, read_lines
from keblm_ray.storage import Location

DELIMITERS = "\t,;|"
MAX_PREAMBLE = 100
"""Lines in which the header must appear, below any title and comments."""


def read_rows(file: Location, columns: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and its cells under `columns`, in that order.

    The header is the first line that holds all of `columns`, and it shows the delimiter.
    """
    lines = read_lines(file)
    header_line, delimiter, header = _find_header(file, lines, columns)
    places = [header.index(_plain(column)) for column in columns]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = header_line + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and not cells[0].startswith("#"):
                if len(cells) <= max(places) or any(map(str.strip, cells[len(header) :])):
                    problem = f"{len(cells)} cells, but the header has {len(header)}"
                    raise line_error(file, number, problem)
                row = [cells[place].strip() for place in places]
                if any("\n" in cell for cell in row):
                    raise line_error(file, number, "a quotation mark is not closed on this line")
                yield number, row
            number = header_line + reader.line_num + 1
    except csv.Error as error:
        raise line_error(file, number, f"cannot split the row, check its quotes: {error}") from None


def _find_header(
    file: Location, lines: Iterator[str], columns: Sequence[str]
) -> tuple[int, str, list[str]]:
    fewest_missing = list(columns)
    for number, line in enumerate(islice(lines, MAX_PREAMBLE), start=1):
        for delimiter in DELIMITERS:
            header = [_plain(cell) for cell in line.split(delimiter)]
            missing = [column for column in columns if _plain(column) not in header]
            if not missing:
                for column in columns:
                    if header.count(_plain(column)) > 1:
                        raise line_error(file, number, f"two columns are called {column}")
                return number, delimiter, header
            fewest_missing = min(fewest_missing, missing, key=len)
    raise InputError(
        f"{file}: its first {MAX_PREAMBLE} lines have no header with {', '.join(fewest_missing)}."
    )


def _plain(column: str) -> str:
    """`hpo_id`, `HPO ID` and `#HPO_ID` are one column."""
    return re.sub(r"[\W_]", "", column).casefold()
