"""Which of a file's columns are ours, and so which tables the file fills."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain

from keblm_ray.errors import InputError
from keblm_ray.reading.files import InputFile
from keblm_ray.reading.headers import NoHeader
from keblm_ray.reading.keys import TableKeys
from keblm_ray.reading.records import Records, open_records, positions_in
from keblm_ray.sources.tables import SCHEMAS

LAYOUTS = {name: SCHEMAS[name].names for name in ("names", "descriptions", "triples", "documents")}


@dataclass(frozen=True)
class OpenTable:
    records: Records
    tables: list[str]
    columns: dict[str, list[str]]
    """For each of our columns that those tables have, the file's."""

    @property
    def read(self) -> list[str]:
        return list(chain(*self.columns.values()))


@dataclass(frozen=True)
class ColumnMap:
    given: dict[str, list[str | int]]
    """By our column, where the files have another name for it."""
    worded: Collection[str]
    """What the key `relations` has words for."""

    def theirs(self, ours: str) -> list[str]:
        return list(map(str, self.given.get(ours, [ours])))

    def needs(self, table: str) -> str:
        return f"{', '.join(self._first_of_each(table))} for {table}"

    def open(self, file: InputFile, keys: TableKeys) -> OpenTable:
        ours = [*chain(*LAYOUTS.values()), "types"]
        optional = [*chain(*map(self.theirs, ours)), *keys.filter_columns]
        layouts = list(map(self._first_of_each, LAYOUTS))
        positions = positions_in(chain(*self.given.values()))
        try:
            records = open_records(
                file, *layouts, optional=optional, keys=keys, positions=positions
            )
        except NoHeader as error:
            raise error if positions else self._no_table(file) from None
        present = {each: list(filter(records.has, self.theirs(each))) for each in ours}
        tables = [table for table in LAYOUTS if all(map(present.get, self._layout(table)))]
        if not tables:
            raise self._no_table(file)
        used = list(chain(*map(self._layout, tables)))
        if "names" in tables and present["types"]:
            used.append("types")
        return OpenTable(records, tables, {each: present[each] for each in used})

    def _layout(self, table: str) -> list[str]:
        """Ours. A column of tails that has words of its own needs no column of relations."""
        are_worded = all(column in self.worded for column in self.theirs("tail_id"))
        needs_relation = "relation" in self.given or not are_worded
        return [ours for ours in LAYOUTS[table] if ours != "relation" or needs_relation]

    def _first_of_each(self, table: str) -> list[str]:
        return [self.theirs(ours)[0] for ours in self._layout(table)]

    def _no_table(self, file: InputFile) -> InputError:
        return file.error(
            f"has the columns of no table: {'; '.join(map(self.needs, LAYOUTS))}. Give the names "
            "of yours, or without a header their positions, under the key columns, as in "
            "columns: {concept_id: code, name: term} or {concept_id: 1, name: 2}"
        )
