"""Writes what `annotate` has found to a sheet with a row for each span, or as JSON Lines."""

import csv
import io
import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import IO, Any

from keblm_ray.errors import InputError
from keblm_ray.inference.spreadsheet import escape_formula, number_cell
from keblm_ray.linking.segmentation import find_sentences
from keblm_ray.sources.reading.workbooks import MAX_WORKBOOK_ROWS, write_workbook

Record = dict[str, Any]
"""A document has its position, `text` and `spans`, as `annotate --with-text` prints them."""

COLUMNS = (
    *("id", "text", "concept_id", "label", "negated", "decision", "confidence", "sentence"),
    *("type", "start", "end", "sentence_start", "file"),
)
MAX_SENTENCE = 2000
"""A longer sentence is divided, so that it fits a cell and a reviewer can read it."""
_PIECE = re.compile(rf"\S.{{0,{MAX_SENTENCE - 1}}}(?!\S)|\S{{{MAX_SENTENCE}}}", re.DOTALL)


@dataclass
class SpanCounts:
    decisions: Counter[str] = field(default_factory=Counter)
    negated: int = 0

    def add(self, record: Record) -> Record:
        """Counts a document's spans, and passes it on."""
        self.decisions.update(span["decision"] for span in record["spans"])
        self.negated += sum(span["negated"] for span in record["spans"])
        return record


def write_json_lines(records: Iterable[Record], stream: IO[bytes]) -> None:
    stream.writelines(f"{json.dumps(record)}\n".encode() for record in records)


def write_sheet(records: Iterable[Record], stream: IO[bytes], suffix: str, whole: bool) -> None:
    """Writes CSV, TSV or a workbook. With `whole`, a sentence without a span has a row too."""
    rows = chain([list(COLUMNS)], chain.from_iterable(_rows(record, whole) for record in records))
    if suffix == ".xlsx":
        return write_workbook(_within_a_workbook(rows), stream)
    # Without the byte-order mark, Excel misreads UTF-8.
    with io.TextIOWrapper(stream, "utf-8-sig", newline="") as text:
        writer = csv.writer(text, delimiter="\t" if suffix == ".tsv" else ",")
        return writer.writerows(map(escape_formula, row) for row in rows)


def _rows(record: Record, whole: bool) -> Iterator[list[str]]:
    if not (record["spans"] or whole):
        return
    document = {"id": record["id"] or str(record["line"]), "file": record.get("file", "")}
    for start, sentence, spans in sentences_of(record["text"], record["spans"]):
        shared = document | {"sentence": sentence, "sentence_start": number_cell(start, 0)}
        for cells in list(map(_span_cells, spans)) or [{}] * whole:
            yield [shared.get(column) or cells.get(column) or "" for column in COLUMNS]


def _span_cells(span: Record) -> Record:
    numbers = {key: number_cell(span[key], 0) for key in ("start", "end")}
    numbers["confidence"] = number_cell(span["confidence"], 3)
    return span | numbers | {"negated": json.dumps(span["negated"])}


def sentences_of(text: str, spans: list[Record]) -> Iterator[tuple[int, str, list[Record]]]:
    """Yields each sentence with its start and its spans. Those that a span joins stay together."""
    within = {at for span in spans for at in range(span["start"] + 1, span["end"])}
    pieces = (piece for place in find_sentences(text) for piece in _PIECE.finditer(text, *place))
    starts = sorted({piece.start() for piece in pieces} - within)
    members: list[list[Record]] = [[] for _ in starts]
    for span in spans:
        members[bisect_right(starts, span["start"]) - 1].append(span)
    for (start, end), inside in zip(pairwise([*starts, len(text)]), members, strict=True):
        yield start, text[start:end].rstrip(), inside


def _within_a_workbook(rows: Iterable[list[str]]) -> Iterator[list[str]]:
    for number, row in enumerate(rows, start=1):
        if number > MAX_WORKBOOK_ROWS:
            raise InputError(
                f"--out: a workbook has at most {MAX_WORKBOOK_ROWS:,} rows. Write CSV."
            )
        yield row
