"""Links one column of a user's spreadsheet, and writes a copy with the results in new columns."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from keblm_ray.errors import InputError
from keblm_ray.inference.texts import in_batches
from keblm_ray.linking.candidate import Candidate, Link
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.sources.reading.records import TableKeys, open_records
from keblm_ray.sources.reading.sheets import DelimitedText, Sheet
from keblm_ray.sources.reading.workbooks import (
    MAX_WORKBOOK_CELL,
    MAX_WORKBOOK_ROWS,
    TypedCell,
    write_workbook,
)
from keblm_ray.store.outputs import EditableOutput

LinkBatch = Callable[[list[str]], tuple[Sequence[list[Candidate] | Link], list[bool]]]
"""Returns what each mention is linked to, and whether each was cut."""

FIELDS, DECISION_FIELDS = ("concept_id", "name", "score"), ("ties", "confidence", "decision")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")  # noqa: RUF001
_HARMLESS = re.compile(r"\s*[+-](?:\d[\d.,]*|[.,]\d+)?(?:(?<=\d)[eE][+-]?\d+)?%?\s*")
"""Matches a signed number, or a sign alone."""


class Spreadsheet:
    def __init__(
        self, file: InputFile, column: str, top: int, decides: bool, sheet_name: str | None = None
    ) -> None:
        """Reads the whole file once, so that a fault in it shows before any work is done."""
        self.file = file
        sheet = open_records(file, [column], keys=TableKeys(sheet=sheet_name))
        if not isinstance(sheet, Sheet):
            raise InputError(f"--csv: {file} is not CSV, TSV or a workbook.")
        self.sheet, self.place, self.header = sheet, sheet.place(column), sheet.titles
        self.delimiter, self._is_text = ",", isinstance(sheet.grid, DelimitedText)
        if isinstance(sheet.grid, DelimitedText) and len(self.header) > 1:
            self.delimiter = sheet.grid.delimiter
        ranks = ["", *(f"_{rank}" for rank in range(2, top + 1))]
        title = self.header[self.place].strip()
        self.added = [f"{title}_{field}{rank}" for rank in ranks for field in FIELDS]
        if decides:
            self.added += [f"{title}_label{rank}" for rank in ranks]
            self.added += [f"{title}_{field}" for field in DECISION_FIELDS]
        self.top, self.tied, self.decisions = top, 0, Counter[str]()
        self._refuse_taken(self.added)
        self._fits_a_workbook, self._cut_column = self._check_rows(), list[str]()

    def mentions(self) -> Iterator[str]:
        return (cells[self.place] for cells in self._rows())

    def add_cut_column(self) -> None:
        """Adds a last column, which marks the mentions that are longer than the model reads."""
        self._cut_column = [f"{self.header[self.place].strip()}_truncated"]
        self._refuse_taken(self._cut_column)

    def write(self, link: LinkBatch, out: TextIO, delimiter: str | None = None) -> None:
        writer = csv.writer(out, delimiter=delimiter or self.delimiter)
        writer.writerows(map(escape_formula, row) for row in self._linked_rows(link))

    def save(self, link: LinkBatch, out: EditableOutput) -> None:
        """Keeps the file's separator and byte-order mark, which suit its owner's spreadsheet."""
        suffix = InputFile(out.location).suffix
        if suffix == ".xlsx":
            return self._save_workbook(link, out)
        by_name = {".tsv": "\t", ".csv": self.delimiter.replace("\t", ",")}
        with self.file.open() as start:  # Without the mark, Excel misreads UTF-8.
            is_marked = start.read(3) == codecs.BOM_UTF8 or not self._is_text
        encoding = "utf-8-sig" if is_marked else "utf-8"
        with out.writing() as stream, io.TextIOWrapper(stream, encoding, newline="") as text:
            return self.write(link, text, by_name.get(suffix))

    def _save_workbook(self, link: LinkBatch, out: EditableOutput) -> None:
        if not self._fits_a_workbook:
            limits = f"{MAX_WORKBOOK_ROWS:,} rows, and {MAX_WORKBOOK_CELL:,} characters in a cell"
            raise InputError(f"--out: a workbook holds at most {limits}. Write CSV.")
        with out.writing() as stream:
            write_workbook(self._linked_rows(link), stream)

    def _linked_rows(self, link: LinkBatch) -> Iterator[list[str]]:
        """Yields every row in its place, with the candidates in new columns at its end."""
        yield self.header + self.added + self._cut_column
        for batch in in_batches(self._rows(), size=lambda cells: sum(map(len, cells))):
            answers = link([cells[self.place] for cells in batch])
            for cells, found, is_cut in zip(batch, *answers, strict=True):
                mark = ["true" if is_cut else ""] * len(self._cut_column)
                yield cells + self._new_cells(cells[self.place], found) + mark

    def _rows(self) -> Iterator[list[str]]:
        return (cells for _, cells in self.sheet.whole_rows(names=[self.place]))

    def _refuse_taken(self, titles: list[str]) -> None:
        if taken := [title for title in titles if self.sheet.has(title)]:
            raise InputError(f"{self.file} already has a column {taken[0]}. Rename or remove it.")

    def _new_cells(self, mention: str, found: list[Candidate] | Link) -> list[str]:
        if not mention.strip():
            return [""] * len(self.added)
        candidates = found.candidates if isinstance(found, Link) else found
        ties, lacking = candidates[0].ties if candidates else 0, self.top - len(candidates)
        self.tied += bool(ties)
        cells = []
        for candidate in candidates:
            cells += [candidate.concept_id, candidate.name, number_cell(candidate.score, 4)]
        cells += [""] * len(FIELDS) * lacking
        if isinstance(found, Link):
            self.decisions[found.decision] += 1
            cells += [candidate.label for candidate in candidates] + [""] * lacking
            cells += [number_cell(ties, 0), number_cell(found.confidence, 3), found.decision]
        return cells

    def _check_rows(self) -> bool:
        """Reads every row, and returns whether a workbook can hold them all."""
        fits = True
        for count, cells in enumerate(self._rows(), start=2):
            fits = fits and count <= MAX_WORKBOOK_ROWS and max(map(len, cells)) <= MAX_WORKBOOK_CELL
        return fits


def escape_formula(cell: str) -> str:
    """Puts an apostrophe in front of a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell


def number_cell(value: float, decimals: int) -> str:
    return TypedCell.of(f"{value:.{decimals}f}", round(value, decimals))
