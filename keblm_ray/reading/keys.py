"""The keys that say how a user's file is laid out, in a source or in a task."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from keblm_ray.config.settings import Settings


def known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name} is no encoding. Common ones are cp1252 and utf-16") from None
    return name.lower()


def _name_or_position(column: object) -> object:
    if not (type(column) is str and column) and not (type(column) is int and column > 0):
        raise ValueError("give a column's name, or its position, counting from 1")
    return column


def _one_or_several(columns: object) -> object:
    if isinstance(columns, list) and columns:
        return list(map(_name_or_position, columns))
    return _name_or_position(columns)


def as_cell(value: object) -> str:
    """A value from YAML, JSON or Parquet, as a delimited file would spell it."""
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _cells(values: object) -> list[str]:
    items = values if isinstance(values, list) else [values]
    if not items or any(isinstance(each, dict | list) for each in items):
        raise ValueError('give a value or a list of values. "" is an empty cell')
    return list(map(as_cell, items))


_Scalar = str | float | bool | None
Text = Annotated[str, Field(coerce_numbers_to_str=True)]
"""A position or a code may be given as a number."""
Encoding = Annotated[str, AfterValidator(known_encoding)]
Column = Annotated[str | int, BeforeValidator(_name_or_position)]
Columns = Annotated[str | int | list[str | int], BeforeValidator(_one_or_several)]
Values = Annotated[
    list[str], BeforeValidator(_cells, json_schema_input_type=_Scalar | list[_Scalar])
]


class TableKeys(Settings):
    value_before_added: ClassVar[dict[str, JsonValue]] = {
        **dict.fromkeys(["header", "delimiter", "sheet", "root"]),
        **{"where": {}, "unless": {}, "quoting": True},
    }

    where: dict[Text, Values] = Field(default={})
    """Keep only the rows with these values in the files' columns, in any letter case:
    `{active: 1, invalid_reason: "", domain: [Drug, Device]}`."""
    unless: dict[Text, Values] = Field(default={})
    """Leave out the rows with any of these values: `{status: retired}`."""
    header: bool | None = None
    """Whether there is a header to pass over, where `columns` are positions."""
    delimiter: Literal["\t", ",", ";", "|"] | None = None
    """What separates the cells. By default, the one that splits the header or the first rows."""
    quoting: bool = True
    """With `false`, a quotation mark is a character like any other."""
    sheet: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The sheet of a workbook, if several have the columns."""
    root: str | None = None
    """The field of a JSON object that holds the list of rows."""

    @property
    def filter_columns(self) -> list[str]:
        return list(dict.fromkeys([*self.where, *self.unless]))

    def row_filter(self) -> Callable[[Mapping[str, Sequence[str]]], bool]:
        """Whether a row is kept, given the items of its cells. It need not have every column."""
        rules = [
            (column, {_comparable(value) for value in values}, is_wanted)
            for filters, is_wanted in ((self.where, True), (self.unless, False))
            for column, values in filters.items()
        ]
        return lambda row: all(
            any(_comparable(item) in values for item in row[column] or [""]) == is_wanted
            for column, values, is_wanted in rules
            if column in row
        )


def _comparable(cell: str) -> str:
    """pandas writes 1.0 for 1, in a column that has empty cells."""
    return cell.strip().casefold().removesuffix(".0")
