"""Reads a user's CSV, TSV, workbook, JSON or Parquet. A file's columns say which tables it fills.

A *field* is a column of one of our tables, such as `concept_id`, and a *column* is one of the
user's file. The key `columns` says which columns fill each field.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from keblm_ray.config.settings import Name
from keblm_ray.errors import InputError
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.sources.reading.folders import warn_once
from keblm_ray.sources.reading.records import (
    TABLE_NAMES,
    Cells,
    Columns,
    NoHeaderError,
    Records,
    TableKeys,
    TextOrNumber,
    column_positions,
    filtered_rows,
    open_records,
    split_items,
)
from keblm_ray.sources.tables import (
    PREFERRED,
    RELATION_CODE,
    RELATION_WITHOUT_WORDS,
    SCHEMAS,
    SYNONYM,
    RawRows,
    Tally,
)

FieldName = Literal[
    "concept_id", "name", "types", "text", "head_id", "relation", "tail_id", "doc_id"
]
NonEmpty = Annotated[str, StringConstraints(min_length=1)]
FIELDS = {name: SCHEMAS[name].names for name in ("names", "descriptions", "triples", "documents")}
_MONTH = "Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec"
_CONVERTED = re.compile(rf"\d\d?-({_MONTH})|({_MONTH})-\d\d|\d{{4}}-\d\d-\d\d|#N/A|#[A-Z/0]+[!?]")


def doubt_converted_cells(id: str, name: str, tally: Tally) -> None:
    """Counts what a spreadsheet has converted: the gene SEPT2 to 2-Sep, or "-itis" to #NAME?."""
    if _CONVERTED.fullmatch(id) or _CONVERTED.fullmatch(name):
        tally.doubt("id or name that a spreadsheet may have made a date or an error")


@dataclass(frozen=True)
class _TableFile:
    """Turns each row of an open file into rows of the tables that it fills."""

    records: Records
    tables: list[str]
    columns: dict[str, list[str]]
    """Each field of those tables is filled from these columns of the file."""
    relations: Mapping[str, str]

    @property
    def columns_read(self) -> list[str]:
        return list(chain(*self.columns.values()))

    def add_row(self, number: int, cells: Cells, rows: RawRows) -> None:
        unfilled = []
        for table in self.tables:
            id = self._only_item(number, cells, FIELDS[table][0])
            if not (id and (items := self._items(cells, FIELDS[table][-1]))):
                unfilled.append(table)
            elif table == "names":
                self._add_names(id, items, cells, rows)
            elif table == "triples":
                self._add_triples(id, self._only_item(number, cells, "relation"), cells, rows)
            else:
                for text in items:
                    rows.add(table, id, text)
        for table in unfilled:  # Not every concept has a definition, but every row has something.
            drop = rows.tally.suspect if unfilled == self.tables else rows.tally.drop
            drop(f"an empty cell in a row of {table}")

    def _add_names(self, id: str, names: list[str], cells: Cells, rows: RawRows) -> None:
        # With types or synonyms beside it, a row lists a concept under its preferred name.
        is_listed = "types" in self.columns or len(self.columns["name"]) > 1
        for place, name in enumerate(names):
            rows.add("names", id, name, PREFERRED if is_listed and not place else SYNONYM)
            if "|" in name:
                rows.tally.doubt("name with a bar in it, at which the key split can split it")
            doubt_converted_cells(id, name, rows.tally)
        for type in split_items(self._items(cells, "types"), "|"):
            rows.add("types", id, type)

    def _add_triples(self, head: str, stated: str, cells: Cells, rows: RawRows) -> None:
        for column in self.columns["tail_id"]:
            relation = stated if "relation" in self.columns else column
            is_code = relation not in self.relations and bool(RELATION_CODE.fullmatch(relation))
            for tail in cells[column]:
                if not relation:
                    rows.tally.suspect("an empty cell in a row of triples")
                elif is_code and self.relations:
                    rows.tally.suspect(RELATION_WITHOUT_WORDS)
                else:
                    rows.tally.doubt(RELATION_WITHOUT_WORDS, is_code)
                    rows.add("triples", head, self.relations.get(relation, relation), tail)

    def _items(self, cells: Cells, field: str) -> list[str]:
        return [item for column in self.columns.get(field, ()) for item in cells[column]]

    def _only_item(self, number: int, cells: Cells, field: str) -> str:
        first, *others = self._items(cells, field) or [""]
        if others:
            raise self.records.error(number, f"{field} is a list. Give each of its items a row")
        return first


class Table(TableKeys, Source):
    tables = ("concepts", *FIELDS)
    file_names = ("|".join(TABLE_NAMES),)
    version = 3
    correction = (
        "Version 1 took ids that a spreadsheet had rounded and rows that a stray separator had "
        "shifted, and passed over the workbooks and JSON files in a folder. Version 2 made one "
        "text of the rows between two stray quotation marks, and read a workbook's merged cells "
        "and its formulas without a value as empty."
    )

    format: Literal["table"] = "table"
    namespace: Name = "table"
    columns: dict[FieldName, Columns] = Field(default={})
    """The files' names for our columns, or their positions from 1: `{concept_id: code, name: [term,
    synonyms]}`. A dot leads into a nested field."""
    split: dict[TextOrNumber, NonEmpty] = Field(default={})
    """The separator of several values within the cells of a file's column: `{synonyms: ";"}`."""
    relations: dict[TextOrNumber, NonEmpty] = Field(default={})
    """The words for coded relations, `{116680003: is a}`, or for a column of `tail_id` where there
    is no column of relations, `{parent: is a}`."""

    @cached_property
    def provides(self) -> tuple[str, ...]:
        tables, found = set[str](), set[str]()
        for [file] in self.inputs():
            try:
                opened = self._open(file)
            except InputError:
                if self.skip_bad_files:
                    continue
                raise
            tables.update(opened.tables)
            found.update(opened.columns_read, filter(opened.records.has, self.filter_columns))
        if tables:
            self._check_named_columns(found)
        return tuple(name for name in self.tables if name.replace("concepts", "names") in tables)

    @property
    def needs_names(self) -> bool:
        return "names" not in self.provides and self.provides != ("documents",)

    def check(self) -> None:
        _ = self.provides

    def inputs(self) -> list[Input]:
        """Passes over a workbook or JSON file that is another table's original, or is no table."""
        files = self.files()
        stems = {file.stem for file in files if file.is_named(TABLE_NAMES[0])}

        def is_taken(file: InputFile) -> bool:
            if not stems or file.is_named(TABLE_NAMES[0]):
                return True
            try:
                return file.stem not in stems and bool(self._open(file))
            except InputError as error:
                warn_once(f"Passed over a file. {error}")
                return False

        return [(file,) for file in filter(is_taken, files)]

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        opened, prose, left_out = self._open(file), self._columns_for("text"), 0
        filtered = filtered_rows(opened.records, opened.columns_read, prose, self, self.split)
        for number, cells in filtered:
            rows.tally.records += 1
            if cells is None:
                left_out += 1
            else:
                opened.add_row(number, cells, rows)
        if left_out == rows.tally.records:
            rows.tally.suspect("where or unless keeps no row of a file", left_out)
        else:
            rows.tally.drop("where or unless leaves it out", left_out)

    def _open(self, file: InputFile) -> _TableFile:
        wanted = {field: self._columns_for(field) for field in [*chain(*FIELDS.values()), "types"]}
        optional = [*chain(*wanted.values()), *self.filter_columns]
        positions = column_positions(list(chain(*map(_as_list, self.columns.values()))))
        layouts = map(self._layout, FIELDS)
        try:
            records = open_records(
                file, *layouts, optional=optional, keys=self, positions=positions
            )
        except NoHeaderError as error:
            raise error if positions else self._no_table_error(file) from None
        present = {field: list(filter(records.has, wanted[field])) for field in wanted}
        tables = [table for table in FIELDS if all(map(present.get, self._needed_fields(table)))]
        if not tables:
            raise self._no_table_error(file)
        fields = list(chain(*map(self._needed_fields, tables)))
        if "names" in tables and present["types"]:
            fields.append("types")
        columns = {field: present[field] for field in fields}
        return _TableFile(records, tables, columns, self.relations)

    def _columns_for(self, field: str) -> list[str]:
        return list(map(str, _as_list(self.columns.get(field, field))))  # type: ignore[call-overload]

    def _needed_fields(self, table: str) -> list[str]:
        """Leaves out `relation` if the key `relations` has words for each column of tails."""
        are_worded = all(column in self.relations for column in self._columns_for("tail_id"))
        needs_relation = "relation" in self.columns or not are_worded
        return [field for field in FIELDS[table] if field != "relation" or needs_relation]

    def _layout(self, table: str) -> list[str]:
        """Returns the columns that a header must have to fill the table."""
        return [self._columns_for(field)[0] for field in self._needed_fields(table)]

    def _no_table_error(self, file: InputFile) -> InputError:
        layouts = "; ".join(f"{', '.join(self._layout(table))} for {table}" for table in FIELDS)
        return file.error(
            f"has the columns of no table: {layouts}. Give the names of yours, or without a header "
            "their positions, under the key columns, as in "
            "columns: {concept_id: code, name: term} or {concept_id: 1, name: 2}"
        )

    def _check_named_columns(self, found: set[str]) -> None:
        """Refuses a misspelt column, which would silently give no rows, or filter none."""
        lacking = f"no file of {self.path} has the column"
        for field in self.columns:
            for column in set(self._columns_for(field)) - found:
                table = next((table for table in FIELDS if field in FIELDS[table]), "names")
                needs = f"{', '.join(self._layout(table))} for {table}"
                raise InputError(f"columns.{field}: {lacking} {column}, with all of {needs}.")
        for key in ("where", "unless", "split"):
            for column in getattr(self, key).keys() - found:
                unread = ", or the key columns does not name it" if key == "split" else ""
                raise InputError(f"{key}: {lacking} {column}{unread}.")


def _as_list(columns: str | int | list[str | int]) -> list[str | int]:
    return columns if isinstance(columns, list) else [columns]
