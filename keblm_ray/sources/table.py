"""A user's own CSV, TSV, workbook, JSON or Parquet. A file's columns say which tables it fills."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import Field, JsonValue, StringConstraints

from keblm_ray.config.settings import Name
from keblm_ray.errors import InputError
from keblm_ray.reading.files import InputFile
from keblm_ray.reading.finding import warn_once
from keblm_ray.reading.keys import Columns, TableKeys, Text
from keblm_ray.reading.records import TABLE_NAMES, items_of
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.table_columns import LAYOUTS, ColumnMap, OpenTable
from keblm_ray.sources.table_rows import RowMaker
from keblm_ray.sources.tables import RawRows

Ours = Literal["concept_id", "name", "types", "text", "head_id", "relation", "tail_id", "doc_id"]
Filled = Annotated[str, StringConstraints(min_length=1)]


class Table(TableKeys, Source):
    tables = ("concepts", *LAYOUTS)
    file_names = ("|".join(TABLE_NAMES),)
    value_before_added: ClassVar[dict[str, JsonValue]] = {
        **Source.value_before_added,
        **TableKeys.value_before_added,
        "split": {},
        "relations": {},
    }
    version = 2
    correction = (
        "Version 1 took ids that a spreadsheet had rounded and rows that a stray separator had "
        "shifted, and passed over the workbooks and JSON files in a folder."
    )

    format: Literal["table"] = "table"
    namespace: Name = "table"
    columns: dict[Ours, Columns] = Field(default={})
    """What the files call our columns, or their positions from 1: `{concept_id: code, name: [term,
    synonyms]}`. A dot leads into a nested field."""
    split: dict[Text, Filled] = Field(default={})
    """What separates several values within the cells of a file's column: `{synonyms: ";"}`."""
    relations: dict[Text, Filled] = Field(default={})
    """The words for coded relations, `{116680003: is a}`, or for a column of `tail_id` where there
    is no column of relations, `{parent: is a}`."""

    @cached_property
    def provides(self) -> tuple[str, ...]:
        tables, found = set[str](), set[str]()
        for opened in self._each_opened():
            tables.update(opened.tables)
            found.update(opened.read, filter(opened.records.has, self.filter_columns))
        if tables:
            self._check_named_columns(found)
        return tuple(name for name in self.tables if name.replace("concepts", "names") in tables)

    @property
    def needs_names(self) -> bool:
        return "names" not in self.provides and self.provides != ("documents",)

    def check(self) -> None:
        _ = self.provides

    def inputs(self) -> list[Input]:
        """Beside other tables, a workbook or JSON may be the original of one, or no table."""
        files = self.files()
        stems = {file.stem for file in files if file.is_named(TABLE_NAMES[0])}

        def is_taken(file: InputFile) -> bool:
            if not stems or file.is_named(TABLE_NAMES[0]):
                return True
            return file.stem not in stems and self._fills_a_table(file)

        return [(file,) for file in filter(is_taken, files)]

    def inputs_of_version(self, version: int) -> list[Input]:
        files = self.files() if version == 1 else []
        return [(file,) for file in files if file.is_named(TABLE_NAMES[0])] or self.inputs()

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        opened, left_out = self._map.open(file, self), 0
        maker, prose = RowMaker(opened, self.relations), self._map.theirs("text")
        for number, cells in items_of(opened.records, opened.read, prose, self, self.split):
            rows.tally.records += 1
            if cells is None:
                left_out += 1
            else:
                maker.add(number, cells, rows)
        if left_out == rows.tally.records:
            rows.tally.suspect("where or unless keeps no row of a file", left_out)
        else:
            rows.tally.drop("where or unless leaves it out", left_out)

    @property
    def _map(self) -> ColumnMap:
        given = {str(k): own if isinstance(own, list) else [own] for k, own in self.columns.items()}
        return ColumnMap(given, self.relations)

    def _each_opened(self) -> Iterator[OpenTable]:
        for [file] in self.inputs():
            try:
                yield self._map.open(file, self)
            except InputError:
                if not self.skip_bad_files:
                    raise

    def _fills_a_table(self, file: InputFile) -> bool:
        try:
            self._map.open(file, self)
        except InputError as error:
            warn_once(f"Passed over a file. {error}")
            return False
        return True

    def _check_named_columns(self, found: set[str]) -> None:
        """A misspelt one would silently give no rows, or filter none."""
        lacking = f"no file of {self.path} has the column"
        for ours in self.columns:
            for column in set(self._map.theirs(ours)) - found:
                table = next((name for name, own in LAYOUTS.items() if ours in own), "names")
                needs = self._map.needs(table)
                raise InputError(f"columns.{ours}: {lacking} {column}, with all of {needs}.")
        for key in ("where", "unless", "split"):
            for column in getattr(self, key).keys() - found:
                unread = ", or the key columns does not name it" if key == "split" else ""
                raise InputError(f"{key}: {lacking} {column}{unread}.")
