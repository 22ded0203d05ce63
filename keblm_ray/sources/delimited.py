"""Rows of a delimited file with known columns, also as a spreadsheet saves it."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import islice

from keblm_ray.errors import InputError
from keblm_ray.sources.lines import MAX_LINE, line_error, read_lines
from keblm_ray.storage import Location

DELIMITERS = "\t,;|"
MAX_PREAMBLE = 100
"""Lines in which the header must appear, below any title and comments."""


class Sheet:
    """The header is the first line that has all the columns of one of `layouts`."""

    def __init__(self, file: Location, *layouts: Sequence[str]) -> None:
        csv.field_size_limit(MAX_LINE)
        self.file, self._lines = file, read_lines(file)
        fewest_missing = list(layouts[0])
        for number, line in enumerate(islice(self._lines, MAX_PREAMBLE), start=1):
            for delimiter in DELIMITERS:
                self._spelling = _split(line, delimiter)
                self.header = [plain(cell) for cell in self._spelling]
                if any(self.has(*layout) for layout in layouts):
                    self._line, self._delimiter = number, delimiter
                    return
                missing = ([each for each in layout if not self.has(each)] for layout in layouts)
                fewest_missing = min(fewest_missing, *missing, key=len)
        raise NoHeader(
            f"{file}: its first {MAX_PREAMBLE} lines have no header with "
            f"{', '.join(fewest_missing)}."
        )

    def has(self, *columns: str) -> bool:
        return all(plain(column) in self.header for column in columns)

    def rows(
        self, columns: Sequence[str], comments: bool = False, prose: Collection[str] = ()
    ) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number, and its cells under `columns`. An absent column is empty.

        Only with `comments` is a line that starts with # not a row. Only the cells of `prose` keep
        their line breaks. The header may come again, as it does in files that were joined.
        """
        for column in columns:
            if self.header.count(plain(column)) > 1:
                raise line_error(self.file, self._line, f"two columns are called {column}")
        places = [self.header.index(plain(each)) if self.has(each) else -1 for each in columns]
        free = [self.header.index(plain(each)) for each in prose if self.has(each)]
        width = 1 + max(place for place, column in enumerate(self.header) if column)
        for number, cells, lines in self._records(comments):
            if not any(map(str.strip, cells)) or cells == self._spelling:
                continue
            if len(cells) < width or any(map(str.strip, cells[width:])):
                problem = f"{len(cells)} cells, but the header has {width}"
                raise line_error(self.file, number, problem)
            if len(lines) > 1:
                joined = [c if at in free else " ".join(c.split()) for at, c in enumerate(cells)]
                is_prose = all(at in free for at, cell in enumerate(cells) if "\n" in cell)
                self._check_one_row(number, lines, is_prose)
                cells = joined
            cells.append("")
            yield number, [cells[place].strip() for place in places]

    def _check_one_row(self, number: int, lines: list[str], is_prose: bool) -> None:
        """Two stray quotation marks make one cell of the rows between them."""
        if is_prose and self._delimiter in ",;":  # These are in its sentences too.
            return
        counts = {line.count(self._delimiter) + 1 for line in lines if line.strip()}
        if counts == {len(self.header)}:
            problem = "a quotation mark is not closed on this line, and the next looks like a row"
            raise line_error(self.file, number, problem)

    def _records(self, comments: bool) -> Iterator[tuple[int, list[str], list[str]]]:
        """Each record's first line, its cells, and its lines."""
        taken: list[str] = []

        def lines() -> Iterator[str]:
            for line in self._lines:
                taken.append(line)
                yield "\n" if comments and len(taken) == 1 and line.lstrip('"')[:1] == "#" else line

        reader = csv.reader(lines(), delimiter=self._delimiter, skipinitialspace=True, strict=True)
        number = self._line + 1
        while True:
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if self._delimiter != "\t" or len(taken) > 1:
                    problem = f"cannot split the row, check its quotes: {error}"
                    raise line_error(self.file, number, problem) from None
                cells = taken[0].split("\t")  # Many TSV files have no quoting: "Big" kidney.
            yield number, cells, taken
            number += len(taken)
            taken.clear()


class NoHeader(InputError):
    pass


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


@lru_cache(maxsize=1024)
def plain(column: str) -> str:
    """`hpo_id`, `HPO ID` and `#HPO_ID` are one column."""
    return re.sub(r"[\W_]", "", column).casefold()
