"""Tables of many millions of rows, a block at a time. No row of theirs becomes a Python object."""

import codecs
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keblm_ray.errors import InputError
from keblm_ray.reading.delimited import Delimited
from keblm_ray.reading.files import MAX_LINE, InputFile
from keblm_ray.reading.objects import Parquet
from keblm_ray.reading.records import Records, open_records
from keblm_ray.reading.sheets import Sheet, plain

BLOCK = 1 << 20
ROWS = 4096
LINE = "line"
"""The column of each block that has its rows' numbers."""


def open_release_table(file: InputFile, *layouts: Sequence[str], quoting: bool = False) -> Records:
    """As published, it has tabs and no quoting. A copy that another program saved may have both."""
    records = open_records(file, *layouts)
    if not any(records.has(*layout) for layout in layouts):
        raise file.error(f"needs the columns {', '.join(layouts[0])}")
    if isinstance(records, Sheet) and isinstance(grid := records.grid, Delimited):
        is_published = grid.delimiter == "\t" and '"' not in grid.first_lines[records.line - 1]
        return replace(records, grid=replace(grid, quoting=quoting or not is_published))
    return records


def blocks_of(records: Records, columns: Sequence[str]) -> Iterator[pa.Table]:
    """The columns, which it must have, as trimmed text without nulls."""
    if isinstance(records, Parquet):
        yield from _of_parquet(records, columns)
    elif isinstance(records, Sheet) and isinstance(records.grid, Delimited):
        is_plain = not records.grid.quoting
        yield from (_of_plain_text if is_plain else _of_rows)(records, columns)
    else:
        yield from _of_rows(records, columns)


def refuse(records: Records, block: pa.Table, is_bad: pa.ChunkedArray, problem: str) -> None:
    if pc.any(is_bad).as_py():
        raise records.error(block[LINE].filter(is_bad)[0].as_py(), problem)


@dataclass(frozen=True)
class Unquoted:
    """Lines with a fixed number of cells. The parts of a split file are one stream."""

    parts: Sequence[InputFile]
    delimiter: str
    width: int
    expected: str
    """What a line should be, for the error."""
    any_line_ending: bool = False

    def blocks(self, places: Mapping[str, int], after: int = 0) -> Iterator[pa.Table]:
        """The cells at `places`, of the lines below the first `after`."""
        for first, text in self._texts():
            lines = pc.split_pattern(pa.array([text]), "\n").values
            numbers = np.arange(first, first + len(lines))
            too_long = pc.utf8_length(lines).to_numpy() > MAX_LINE
            self._refuse(numbers[too_long], f"longer than {MAX_LINE:,} characters")
            filled = pc.binary_length(pc.ascii_trim(lines, f" \t\r{self.delimiter}")).to_numpy()
            is_row = (filled > 0) & (numbers > after)
            cells, numbers = pc.split_pattern(lines.filter(is_row), self.delimiter), numbers[is_row]
            is_odd = pc.list_value_length(cells).to_numpy() != self.width
            self._refuse(numbers[is_odd], f"expected {self.expected}")
            own = {name: pc.list_element(cells, place) for name, place in places.items()}
            yield _block(own, numbers)

    def _texts(self) -> Iterator[tuple[int, str]]:
        """Whole lines, and the number of the first. A release may be split even mid-character."""
        decoder = codecs.getincrementaldecoder(self.parts[0].codec)()
        endings = io.IncrementalNewlineDecoder(decoder, translate=self.any_line_ending)
        rest, done = "", 0
        for file in self.parts:
            try:
                with file.open() as stream:
                    while len(rest) <= MAX_LINE and (block := stream.read(BLOCK)):
                        text, newline, rest = (rest + endings.decode(block)).rpartition("\n")
                        if newline:
                            yield done + 1, text
                            done += text.count("\n") + 1
                if file is self.parts[-1] and len(rest) <= MAX_LINE:
                    rest += endings.decode(b"", final=True)
            except UnicodeError as error:
                raise file.decoding_error(error, done) from None
            except OSError as error:
                raise file.error(f"cannot be read past line {done}: {error}") from None
        yield done + 1, rest

    def _refuse(self, numbers: np.ndarray, problem: str) -> None:
        if not len(numbers):
            return
        if len(self.parts) > 1:
            where = f"{self.parts[0]} and its further parts"
            raise InputError(f"{where}, line {numbers[0]}: {problem}.")
        raise self.parts[0].line_error(numbers[0], problem)


def _of_plain_text(sheet: Sheet, columns: Sequence[str]) -> Iterator[pa.Table]:
    assert isinstance(sheet.grid, Delimited)
    width, places = len(sheet.titles), {column: sheet.place(column) for column in columns}
    expected = f"{width} cells, as the header has"
    text = Unquoted([sheet.file], sheet.grid.delimiter, width, expected, any_line_ending=True)
    title = sheet.titles[places[columns[0]]].strip()
    for block in text.blocks(places, after=sheet.line):
        yield block.filter(pc.not_equal(block[0], title))  # Joined files repeat their header.


def _of_rows(records: Records, columns: Sequence[str]) -> Iterator[pa.Table]:
    rows = records.rows(columns)
    while batch := list(islice(rows, ROWS)):
        numbers, cells = zip(*batch, strict=True)
        own = (pa.array(column, pa.string()) for column in zip(*cells, strict=True))
        yield _block(dict(zip(columns, own, strict=True)), np.array(numbers))


def _of_parquet(records: Parquet, columns: Sequence[str]) -> Iterator[pa.Table]:
    first = 1
    for batch in records.batches(columns):
        stored = dict(zip(map(plain, batch.column_names), batch.columns, strict=True))
        try:
            own = {name: stored[plain(name)].cast(pa.string()).fill_null("") for name in columns}
            yield _block(own, np.arange(first, first + len(batch)))
        except pa.ArrowException:
            raise records.error(first, "a column from here on is not text or numbers") from None
        first += len(batch)


def _block(columns: dict[str, pa.Array], numbers: np.ndarray) -> pa.Table:
    trimmed = {name: pc.utf8_trim_whitespace(cells) for name, cells in columns.items()}
    return pa.table(trimmed | {LINE: numbers})
