"""The rows below a header, in a delimited file or a workbook."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from keblm_ray.errors import InputError
from keblm_ray.reading.delimited import Delimited
from keblm_ray.reading.files import InputFile
from keblm_ray.reading.workbooks import Worksheet

Grid = Delimited | Worksheet
Row = tuple[int, list[str]]
"""The number of its line, and its cells."""


@dataclass
class Sheet:
    grid: Grid
    line: int
    """The header's number. The rows are below it."""
    titles: list[str]
    """The header's cells as the file spells them, or the columns' positions."""

    @property
    def file(self) -> InputFile:
        return self.grid.file

    @cached_property
    def header(self) -> list[str]:
        return [plain(cell) for cell in self.titles]

    def has(self, *columns: str) -> bool:
        return all(plain(column) in self.header for column in columns)

    def place(self, column: str) -> int:
        if self.header.count(plain(column)) > 1:
            raise self.error(self.line, f"two columns are called {column}")
        return self.header.index(plain(column))

    def error(self, number: int, problem: str) -> InputError:
        return self.file.line_error(number, problem, self.grid.unit)

    def rows(
        self, columns: Sequence[str], prose: Collection[str] = (), comments: bool = False
    ) -> Iterator[Row]:
        """With the cells under `columns`. An absent column is empty.

        Only with `comments` is a line that starts with # not a row. Only the cells of `prose` keep
        their line breaks. The header may come again, as it does in files that were joined.
        """
        places = [self.place(each) if self.has(each) else -1 for each in columns]
        free = [self.place(each) for each in prose if self.has(each)]
        on_one_line = [at for at, place in enumerate(places) if place not in free]
        width = 1 + max(place for place, column in enumerate(self.header) if column)
        rows = self.grid.rows(self.line, len(self.titles), free, comments, exact=False)
        for number, cells in self._aligned(rows, width):
            if not any(map(str.strip, cells)) or cells == self.titles:
                continue
            if len(cells) < width:
                raise self._wrong_width(number, len(cells), width)
            cells.append("")
            own = [cells[place].strip() for place in places]
            for at in on_one_line:
                if "\n" in own[at]:
                    own[at] = " ".join(own[at].split())
            yield number, own

    def items(
        self, columns: Sequence[str], prose: Collection[str] = ()
    ) -> Iterator[tuple[int, list[list[str]]]]:
        """As `rows`, with each cell as a list of one item or none."""
        for number, cells in self.rows(columns, prose):
            yield number, [[cell] if cell else [] for cell in cells]

    def whole_rows(self) -> Iterator[Row]:
        """With a cell for each title, as it is stored. An empty row is a row too."""
        width = len(self.titles)
        rows = self.grid.rows(self.line, width, range(width), comments=False, exact=True)
        for number, cells in self._aligned(rows, width):
            yield number, cells[:width] + [""] * (width - len(cells))

    def _aligned(self, rows: Iterator[Row], width: int) -> Iterator[Row]:
        """Refuses a row that a stray separator has shifted.

        If its last cell was empty, only its length shows it: some programs end every row with a
        separator, but none ends only some. With two columns, nothing can have moved that way.
        """
        first, can_shift = None, width > 2 and isinstance(self.grid, Delimited)
        for number, cells in rows:
            if len(cells) > width and any(map(str.strip, cells[width:])):
                raise self._wrong_width(number, len(cells), width)
            if can_shift and any(cells) and cells != self.titles:
                length = max(len(cells), len(self.titles))
                first = first or (length, number)
                if length != first[0]:
                    longer, line = max(first, (length, number))
                    raise self._wrong_width(line, longer, len(self.titles))
            yield number, cells

    def _wrong_width(self, number: int, cells: int, width: int) -> InputError:
        others = "other rows have" if self.titles[0] == "1" else "header has"
        return self.error(number, f"{cells} cells, but the {others} {width}")


@lru_cache(maxsize=1024)
def plain(column: str) -> str:
    """`hpo_id`, `HPO ID` and `#HPO_ID` are one column."""
    return re.sub(r"[\W_]", "", column).casefold()
