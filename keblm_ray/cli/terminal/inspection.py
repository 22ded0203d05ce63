"""What `keblm inspect` prints. Standard output is JSON, and the rest is for the eye."""

import json
import sys
from collections import Counter
from collections.abc import Iterable

from keblm_ray.sources.base import Reading
from keblm_ray.sources.tally import Tally
from keblm_ray.text import printable

SHOWN, CELL = 3, 70
"""Rows of each table, and characters of each cell."""


def print_summary(partitions: Iterable[Reading], is_clinical: bool) -> None:
    counts, tally, first = Counter[str](), Tally(), dict[str, list[dict[str, object]]]()
    for reading in partitions:
        tally += reading.tally
        for name, table in reading.tables.items():
            counts[name] += len(table)
            first[name] = (first.get(name, []) + table[:SHOWN].to_pylist())[:SHOWN]
    print(json.dumps(counts, indent=2), flush=True)
    for name, rows in first.items():
        if rows:
            print(
                f"\n{name}",
                *_aligned(rows, hides_text=is_clinical and name == "documents"),
                sep="\n",
                file=sys.stderr,
            )
    print(f"\nRead {tally.records:,} records.", file=sys.stderr)
    _tell([*tally.expected(), *tally.warnings()], tally)


def print_rows(partitions: Iterable[Reading], table: str) -> None:
    tally = Tally()
    for reading in partitions:
        tally += reading.tally
        for batch in reading.tables[table].to_batches(4096):
            for row in batch.to_pylist():
                print(json.dumps(row))
    _tell(tally.warnings(), tally)


def _tell(sentences: Iterable[str], tally: Tally) -> None:
    for sentence in [*sentences, *(f"Skipped a file. {each}" for each in tally.skipped)]:
        print(sentence, file=sys.stderr)


def _aligned(rows: list[dict[str, object]], hides_text: bool) -> list[str]:
    if hides_text:
        rows = [row | {"text": f"({len(str(row['text'])):,} characters)"} for row in rows]
    lines = [list(rows[0]), *([_shown(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _shown(cell: object) -> str:
    text = ", ".join(cell) if isinstance(cell, list) else str(cell)
    start = printable(text[:CELL])
    return start if len(text) <= CELL else f"{start[:-1]}…"
