"""Text with a separator between cells, which may be quoted as a spreadsheet quotes them."""

import csv
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from keblm_ray.reading.files import MAX_LINE, InputFile

DELIMITERS = "\t,;|"
_NO_QUOTING = "If the file has no quoting, give the key quoting: false"


@dataclass(frozen=True)
class Delimited:
    file: InputFile
    delimiter: str
    quoting: bool
    first_lines: list[str]

    unit = "line"

    @cached_property
    def first_rows(self) -> list[list[str]]:
        """Each line on its own, since a title may have a stray quotation mark."""
        return [next(self._reader(iter([line]), trim=True), []) for line in self.first_lines]

    def rows(
        self, after: int, width: int, prose: Collection[int], comments: bool, exact: bool
    ) -> Iterator[tuple[int, list[str]]]:
        """Those below line `after`, each with the number of its first line.

        A row should have `width` cells, and those at the places `prose` may hold paragraphs. With
        `exact`, cells keep their line endings, and their spaces unless the header too has them.
        """
        lines = islice(self.file.lines(newline="" if exact else None), after, None)
        trim = not exact or f"{self.delimiter} " in self.first_lines[after - 1]
        for number, cells, own in self._records(lines, after + 1, width, comments, trim):
            if len(own) > 1 and self._hides_rows(cells, own, width, prose):
                problem = "a quotation mark is not closed here, and the next line looks like a row"
                raise self.file.line_error(number, problem + self._advice)
            yield number, cells

    @property
    def _advice(self) -> str:
        return f". {_NO_QUOTING}" if self.file.format == "table" else ""

    def _hides_rows(
        self, cells: list[str], lines: list[str], width: int, prose: Collection[int]
    ) -> bool:
        """Two stray quotation marks make one cell of the rows between them."""
        is_prose = all(place in prose for place, cell in enumerate(cells) if "\n" in cell)
        if width == 1 or (is_prose and self.delimiter in ",;"):  # These are in sentences too.
            return False
        return {line.count(self.delimiter) + 1 for line in lines if line.strip()} == {width}

    def _records(
        self, source: Iterator[str], number: int, width: int, comments: bool, trim: bool
    ) -> Iterator[tuple[int, list[str], list[str]]]:
        """Each record's first line, its cells, and its lines."""
        taken, put_back = list[str](), deque[str]()

        def lines() -> Iterator[str]:
            while line := put_back.popleft() if put_back else next(source, ""):
                taken.append(line)
                yield "\n" if comments and len(taken) == 1 and line.lstrip('"')[:1] == "#" else line

        reader = self._reader(lines(), trim, strict=True)
        while True:
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if self.delimiter != "\t":
                    problem = f"cannot split the row, check its quotes: {error}{self._advice}"
                    raise self.file.line_error(number, problem) from None
                cells = None
            # Many files with tabs have no quoting: "Big" kidney, or "Big kidney.
            if cells is None or (len(cells) != width and self._is_plain_row(taken[0], width)):
                cells = taken[0].rstrip("\r\n").split("\t")
                put_back.extendleft(reversed(taken[1:]))
                del taken[1:]
                reader = self._reader(lines(), trim, strict=True)
            yield number, cells, taken
            number += len(taken)
            taken.clear()

    def _is_plain_row(self, line: str, width: int) -> bool:
        return self.delimiter == "\t" and '"' in line and line.count("\t") + 1 == width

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
