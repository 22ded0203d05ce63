"""Reads tables of many millions of rows a block at a time, so that no row becomes a Python object.

`pyarrow.csv.open_csv` does not serve (pyarrow 27). It gives rows no line numbers, names no line for
one that is too long, checks the encoding only in the columns that it converts, and ends a row at a
lone carriage return, which we take for text in UMLS's files.
"""

import codecs
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from keblm_ray.errors import InputError
from keblm_ray.sources.reading.files import MAX_LINE, InputFile
from keblm_ray.sources.reading.objects import ParquetTable
from keblm_ray.sources.reading.records import Records, open_records
from keblm_ray.sources.reading.sheets import (
    ROUNDED_ID_ADVICE,
    DelimitedText,
    Sheet,
    normalize_title,
)
from keblm_ray.sources.reading.slices import Cuts, FileSlice

Integers = NDArray[np.int64]
Blocks = Iterator[tuple[Records, pa.Table]]
"""Each block comes with the file that it is from, which errors name."""

BLOCK_BYTES, BLOCK_ROWS = 1 << 20, 4096
_LINE = "line"
"""This column of each block has its rows' line numbers."""
_FIRST_LINE = re.compile(rb"[^\0\r\n]+\r?\n")
"""In UTF-16, which has zeros, the byte of a line feed may be half of any character."""


def open_release_table(file: InputFile, *layouts: Sequence[str], quoting: bool = False) -> Records:
    """Opens a table that is published with tabs and no quoting. A saved copy may have quoting."""
    records = open_records(file.whole if isinstance(file, FileSlice) else file, *layouts)
    if not any(records.has(*layout) for layout in layouts):
        raise file.error(f"needs the columns {', '.join(layouts[0])}")
    if isinstance(records, Sheet) and isinstance(grid := records.grid, DelimitedText):
        is_published = grid.delimiter == "\t" and '"' not in grid.first_lines[records.line - 1]
        return replace(records, grid=replace(grid, file=file, quoting=quoting or not is_published))
    return records


def table_cuts(records: Records) -> Cuts | None:
    """Allows a cut before any line, if no cell can have several and the header is the first."""
    if isinstance(records, Sheet) and _is_unquoted(records) and records.line == 1:
        header = _FIRST_LINE.match(records.file.start(BLOCK_BYTES))
        return Cuts(header[0]) if header else None
    return None


def read_blocks(records: Records, columns: Sequence[str]) -> Blocks:
    """Yields the columns, which the table must have, as trimmed text without nulls."""
    if isinstance(records, ParquetTable):
        return _parquet_blocks(records, columns)
    if isinstance(records, Sheet) and _is_unquoted(records):
        return _unquoted_blocks(records, columns)
    return _row_blocks(records, columns)


def refuse_rows(records: Records, block: pa.Table, is_bad: pa.ChunkedArray, problem: str) -> None:
    if pc.any(is_bad).as_py():
        raise records.error(block[_LINE].filter(is_bad)[0].as_py(), problem)


def parse_integers(records: Records, block: pa.Table, column: str, limit: int = 10**18) -> Integers:
    cells, advice = block[column], ROUNDED_ID_ADVICE.lower()
    is_number = pc.and_(pc.ascii_is_decimal(cells), pc.less(pc.binary_length(cells), 19))
    problem = f"{column} is not a whole number. If a spreadsheet has rounded it: {advice}"
    refuse_rows(records, block, pc.invert(is_number), problem)
    values = cells.cast(pa.int64())
    refuse_rows(records, block, pc.greater_equal(values, limit), f"{column} is not below {limit:,}")
    return values.to_numpy()


def map_distinct(cells: pa.ChunkedArray, function: Callable[[str], str | None]) -> pa.ChunkedArray:
    """Applies a function to a column, calling it once for each distinct value."""
    values = cells.unique()
    return pa.array(map(function, values.to_pylist()), pa.string()).take(pc.index_in(cells, values))


