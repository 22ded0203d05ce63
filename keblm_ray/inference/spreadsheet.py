"""Linking one column of a user's spreadsheet."""

import codecs
import csv
import io
import logging
import re
from collections.abc import Callable
from typing import TextIO

from keblm_ray.errors import InputError
from keblm_ray.inference.texts import existing, in_blocks
from keblm_ray.linking.candidate import Candidate
from keblm_ray.sources.delimited import Sheet
from keblm_ray.sources.files import open_plain, suffix_of
from keblm_ray.sources.headers import open_table
from keblm_ray.store import Location

log = logging.getLogger(__name__)

Link = Callable[[list[str]], list[list[Candidate]]]

FIELDS = ("concept_id", "name", "score")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")  # noqa: RUF001
_HARMLESS = re.compile(r"\s*[+-](?:\d[\d.,]*|[.,]\d+)?(?:(?<=\d)[eE][+-]?\d+)?%?\s*")
"""A signed number, or a sign alone."""


class Spreadsheet:
    def __init__(self, file: Location, column: str, top: int) -> None:
        """Reads the whole file once, so that a fault in it shows before any work is done."""
        self.file = existing(file)
        sheet = open_table(file, [column])
        if not isinstance(sheet, Sheet):
            raise InputError(f"--csv: {file} is not CSV or TSV.")
        self.sheet = sheet
        self.place, self.header = sheet.place(column), sheet.titles
        self.delimiter = sheet.delimiter if len(self.header) > 1 else ","
        ranks = ["", *(f"_{rank}" for rank in range(2, top + 1))]
        title = self.header[self.place].strip()
        self.added = [f"{title}_{field}{rank}" for rank in ranks for field in FIELDS]
        if taken := [name for name in self.added if sheet.has(name)]:
            raise InputError(f"{file} already has a column {taken[0]}. Rename or remove it.")
        self._check_rows()

    def write(self, link: Link, out: TextIO, delimiter: str | None = None) -> None:
        """Every row in its place, with the candidates in new columns at its end."""
        writer = csv.writer(out, delimiter=delimiter or self.delimiter)
        writer.writerow(map(as_text, self.header + self.added))
        rows = (cells for _, cells in self.sheet.whole_rows())
        for block in in_blocks(rows, size=lambda cells: sum(map(len, cells))):
            for cells, found in zip(block, link([row[self.place] for row in block]), strict=True):
                new = [x for c in found for x in (c.concept_id, c.name, f"{c.score:.4f}")]
                writer.writerow(map(as_text, cells + new + [""] * (len(self.added) - len(new))))

    def save(self, link: Link, out: Location) -> None:
        """With the file's own separator and byte-order mark, which suit its owner's spreadsheet."""
        by_name = {".tsv": "\t", ".csv": self.delimiter.replace("\t", ",")}
        with open_plain(self.file) as start:
            encoding = "utf-8-sig" if start.read(3) == codecs.BOM_UTF8 else "utf-8"
        with out.writing() as stream, io.TextIOWrapper(stream, encoding, newline="") as text:
            self.write(link, text, by_name.get(suffix_of(out)))

    def _check_rows(self) -> None:
        """Two stray quotation marks make one cell of the rows between them, and valid CSV."""
        for number, cells in self.sheet.whole_rows():
            inner = [line for cell in cells for line in cell.splitlines()[1:]]
            if inner and all(x.count(self.delimiter) == len(cells) - 1 > 0 for x in inner):
                log.warning(f"{self.file}, line {number}: a quoted cell here seems to hold rows.")


def as_text(cell: str) -> str:
    """With an apostrophe in front, if a spreadsheet would otherwise run it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell
