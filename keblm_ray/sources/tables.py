"""The five tables that every source is read into, and the raw rows that they are made from."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Tables = dict[str, pa.Table]


def strings(*names: str) -> pa.Schema:
    return pa.schema([(name, pa.string()) for name in names])


SCHEMAS: dict[str, pa.Schema] = {
    "concepts": strings("concept_id", "name").append(pa.field("types", pa.list_(pa.string()))),
    "names": strings("concept_id", "name"),
    "descriptions": strings("concept_id", "text"),
    "triples": strings("head_id", "relation", "tail_id"),
    "documents": strings("doc_id", "text"),
}

RAW: dict[str, pa.Schema] = {
    "names": SCHEMAS["names"].append(pa.field("rank", pa.int16())),
    "types": strings("concept_id", "type"),
    **{name: SCHEMAS[name] for name in ("descriptions", "triples", "documents")},
}
"""What readers give. The first column is an id, and all rows with that id are settled together."""
PREFERRED, SYNONYM = 0, 1
"""Ranks. A concept's preferred name is the first of those with its lowest rank."""

BATCH = 4096


@dataclass
class Tally:
    """What was read, and what was left out."""

    records: int = 0
    """The files' own units: rows, stanzas or citations."""
    dropped: Counter[str] = field(default_factory=Counter)
    """How many entries, by reason."""
    skipped: list[str] = field(default_factory=list)
    """What is wrong with each file that `skip_bad_files` left out."""

    def __add__(self, other: "Tally") -> "Tally":
        records, dropped = self.records + other.records, self.dropped + other.dropped
        return Tally(records, dropped, self.skipped + other.skipped)

    def drop(self, reason: str, count: int = 1) -> None:
        if count:
            self.dropped[reason] += count

    def keep(self, table: pa.Table, mask: pa.Array | np.ndarray, otherwise: str) -> pa.Table:
        kept = table.filter(mask)
        self.drop(otherwise, len(table) - len(kept))
        return kept

    def distinct(self, table: pa.Table, otherwise: str) -> pa.Table:
        kept = first_of_each(table, table.column_names)
        self.drop(otherwise, len(table) - len(kept))
        return kept


class RawRows:
    """Takes a reader's rows, and hands them on in batches, so that no file is in memory whole."""

    def __init__(
        self, schemas: dict[str, pa.Schema], sink: Callable[[str, pa.Table], None]
    ) -> None:
        self.schemas, self.sink, self.tally = schemas, sink, Tally()
        self._rows: dict[str, list[tuple[object, ...]]] = {name: [] for name in schemas}

    def add(self, table: str, *row: object) -> None:
        self._rows[table].append(row)
        if len(self._rows[table]) == BATCH:
            self.flush()

    def add_text(self, table: str, id: str, text: str, *rest: object) -> None:
        if text:
            self.add(table, id, text, *rest)
        else:
            self.tally.drop(f"empty text for {table}")

    def add_columns(self, table: str, *columns: Sequence[object] | pa.Array) -> None:
        self.sink(table, pa.table(list(columns), schema=self.schemas[table]))

    def flush(self) -> None:
        for name, rows in self._rows.items():
            if rows:
                self.add_columns(name, *zip(*rows, strict=True))
                rows.clear()


def settle(raw: Tables, tally: Tally) -> Tables:
    """The five tables, from all the raw rows of some ids, which are in the order of the files."""
    rows = {
        name: tally.distinct(raw[name].select(schema.names), f"repeated row of {name}")
        for name, schema in SCHEMAS.items()
        if name != "concepts"
    }
    preferred = first_of_each(raw["names"].sort_by("rank"), ["concept_id"])
    types = first_of_each(raw["types"], RAW["types"].names).sort_by("type")
    types = types.group_by("concept_id", use_threads=False).aggregate([("type", "list")])
    is_named = pc.is_in(types["concept_id"], preferred["concept_id"])
    types = tally.keep(types, is_named, "concept without a name")
    own = types["type_list"].take(pc.index_in(preferred["concept_id"], types["concept_id"]))
    columns = [preferred["concept_id"], preferred["name"], own.fill_null([])]
    return {"concepts": pa.table(columns, schema=SCHEMAS["concepts"]), **rows}


def first_of_each(table: pa.Table, columns: Sequence[str]) -> pa.Table:
    """The first row for each value of `columns`, in the table's order."""
    numbered = table.select(columns).append_column("row", pa.array(np.arange(len(table))))
    first = numbered.group_by(columns, use_threads=False).aggregate([("row", "min")])
    return table.take(np.sort(first["row_min"].to_numpy()))