@dataclass(frozen=True)
class UnquotedText:
    """Reads lines with a fixed number of cells, and the parts of a split file as one stream."""

    parts: Sequence[InputFile]
    delimiter: str
    width: int
    expected: str
    """An error says with this what a line should have."""
    any_line_ending: bool = False

    def blocks(self, places: Mapping[str, int], after: int = 0) -> Iterator[pa.Table]:
        """Yields the cells at `places`, of the lines below the first `after`."""
        for first, text in self._whole_lines():
            lines = pc.split_pattern(pa.array([text]), "\n").values
            numbers = np.arange(first, first + len(lines))
            too_long = pc.utf8_length(lines).to_numpy() > MAX_LINE
            self._refuse(numbers[too_long], f"longer than {MAX_LINE:,} characters")
            filled = pc.binary_length(pc.ascii_trim(lines, f" \t\r{self.delimiter}")).to_numpy()
            is_row = (filled > 0) & (numbers > after)
            cells, numbers = pc.split_pattern(lines.filter(is_row), self.delimiter), numbers[is_row]
            has_other_width = pc.list_value_length(cells).to_numpy() != self.width
            self._refuse(numbers[has_other_width], f"expected {self.expected}")
            columns = {name: pc.list_element(cells, place) for name, place in places.items()}
            yield _block(columns, numbers)

    def _whole_lines(self) -> Iterator[tuple[int, str]]:
        """Yields a line's number and the text from there. A part may end even mid-character."""
        decoder = codecs.getincrementaldecoder(self.parts[0].codec)()
        endings = io.IncrementalNewlineDecoder(decoder, translate=self.any_line_ending)
        rest, done = "", 0
        for file in self.parts:
            try:
                with file.open() as stream:
                    while len(rest) <= MAX_LINE and (block := stream.read(BLOCK_BYTES)):
                        text, newline, rest = (rest + endings.decode(block)).rpartition("\n")
                        if newline:
                            yield done + 1, text
                            done += text.count("\n") + 1
                if file is self.parts[-1] and len(rest) <= MAX_LINE:
                    rest += endings.decode(b"", final=True)
            except (UnicodeError, OSError) as error:
                raise file.read_error(error, done) from None
        yield done + 1, rest

    def _refuse(self, numbers: np.ndarray, problem: str) -> None:
        if len(numbers):
            others = " and its further parts" if len(self.parts) > 1 else ""
            raise InputError(f"{self.parts[0]}{others}, line {numbers[0]}: {problem}.")


def _is_unquoted(sheet: Sheet) -> bool:
    return not getattr(sheet.grid, "quoting", True)


def _unquoted_blocks(sheet: Sheet, columns: Sequence[str]) -> Blocks:
    assert isinstance(sheet.grid, DelimitedText)
    width, places = len(sheet.titles), {column: sheet.place(column) for column in columns}
    expected = f"{width} cells, as the header has"
    text = UnquotedText([sheet.file], sheet.grid.delimiter, width, expected, any_line_ending=True)
    title = sheet.titles[places[columns[0]]].strip()
    for block in text.blocks(places, after=sheet.line):
        yield sheet, block.filter(pc.not_equal(block[0], title))  # Joined files repeat the header.


def _row_blocks(records: Records, columns: Sequence[str]) -> Blocks:
    rows = records.rows(columns)
    while batch := list(islice(rows, BLOCK_ROWS)):
        numbers, cells = zip(*batch, strict=True)
        arrays = (pa.array(column, pa.string()) for column in zip(*cells, strict=True))
        yield records, _block(dict(zip(columns, arrays, strict=True)), np.array(numbers))


def _parquet_blocks(records: ParquetTable, columns: Sequence[str]) -> Blocks:
    first = 1
    for batch in records.batches(columns, BLOCK_ROWS):
        stored = dict(zip(map(normalize_title, batch.column_names), batch.columns, strict=True))
        try:
            texts = {name: stored[normalize_title(name)].cast(pa.string()) for name in columns}
            filled = {name: cells.fill_null("") for name, cells in texts.items()}
            block = _block(filled, np.arange(first, first + len(batch)))
            for name in columns:
                is_long = pc.greater(pc.utf8_length(block[name]), MAX_LINE)
                refuse_rows(records, block, is_long, f"{name} has over {MAX_LINE:,} characters")
            yield records, block
        except pa.ArrowException:
            raise records.error(first, "a column from here on is not text or numbers") from None
        first += len(batch)


def _block(columns: dict[str, pa.Array], numbers: np.ndarray) -> pa.Table:
    trimmed = {name: pc.utf8_trim_whitespace(cells) for name, cells in columns.items()}
    return pa.table(trimmed | {_LINE: numbers})
