"""A user's own CSV, TSV, JSON Lines or Parquet. A file's columns say which tables it fills."""

from functools import cached_property
from typing import Literal

from pydantic import Field

from keblm_ray.config.settings import Name
from keblm_ray.errors import InputError
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.delimited import NoHeader
from keblm_ray.sources.records import Records, open_records
from keblm_ray.sources.tables import PREFERRED, SCHEMAS, SYNONYM, RawRows
from keblm_ray.store import Location

Column = Literal["concept_id", "name", "types", "text", "head_id", "relation", "tail_id", "doc_id"]
LAYOUTS = {name: schema.names for name, schema in SCHEMAS.items() if name != "concepts"}


class Table(Source):
    tables = tuple(SCHEMAS)
    file_names = r".*\.(csv|tsv|jsonl|ndjson|parquet)"

    format: Literal["table"] = "table"
    namespace: Name = "table"
    columns: dict[Column, str] = Field(default={})
    """What the files call our columns, where that differs: `{concept_id: code, name: term}`."""

    @cached_property
    def provides(self) -> tuple[str, ...]:
        found = set()
        for [file] in self.inputs():
            try:
                found.update(self._open(file)[1])
            except InputError:
                if not self.skip_bad_files:
                    raise
        return tuple(name for name in SCHEMAS if name.replace("concepts", "names") in found)

    @property
    def needs_names(self) -> bool:
        return "names" not in self.provides and self.provides != ("documents",)

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        records, tables = self._open(file)
        has_types = "names" in tables and records.has(self._theirs("types"))
        ours = list(dict.fromkeys(column for name in tables for column in LAYOUTS[name]))
        ours += ["types"] if has_types else []
        theirs = [self._theirs(column) for column in ours]
        for _, cells in records.rows(theirs, prose=[self._theirs("text")]):
            rows.tally.records += 1
            row = dict(zip(ours, cells, strict=True))
            for name in tables:
                values = [row[column] for column in LAYOUTS[name]]
                if not all(values):
                    rows.tally.drop(f"an empty cell in a row of {name}")
                elif name == "names":  # With types, it lists concepts under their preferred names.
                    rows.add(name, *values, PREFERRED if has_types else SYNONYM)
                else:
                    rows.add(name, *values)
            for type in filter(None, map(str.strip, row.get("types", "").split("|"))):
                rows.add("types", row["concept_id"], type)

    def _theirs(self, column: str) -> str:
        return self.columns.get(column, column)  # type: ignore[call-overload]

    def _open(self, file: Location) -> tuple[Records, list[str]]:
        layouts = {name: list(map(self._theirs, columns)) for name, columns in LAYOUTS.items()}
        try:
            records = open_records(file, *layouts.values(), lists=[self._theirs("types")])
            if tables := [name for name, columns in layouts.items() if records.has(*columns)]:
                return records, tables
        except NoHeader:
            pass
        needs = "; ".join(f"{', '.join(columns)} for {name}" for name, columns in layouts.items())
        raise InputError(
            f"{file} has the columns of no table: {needs}. If yours have other names, give them "
            "under the key columns, as in columns: {concept_id: code}."
        )
