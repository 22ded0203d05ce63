"""Linking one column of a user's spreadsheet."""

import codecs
import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TextIO

from keblm_ray.errors import InputError
from keblm_ray.inference.texts import existing, in_blocks
from keblm_ray.linking.candidate import Candidate, Link
from keblm_ray.sources.delimited import Sheet
from keblm_ray.sources.files import open_plain, suffix_of
from keblm_ray.sources.headers import open_table
from keblm_ray.store import Location

log = logging.getLogger(__name__)

LinkBlock = Callable[[list[str]], Sequence[list[Candidate] | Link]]

FIELDS, DECIDED = ("concept_id", "name", "score"), ("ties", "confidence", "decision")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")  # noqa: RUF001
_HARMLESS = re.compile(r"\s*[+-](?:\d[\d.,]*|[.,]\d+)?(?:(?<=\d)[eE][+-]?\d+)?%?\s*")
"""A signed number, or a sign alone."""


class Spreadsheet:
    def __init__(self, file: Location, column: str, top: int, decides: bool) -> None:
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
        if decides:
            self.added += [f"{title}_{each}" for each in (*(f"label{r}" for r in ranks), *DECIDED)]
        self.top, self.tied, self.decisions = top, 0, Counter[str]()
        if taken := [name for name in self.added if sheet.has(name)]:
            raise InputError(f"{file} already has a column {taken[0]}. Rename or remove it.")
        self._check_rows()

    def write(self, link: LinkBlock, out: TextIO, delimiter: str | None = None) -> None:
        """Every row in its place, with the candidates in new columns at its end."""
        writer = csv.writer(out, delimiter=delimiter or self.delimiter)
        writer.writerow(map(as_text, self.header + self.added))
        rows = (cells for _, cells in self.sheet.whole_rows())
        for block in in_blocks(rows, size=lambda cells: sum(map(len, cells))):
            for cells, found in zip(block, link([row[self.place] for row in block]), strict=True):
                writer.writerow(map(as_text, cells + self._new_cells(cells[self.place], found)))

    def save(self, link: LinkBlock, out: Location) -> None:
        """With the file's own separator and byte-order mark, which suit its owner's spreadsheet."""
        by_name = {".tsv": "\t", ".csv": self.delimiter.replace("\t", ",")}
        with open_plain(self.file) as start:
            encoding = "utf-8-sig" if start.read(3) == codecs.BOM_UTF8 else "utf-8"
        with out.writing() as stream, io.TextIOWrapper(stream, encoding, newline="") as text:
            self.write(link, text, by_name.get(suffix_of(out)))

    def _new_cells(self, mention: str, found: list[Candidate] | Link) -> list[str]:
        if not mention.strip():
            return [""] * len(self.added)
        candidates = found.candidates if isinstance(found, Link) else found
        ties, lacking = candidates[0].ties if candidates else 0, self.top - len(candidates)
        self.tied += bool(ties)
        cells = [x for c in candidates for x in (c.concept_id, c.name, f"{c.score:.4f}")]
        cells += [""] * len(FIELDS) * lacking
        if isinstance(found, Link):
            self.decisions[found.decision] += 1
            cells += [each.label for each in candidates] + [""] * lacking
            cells += [str(ties), f"{found.confidence:.3f}", found.decision]
        return cells

    def _check_rows(self) -> None:
        """Two stray quotation marks make one cell of the rows between them, and valid CSV."""
        for number, cells in self.sheet.whole_rows():
            inner = [line for cell in cells for line in cell.splitlines()[1:]]
            if inner and all(x.count(self.delimiter) == len(cells) - 1 > 0 for x in inner):
                log.warning(f"{self.file}, line {number}: a quoted cell here seems to hold rows.")


def as_text(cell: str) -> str:
    """With an apostrophe in front, if a spreadsheet would otherwise run it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell
