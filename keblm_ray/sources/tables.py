"""The tables that every source is read into, and the raw rows that they are made from."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keblm_ray.sources.tally import Tally

Tables = dict[str, pa.Table]
Sink = Callable[[str, pa.Table], None]


def strings(*names: str) -> pa.Schema:
    return pa.schema([(name, pa.string()) for name in names])


SCHEMAS: dict[str, pa.Schema] = {
    "concepts": strings("concept_id", "name").append(pa.field("types", pa.list_(pa.string()))),
    "names": strings("concept_id", "name"),
    "descriptions": strings("concept_id", "text"),
    "triples": strings("head_id", "relation", "tail_id"),
    "documents": strings("doc_id", "text"),
    "xrefs": strings("concept_id", "kind", "other_id"),
}
ALTERNATIVE, XREF = "alternative", "xref"
"""Kinds. An alternative id means the concept itself. A cross-reference may be only near it."""

RAW: dict[str, pa.Schema] = {
    "names": SCHEMAS["names"].append(pa.field("rank", pa.int16())),
    "types": strings("concept_id", "type"),
    **{name: SCHEMAS[name] for name in ("descriptions", "triples", "documents", "xrefs")},
}
"""What readers give. The first column is an id, and all rows with that id are settled together."""
PREFERRED, SYNONYM = 0, 1
"""Ranks. A concept's preferred name is the first of those with its lowest rank."""

BATCH = 4096


class RawRows:
    """Takes a reader's rows, and hands them on in batches, so that no file is in memory whole."""

    def __init__(self, schemas: dict[str, pa.Schema], sink: Sink, names_only: bool = False) -> None:
        self.schemas, self.sink, self.tally = schemas, sink, Tally()
        self.names_only = names_only
        """A reader may then pass over the files that have no names."""
        self._rows: dict[str, list[tuple[object, ...]]] = {name: [] for name in schemas}

    def add(self, table: str, *row: object) -> None:
        self._rows[table].append(row)
        if len(self._rows[table]) == BATCH:
            self.flush()

    def add_text(self, table: str, id: str, text: str, *rest: object) -> None:
        if text:
            self.add(table, id, text, *rest)
        else:
            self.tally.suspect(f"empty text for {table}")

    def add_columns(self, table: str, *columns: Sequence[object] | pa.Array | str | int) -> None:
        """A single value stands for a column of it."""
        rows = len(columns[0])  # type: ignore[arg-type]
        whole = [pa.repeat(x, rows) if isinstance(x, str | int) else x for x in columns]
        if not (self.names_only and table in ("descriptions", "triples", "documents")):
            self.sink(table, pa.table(whole, schema=self.schemas[table]))

    def flush(self) -> None:
        for name, rows in self._rows.items():
            if rows:
                self.add_columns(name, *zip(*rows, strict=True))
                rows.clear()


def settle(raw: Tables, tally: Tally) -> Tables:
    """The tables, from all the raw rows of some ids, which are in the order of the files."""
    rows = {
        name: distinct(raw[name].select(schema.names), tally, f"repeated row of {name}")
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


def distinct(table: pa.Table, tally: Tally, otherwise: str) -> pa.Table:
    kept = first_of_each(table, table.column_names)
    tally.drop(otherwise, len(table) - len(kept))
    return kept


def first_of_each(table: pa.Table, columns: Sequence[str]) -> pa.Table:
    """The first row for each value of `columns`, in the table's order."""
    numbered = table.select(columns).append_column("row", pa.array(np.arange(len(table))))
    first = numbered.group_by(columns, use_threads=False).aggregate([("row", "min")])
    return table.take(np.sort(first["row_min"].to_numpy()))
