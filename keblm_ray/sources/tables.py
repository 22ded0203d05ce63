"""Defines the tables that every source is read into, and the raw rows that they are made from."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keblm_ray.store.hashing import quick_hashes

Tables = dict[str, pa.Table]
Sink = Callable[[str, pa.Table], None]
"""A sink is called with a table's name and a batch of its rows."""


def string_schema(*names: str) -> pa.Schema:
    return pa.schema([(name, pa.string()) for name in names])


_NAMES = string_schema("concept_id", "name")
SCHEMAS: dict[str, pa.Schema] = {
    "concepts": _NAMES.append(pa.field("types", pa.list_(pa.string()))),
    "names": _NAMES,
    "descriptions": string_schema("concept_id", "text"),
    "triples": string_schema("head_id", "relation", "tail_id"),
    "documents": string_schema("doc_id", "text"),
    "xrefs": string_schema("concept_id", "kind", "other_id"),
}
ID_COLUMNS = ("concept_id", "head_id", "tail_id")
ALTERNATIVE, XREF = "alternative", "xref"
"""Of the two kinds of `xrefs`, the first means the concept itself, and the second may be near."""

RAW: dict[str, pa.Schema] = {
    "names": _NAMES.append(pa.field("rank", pa.int16())),
    "types": string_schema("concept_id", "type"),
    **{name: SCHEMAS[name] for name in ("descriptions", "triples", "documents", "xrefs")},
}
"""Readers give these rows. The first column is an id, whose rows are all settled together."""
PREFERRED, SYNONYM = 0, 1
"""Names have a rank. A concept's preferred name is the first with its lowest rank."""
RELATION_WITHOUT_WORDS = "relation that is only a code, whose words the key relations can give"
RELATION_CODE = re.compile(r"(?:\S*[:/#])?(?:[A-Za-z]{0,3}\d+|[A-Za-z]+_\d{3,})")
"""A relation such as `BFO:0000050` or `116680003` teaches a model nothing."""

BATCH = 4096


@dataclass
class Tally:
    """Counts what was read, what was left out, and what of that a user should look at."""

    records: int = 0
    """Records are the files' units: rows, stanzas or citations."""
    dropped: Counter[str] = field(default_factory=Counter)
    skipped: list[str] = field(default_factory=list)
    """Each file that `skip_bad_files` left out has its error here."""
    suspicious: Counter[str] = field(default_factory=Counter)
    """A sound file, read with the right keys, would not have this part of `dropped`."""
    doubts: Counter[str] = field(default_factory=Counter)
    """These entries were kept, though they may be misread."""

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: value + vars(other)[name] for name, value in vars(self).items()})

    def drop(self, reason: str, count: int = 1) -> None:
        if count:
            self.dropped[reason] += count

    def suspect(self, reason: str, count: int = 1) -> None:
        """Counts entries as dropped, for a reason that points to a fault."""
        if count:
            self.dropped[reason] += count
            self.suspicious[reason] += count

    def doubt(self, reason: str, count: int = 1) -> None:
        if count:
            self.doubts[reason] += count

    def keep(
        self, table: pa.Table, mask: pa.Array | np.ndarray, otherwise: str, suspicious: bool = False
    ) -> pa.Table:
        """Returns the rows of `mask`, and counts the others as dropped for that reason."""
        kept = table.filter(mask)
        (self.suspect if suspicious else self.drop)(otherwise, len(table) - len(kept))
        return kept

    def expected(self) -> Iterator[str]:
        """Yields a sentence for each reason that is not suspicious."""
        for reason, count in sorted((self.dropped - self.suspicious).items()):
            yield f"Dropped {count:,}: {reason}."

    def warnings(self) -> Iterator[str]:
        for reason, count in sorted(self.suspicious.items()):
            yield f"Dropped {count:,}, which is suspicious: {reason}."
        for reason, count in sorted(self.doubts.items()):
            yield f"Check {count:,}: {reason}."


