"""Rows of a delimited file with known columns, also as a spreadsheet saves it."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import Self

from keblm_ray.errors import InputError
from keblm_ray.sources.files import MAX_LINE, line_error, read_lines
from keblm_ray.store import Location

DELIMITERS = "\t,;|"
MAX_PREAMBLE = 100
"""Lines in which the header must appear, below any title and comments."""


@dataclass
class Sheet:
    """A file whose header is known."""

    file: Location
    line: int
    """The header's number."""
    delimiter: str
    titles: list[str]
    """The header's cells, as the file spells them."""
    _lines: Iterator[str]
    """Those below the header, which `rows` reads once."""

    @classmethod
    def with_columns(cls, file: Location, *layouts: Sequence[str], after: int = 0) -> Self:
        """The header is the first line past `after` with all the columns of one of `layouts`."""
        csv.field_size_limit(MAX_LINE)
        lines, fewest_missing = read_lines(file), list(layouts[0])
        for number, line in enumerate(islice(lines, after, MAX_PREAMBLE), start=after + 1):
            ways = (cls(file, number, each, split_line(line, each), lines) for each in DELIMITERS)
            for sheet in sorted(ways, key=lambda way: -len(way.titles)):
                missing = ([each for each in layout if not sheet.has(each)] for layout in layouts)
                fewest_missing = min(fewest_missing, *missing, key=len)
                if not fewest_missing:
                    return sheet
        raise NoHeader(
            f"{file}: its first {MAX_PREAMBLE} lines have no header with "
            f"{', '.join(fewest_missing)}."
        )

    @classmethod
    def below(cls, file: Location, line: int, delimiter: str, titles: list[str]) -> Self:
        """The rows after line number `line`, under titles that the file need not have."""
        csv.field_size_limit(MAX_LINE)
        return cls(file, line, delimiter, titles, islice(read_lines(file), line, None))

    @cached_property
    def header(self) -> list[str]:
        return [plain(cell) for cell in self.titles]

    def has(self, *columns: str) -> bool:
        return all(plain(column) in self.header for column in columns)

    def place(self, column: str) -> int:
        if self.header.count(plain(column)) > 1:
            raise line_error(self.file, self.line, f"two columns are called {column}")
        return self.header.index(plain(column))

    def rows(
        self, columns: Sequence[str], comments: bool = False, prose: Collection[str] = ()
    ) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number, and its cells under `columns`. An absent column is empty.

        Only with `comments` is a line that starts with # not a row. Only the cells of `prose` keep
        their line breaks. The header may come again, as it does in files that were joined.
        """
        places = [self.place(each) if self.has(each) else -1 for each in columns]
        free = [self.place(each) for each in prose if self.has(each)]
        width = 1 + max(place for place, column in enumerate(self.header) if column)
        for number, cells, lines in self._records(self._lines, comments, trim=True):
            if not any(map(str.strip, cells)) or cells == self.titles:
                continue
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise self._wrong_width(number, cells, width)
            if len(lines) > 1:
                joined = [c if at in free else " ".join(c.split()) for at, c in enumerate(cells)]
                is_prose = all(at in free for at, cell in enumerate(cells) if "\n" in cell)
                self._check_one_row(number, lines, is_prose)
                cells = joined
            cells.append("")
            yield number, [cells[place].strip() for place in places]

    def whole_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number, and a cell for each title. An empty row is a row too.

        Cells keep their line endings, and their spaces unless the header too has them.
        """
        width = len(self.titles)
        raw = islice(read_lines(self.file, newline=""), self.line - 1, None)
        is_spaced = f"{self.delimiter} " in next(raw)
        for number, cells, lines in self._records(raw, comments=False, trim=is_spaced):
            if any(map(str.strip, cells[width:])):
                raise self._wrong_width(number, cells, width)
            if len(lines) > 1 and width > 1:
                self._check_one_row(number, lines, is_prose=True)
            yield number, cells[:width] + [""] * (width - len(cells))

    def _wrong_width(self, number: int, cells: list[str], width: int) -> InputError:
        return line_error(self.file, number, f"{len(cells)} cells, but the header has {width}")

    def _check_one_row(self, number: int, lines: list[str], is_prose: bool) -> None:
        """Two stray quotation marks make one cell of the rows between them."""
        if is_prose and self.delimiter in ",;":  # These are in its sentences too.
            return
        counts = {line.count(self.delimiter) + 1 for line in lines if line.strip()}
        if counts == {len(self.header)}:
            problem = "a quotation mark is not closed on this line, and the next looks like a row"
            raise line_error(self.file, number, problem)

    def _records(
        self, source: Iterator[str], comments: bool, trim: bool
    ) -> Iterator[tuple[int, list[str], list[str]]]:
        """Each record's first line, its cells, and its lines."""
        taken: list[str] = []

        def lines() -> Iterator[str]:
            for line in source:
                taken.append(line)
                yield "\n" if comments and len(taken) == 1 and line.lstrip('"')[:1] == "#" else line

        reader = csv.reader(lines(), delimiter=self.delimiter, skipinitialspace=trim, strict=True)
        number = self.line + 1
        while True:
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if self.delimiter != "\t" or len(taken) > 1:
                    problem = f"cannot split the row, check its quotes: {error}"
                    raise line_error(self.file, number, problem) from None
                # Many TSV files have no quoting: "Big" kidney.
                cells = taken[0].rstrip("\r\n").split("\t")
            yield number, cells, taken
            number += len(taken)
            taken.clear()


class NoHeader(InputError):
    pass


def split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


@lru_cache(maxsize=1024)
def plain(column: str) -> str:
    """`hpo_id`, `HPO ID` and `#HPO_ID` are one column."""
    return re.sub(r"[\W_]", "", column).casefold()
