"""A source's tables, parsed once and kept as Parquet."""

from dataclasses import dataclass

import pyarrow as pa

from keblm_ray.sources.base import Source
from keblm_ray.storage import Location, Record


class TableCounts(Record):
    rows: dict[str, int]
    dropped: dict[str, int]


@dataclass(frozen=True)
class SourceTables:
    source: Source
    sha256: str
    """Of the source's file."""
    folder: Location

    @property
    def is_done(self) -> bool:
        return (self.folder / "counts.json").exists()

    def build(self) -> None:
        reading = self.source.read()
        for name, table in reading.tables.items():
            (self.folder / f"{name}.parquet").write_table(table)
        rows = {name: len(table) for name, table in reading.tables.items()}
        TableCounts(rows=rows, dropped=reading.dropped).write(self.folder / "counts.json")

    def counts(self) -> TableCounts:
        return TableCounts.read(self.folder / "counts.json")

    def read(self, table: str) -> pa.Table:
        return (self.folder / f"{table}.parquet").read_table()
