"""The five tables that every source is read into."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa


def _strings(*names: str) -> pa.Schema:
    return pa.schema([(name, pa.string()) for name in names])


SCHEMAS: dict[str, pa.Schema] = {
    "concepts": _strings("concept_id", "name").append(pa.field("types", pa.list_(pa.string()))),
    "names": _strings("concept_id", "name"),
    "descriptions": _strings("concept_id", "text"),
    "triples": _strings("head_id", "relation", "tail_id"),
    "documents": _strings("doc_id", "text"),
}


@dataclass(frozen=True)
class Reading:
    """What one file gave."""

    tables: dict[str, pa.Table]
    dropped: dict[str, int]
    """How many entries were left out, by reason."""


class TableBuilder:
    """Collects a file's rows, and counts what is left out. A repeated row is kept once."""

    def __init__(self, tables: Iterable[str]) -> None:
        self._rows: dict[str, dict[tuple[object, ...], None]] = {table: {} for table in tables}
        self._dropped: Counter[str] = Counter()

    def add(self, table: str, *row: object) -> None:
        if row in self._rows[table]:
            self.drop(f"repeated row of {table}")
        self._rows[table][row] = None

    def drop(self, reason: str) -> None:
        self._dropped[reason] += 1

    def finish(self) -> Reading:
        tables = {}
        for name, rows in self._rows.items():
            schema = SCHEMAS[name]
            columns = [[row[index] for row in rows] for index in range(len(schema))]
            tables[name] = pa.table(columns, schema=schema)
        return Reading(tables, dict(self._dropped))
