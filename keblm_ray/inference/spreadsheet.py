"""Linking one column of a user's spreadsheet."""

import codecs
import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from keblm_ray.errors import InputError
from keblm_ray.inference.texts import in_blocks
from keblm_ray.linking.candidate import Candidate, Link
from keblm_ray.reading.delimited import Delimited
from keblm_ray.reading.files import InputFile
from keblm_ray.reading.keys import TableKeys
from keblm_ray.reading.records import open_records
from keblm_ray.reading.sheets import Sheet
from keblm_ray.reading.workbooks import MAX_CELL, MAX_ROWS, Typed, write_workbook
from keblm_ray.store import Location

log = logging.getLogger(__name__)

LinkBlock = Callable[[list[str]], Sequence[list[Candidate] | Link]]

FIELDS, DECIDED = ("concept_id", "name", "score"), ("ties", "confidence", "decision")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")  # noqa: RUF001
_HARMLESS = re.compile(r"\s*[+-](?:\d[\d.,]*|[.,]\d+)?(?:(?<=\d)[eE][+-]?\d+)?%?\s*")
"""A signed number, or a sign alone."""


class Spreadsheet:
    def __init__(
        self, file: InputFile, column: str, top: int, decides: bool, tab: str | None = None
    ) -> None:
        """Reads the whole file once, so that a fault in it shows before any work is done."""
        self.file = file
        sheet = open_records(file, [column], keys=TableKeys(sheet=tab))
        if not isinstance(sheet, Sheet):
            raise InputError(f"--csv: {file} is not CSV, TSV or a workbook.")
        self.sheet, self.place, self.header = sheet, sheet.place(column), sheet.titles
        self.delimiter = ","
        if isinstance(sheet.grid, Delimited) and len(self.header) > 1:
            self.delimiter = sheet.grid.delimiter
        ranks = ["", *(f"_{rank}" for rank in range(2, top + 1))]
        title = self.header[self.place].strip()
        self.added = [f"{title}_{field}{rank}" for rank in ranks for field in FIELDS]
        if decides:
            self.added += [f"{title}_{each}" for each in (*(f"label{r}" for r in ranks), *DECIDED)]
        self.top, self.tied, self.decisions = top, 0, Counter[str]()
        if taken := [name for name in self.added if sheet.has(name)]:
            raise InputError(f"{file} already has a column {taken[0]}. Rename or remove it.")
        self._fits_a_workbook = self._check_rows()

    def write(self, link: LinkBlock, out: TextIO, delimiter: str | None = None) -> None:
        writer = csv.writer(out, delimiter=delimiter or self.delimiter)
        writer.writerows(map(as_text, row) for row in self._linked(link))

    def save(self, link: LinkBlock, out: Location) -> None:
        """With the file's own separator and byte-order mark, which suit its owner's spreadsheet."""
        suffix = InputFile(out).suffix
        if suffix == ".xlsx":
            return self._save_workbook(link, out)
        by_name = {".tsv": "\t", ".csv": self.delimiter.replace("\t", ",")}
        with self.file.open() as start:  # Without the mark, Excel misreads UTF-8.
            is_marked = start.read(3) == codecs.BOM_UTF8 or not isinstance(
                self.sheet.grid, Delimited
            )
        encoding = "utf-8-sig" if is_marked else "utf-8"
        with out.writing() as stream, io.TextIOWrapper(stream, encoding, newline="") as text:
            return self.write(link, text, by_name.get(suffix))

    def _save_workbook(self, link: LinkBlock, out: Location) -> None:
        if not self._fits_a_workbook:
            limits = f"{MAX_ROWS:,} rows, and {MAX_CELL:,} characters in a cell"
            raise InputError(f"--out: a workbook holds at most {limits}. Write CSV.")
        with out.writing() as stream:
            write_workbook(self._linked(link), stream)

    def _linked(self, link: LinkBlock) -> Iterator[list[str]]:
        """Every row in its place, with the candidates in new columns at its end."""
        yield self.header + self.added
        rows = (cells for _, cells in self.sheet.whole_rows())
        for block in in_blocks(rows, size=lambda cells: sum(map(len, cells))):
            for cells, found in zip(block, link([row[self.place] for row in block]), strict=True):
                yield cells + self._new_cells(cells[self.place], found)

    def _new_cells(self, mention: str, found: list[Candidate] | Link) -> list[str]:
        if not mention.strip():
            return [""] * len(self.added)
        candidates = found.candidates if isinstance(found, Link) else found
        ties, lacking = candidates[0].ties if candidates else 0, self.top - len(candidates)
        self.tied += bool(ties)
        cells = [x for c in candidates for x in (c.concept_id, c.name, _number(c.score, 4))]
        cells += [""] * len(FIELDS) * lacking
        if isinstance(found, Link):
            self.decisions[found.decision] += 1
            cells += [each.label for each in candidates] + [""] * lacking
            cells += [_number(ties, 0), _number(found.confidence, 3), found.decision]
        return cells

    def _check_rows(self) -> bool:
        """Returns whether a workbook can hold them."""
        fits = True
        for count, (number, cells) in enumerate(self.sheet.whole_rows(), start=2):
            fits = fits and count <= MAX_ROWS and max(map(len, cells)) <= MAX_CELL
            # Two stray quotation marks make one cell of the rows between them, and valid CSV.
            inner = [line for cell in cells for line in cell.splitlines()[1:]]
            has_rows = inner and all(x.count(self.delimiter) == len(cells) - 1 > 0 for x in inner)
            if has_rows and isinstance(self.sheet.grid, Delimited):
                log.warning(f"{self.file}, line {number}: a quoted cell here seems to hold rows.")
        return fits


def as_text(cell: str) -> str:
    """With an apostrophe in front, if a spreadsheet would otherwise run it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell


def _number(value: float, decimals: int) -> str:
    return Typed.of(f"{value:.{decimals}f}", round(value, decimals))