class RawRows:
    """Takes a reader's rows, and hands them on in batches, so that no file is in memory whole."""

    def __init__(self, schemas: dict[str, pa.Schema], sink: Sink, names_only: bool = False) -> None:
        self.schemas, self.sink, self.tally = schemas, sink, Tally()
        self.names_only = names_only
        """If true, only a dictionary is wanted, so files without names need not be read."""
        self._rows: dict[str, list[tuple[object, ...]]] = {name: [] for name in schemas}

    def add(self, table: str, *row: object) -> None:
        """Adds one row, as in `add("names", "D1", "Fever", PREFERRED)`. `RAW` has the columns."""
        self._rows[table].append(row)
        if len(self._rows[table]) == BATCH:
            self.flush()

    def add_text(self, table: str, id: str, text: str, *rest: object) -> None:
        """Adds one row, or counts it as suspicious if its text is empty."""
        if text:
            self.add(table, id, text, *rest)
        else:
            self.tally.suspect(f"empty text for {table}")

    def add_columns(self, table: str, *columns: Sequence[object] | pa.Array | str | int) -> None:
        """Adds many rows at once. A single value stands for a column that repeats it."""
        rows = len(columns[0])  # type: ignore[arg-type]
        arrays = [pa.repeat(col, rows) if isinstance(col, str | int) else col for col in columns]
        if not (self.names_only and table in ("descriptions", "triples", "documents")):
            self.sink(table, pa.table(arrays, schema=self.schemas[table]))

    def flush(self) -> None:
        for name, rows in self._rows.items():
            if rows:
                self.add_columns(name, *zip(*rows, strict=True))
                rows.clear()


def distinct_rows(table: pa.Table, tally: Tally, otherwise: str) -> pa.Table:
    """Returns each row of texts once, and counts the repeats as dropped for that reason."""
    # Grouping is slow, so only the rows that share a hash with another are compared.
    mixed = reduce(lambda so_far, cells: 3 * so_far + cells, map(quick_hashes, table.columns))
    ordered = np.sort(mixed)
    may_repeat = pc.is_in(mixed, pa.array(ordered[1:][ordered[1:] == ordered[:-1]]))
    suspects = np.flatnonzero(may_repeat)
    is_kept = np.ones(len(table), bool)
    is_kept[suspects] = False
    is_kept[suspects[_first_rows(table.take(suspects))]] = True
    kept = table if is_kept.all() else table.filter(is_kept)
    tally.drop(otherwise, len(table) - len(kept))
    return kept


def drop_duplicates(table: pa.Table, columns: Sequence[str]) -> pa.Table:
    """Returns the first row for each value of `columns`, in the table's order."""
    return table.take(_first_rows(table.select(columns)))


def _first_rows(table: pa.Table) -> np.ndarray:
    numbered = table.append_column("row", pa.array(np.arange(len(table))))
    first = numbered.group_by(table.column_names, use_threads=False).aggregate([("row", "min")])
    return np.sort(first["row_min"].to_numpy())


def settle_rows(raw: Tables, tally: Tally) -> Tables:
    """Makes the tables from all the raw rows of some ids, which are in the order of the files."""
    tables = {
        name: distinct_rows(raw[name].select(schema.names), tally, f"repeated row of {name}")
        for name, schema in SCHEMAS.items()
        if name != "concepts"
    }
    preferred = drop_duplicates(raw["names"].sort_by("rank"), ["concept_id"])
    types = drop_duplicates(raw["types"], RAW["types"].names).sort_by("type")
    types = types.group_by("concept_id", use_threads=False).aggregate([("type", "list")])
    is_named = pc.is_in(types["concept_id"], preferred["concept_id"])
    types = tally.keep(types, is_named, "concept without a name")
    lists = types["type_list"].take(pc.index_in(preferred["concept_id"], types["concept_id"]))
    columns = [preferred["concept_id"], preferred["name"], lists.fill_null([])]
    return {"concepts": pa.table(columns, schema=SCHEMAS["concepts"]), **tables}
