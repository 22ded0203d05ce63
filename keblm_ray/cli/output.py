"""Prints tables, and a model's or a source's results. Importing it loads no library.

Results go to standard output, and everything else goes to standard error.
"""

import json
import logging
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from keblm_ray.errors import printable
from keblm_ray.linking.candidate import Candidate, Link

if TYPE_CHECKING:
    from rich.table import Table

    from keblm_ray.inference.model import Explanation
    from keblm_ray.inference.spans import LinkedSpan
    from keblm_ray.report.tables import ResultTable
    from keblm_ray.runs.results import Comparison
    from keblm_ray.sources.base import ReadResult

BARS = "▁▂▃▄▅▆▇█"
MAX_CELL = 200
PREVIEW_ROWS, PREVIEW_CELL = 3, 70
"""`inspect` shows this many rows of each table, and this many characters of each cell."""


@contextmanager
def logging_to(handler: logging.Handler | None = None, level: int = logging.INFO) -> Iterator[None]:
    """Shows the package's own log messages, by default on standard error."""
    logger, handler = logging.getLogger("keblm_ray"), handler or logging.StreamHandler()
    earlier = logger.level
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier)


def print_note(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr)


def new_table(words: list[str], numbers: list[str]) -> "Table":
    """Returns a table with left-aligned columns for `words`, and right-aligned for `numbers`."""
    from rich import box
    from rich.table import Column, Table

    columns = [Column(header, overflow="fold") for header in words]
    columns += [Column(header, justify="right", overflow="fold") for header in numbers]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def print_table(table: "Table") -> None:
    from rich.console import Console

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200  # A log has no margin to fold at.
    with console.capture() as drawn:
        console.print(table)
    print(drawn.get().encode(console.encoding, "replace").decode(console.encoding), end="")


def print_results(*results: "ResultTable | None") -> None:
    for place, result in enumerate(filter(None, results)):
        if place:
            print()
        print_note(*result.notes)
        table = new_table(result.text_columns, result.number_columns)
        for row in result.rows:
            table.add_row(*row)
        print_table(table)


def print_comparison(comparison: "Comparison") -> None:
    from keblm_ray.report import tables

    print(*(finding.sentence for finding in tables.findings(comparison)), "", sep="\n")
    print_results(tables.comparison_table(comparison))


def print_candidates(links: Sequence[tuple[str, list[Candidate] | Link]]) -> None:
    decides = any(isinstance(found, Link) for _, found in links)
    numbers = ["score", *(["decision"] if decides else [])]
    table = new_table(["mention", "concept", "label", "by the name"], numbers)
    for mention, found in links:
        candidates = found.candidates if isinstance(found, Link) else found
        first, *others = list(map(_candidate_cells, candidates)) or [["none", "", "", ""]]
        decided = [f"{found.decision} {found.confidence:.0%}"] if isinstance(found, Link) else []
        for row in ([mention, *first, *decided], *(["", *cells] for cells in others)):
            table.add_row(*map(_cell, row))
    print_table(table)


def print_spans(spans: Sequence["LinkedSpan"]) -> None:
    table = new_table(["text", "concept_id", "label", "negated", "decision"], [])
    for span in spans:
        table.add_row(span.text, span.concept_id, span.label, "yes" * span.negated, span.decision)
    print_table(table)


def print_explanation(explanation: "Explanation") -> None:
    table = new_table(["token", *explanation.adapters], [])
    by_token = zip(*explanation.weights, strict=True)
    for token, layers in zip(explanation.tokens, by_token, strict=True):
        table.add_row(_cell(token), *map(_sparkline, zip(*layers, strict=True)))
    print_table(table)
    print("\nThe mean weight, and a bar for each layer from the first to the last.")


def print_source_summary(partitions: Iterable["ReadResult"], is_clinical: bool) -> None:
    """Prints the number of rows in each table as JSON, and shows the first rows."""
    from keblm_ray.sources.tables import Tally

    counts, tally, first = Counter[str](), Tally(), dict[str, list[dict[str, object]]]()
    for reading in partitions:
        tally += reading.tally
        for name, table in reading.tables.items():
            counts[name] += len(table)
            first[name] = (first.get(name, []) + table[:PREVIEW_ROWS].to_pylist())[:PREVIEW_ROWS]
    print(json.dumps(counts, indent=2), flush=True)
    for name, rows in first.items():
        if is_clinical and name == "documents":
            rows = [row | {"text": f"({len(str(row['text'])):,} characters)"} for row in rows]
        if rows:
            print_note(f"\n{name}", *_aligned(rows))
    print_note(f"\nRead {tally.records:,} records.", *tally.expected(), *tally.warnings())
    print_note(*(f"Skipped a file. {reason}" for reason in tally.skipped))


def print_source_rows(partitions: Iterable["ReadResult"], table: str) -> None:
    from keblm_ray.sources.tables import Tally

    tally = Tally()
    for reading in partitions:
        tally += reading.tally
        for batch in reading.tables[table].to_batches(4096):
            for row in batch.to_pylist():
                print(json.dumps(row))
    print_note(*tally.warnings(), *(f"Skipped a file. {reason}" for reason in tally.skipped))


def _candidate_cells(candidate: Candidate) -> list[str]:
    tie = f" (ties with {candidate.ties:,})" if candidate.ties else ""
    name = "" if candidate.name == candidate.label else candidate.name
    return [candidate.concept_id + tie, candidate.label, name, f"{candidate.score:.3f}"]


def _sparkline(weights: tuple[float, ...]) -> str:
    bars = "".join(BARS[round(weight * (len(BARS) - 1))] for weight in weights)
    return f"{sum(weights) / len(weights):4.0%} {bars}"


def _aligned(rows: list[dict[str, object]]) -> list[str]:
    lines = [list(rows[0]), *([_cell(cell, PREVIEW_CELL) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _cell(value: object, limit: int = MAX_CELL) -> str:
    """Returns a user's value as a terminal can safely show it, in at most `limit` characters."""
    text = ", ".join(value) if isinstance(value, list) else str(value)
    start = printable(text[:limit])
    return start if len(text) <= limit else f"{start[:-1]}…"
