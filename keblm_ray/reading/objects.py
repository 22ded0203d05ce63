"""JSON and Parquet, read as a `Sheet` is. A column may be a path into nested fields."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from keblm_ray.errors import InputError
from keblm_ray.reading.files import MAX_LINE, InputFile
from keblm_ray.reading.json_files import first_character, json_lines, read_json
from keblm_ray.reading.keys import as_cell
from keblm_ray.reading.sheets import Row, plain

Numbered = tuple[int, Any]
LOOK_AHEAD = 10_000
"""Objects of JSON Lines in which a column must appear."""
_ROOT = "name the field that holds the rows with the key root, or the columns key and value"


class Objects:
    file: InputFile
    unit: str

    def has(self, *columns: str) -> bool:
        raise NotImplementedError

    def error(self, number: int, problem: str) -> InputError:
        return self.file.line_error(number, problem, self.unit)

    def rows(self, columns: Sequence[str], prose: Collection[str] = ()) -> Iterator[Row]:
        for number, cells in self.raw_rows(columns):
            yield number, [cell.strip() for cell in cells]

    def raw_rows(self, columns: Sequence[str], any_type: Collection[str] = ()) -> Iterator[Row]:
        """The columns `any_type` may hold what is not text, such as a date."""
        for number, cells in self._items(columns, any_type):
            for column, items in zip(columns, cells, strict=True):
                if len(items) > 1:
                    raise self.error(number, f"{column} is a list. Give each of its items a row")
            yield number, ["".join(items) for items in cells]

    def items(
        self, columns: Sequence[str], any_type: Collection[str] = ()
    ) -> Iterator[tuple[int, list[list[str]]]]:
        """With each cell as a list of those of its items that are not empty."""
        for number, cells in self._items(columns, any_type):
            yield number, [[*filter(None, map(str.strip, items))] for items in cells]

    def _objects(self, columns: Sequence[str]) -> Iterable[Numbered]:
        raise NotImplementedError

    def _items(
        self, columns: Sequence[str], any_type: Collection[str]
    ) -> Iterator[tuple[int, list[list[str]]]]:
        for number, row in self._objects(columns):
            cells = [values_at(row, column) or [] for column in columns]
            for column, values in zip(columns, cells, strict=True):
                for value in values:
                    if type(value) is str and len(value) > MAX_LINE:
                        raise self.error(number, f"{column} has over {MAX_LINE:,} characters")
                    if type(value) not in (str, int) and column not in any_type:
                        how = f". Name a field, as in {column}.name" if type(value) is dict else ""
                        raise self.error(number, f"{column} is not text or a whole number{how}")
            yield number, [list(map(as_cell, values)) for values in cells]


class Json(Objects):
    """A list of objects, an object on each line, or one object whose entries are the rows."""

    def __init__(self, file: InputFile, wanted: Collection[str], root: str | None) -> None:
        """`wanted` are all the columns that may be asked for."""
        self.file, self._whole = file, _whole_list(file, wanted, root)
        self.unit = "line" if self._whole is None else "item"
        self._absent = list(wanted)
        for _, row in islice(self._all(), LOOK_AHEAD if self._whole is None else None):
            self._absent = [column for column in self._absent if values_at(row, column) is None]
        self._present = set(wanted).difference(self._absent)

    def has(self, *columns: str) -> bool:
        return self._present.issuperset(columns)

    def _objects(self, columns: Sequence[str]) -> Iterator[Numbered]:
        for number, row in self._all():
            for column in self._absent if number > LOOK_AHEAD else ():
                if values_at(row, column):
                    problem = f"it has {column}, and none of the first {LOOK_AHEAD:,} objects has"
                    raise self.error(number, f"{problem}. Add it to the first, as null")
            yield number, row

    def _all(self) -> Iterator[Numbered]:
        if self._whole is not None:
            return enumerate(self._whole, start=1)
        advice = f". If the file is one object, {_ROOT}" if self.file.suffix == ".json" else ""
        return json_lines(self.file, advice)


class Parquet(Objects):
    unit = "row"

    def __init__(self, file: InputFile) -> None:
        self.file = file
        with self._open() as table:
            self._example = _example_of(pa.struct(table.schema_arrow))

    def has(self, *columns: str) -> bool:
        return all(values_at(self._example, column) is not None for column in columns)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """With the columns in which those lie, as the file names them."""
        own = [
            name
            for name, example in self._example.items()
            if any(values_at({name: example}, column) is not None for column in columns)
        ]
        with self._open() as table:
            yield from table.iter_batches(4096, columns=own, use_threads=False)

    def _objects(self, columns: Sequence[str]) -> Iterator[Numbered]:
        try:
            rows = (row for batch in self.batches(columns) for row in batch.to_pylist())
            yield from enumerate(rows, start=1)
        except UnicodeDecodeError:
            raise self.file.error("has text that is not UTF-8") from None

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            with self.file.open_seekable() as stream:
                yield pq.ParquetFile(stream)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise self.file.error(f"cannot be read as Parquet: {error}") from None


def values_at(value: object, path: str) -> list[object] | None:
    """Those at a dotted path, through any lists on the way. None if there is no such field.

    A number is a position in the innermost list, counting from 1.
    """
    found, pending, is_there = list[object](), [(value, path)], False
    while pending:
        value, path = pending.pop()
        step, _, rest = path.partition(".")
        if isinstance(value, list):
            if step.isdecimal() and not (value and isinstance(value[0], list)):
                pending += [(item, rest) for item in value[int(step) - 1 : int(step)]]
            else:
                pending += [(item, path) for item in reversed(value)]
                is_there = is_there or not path
        elif not path:
            is_there = True
            found += [] if value is None else [value]
        elif isinstance(value, dict):
            pending += _field(value, path) or _field(value, step, rest)
    return found if is_there else None


def _field(row: dict[str, object], name: str, rest: str = "") -> list[tuple[object, str]]:
    """In any spelling, as in a header."""
    if name in row:
        return [(row[name], rest)]
    return [(value, rest) for key, value in row.items() if plain(key) == plain(name)][:1]


def _whole_list(file: InputFile, wanted: Collection[str], root: str | None) -> list[object] | None:
    """The rows, unless the file has an object on each line."""
    if file.suffix != ".json":
        return None
    by_entry = "key" in wanted and any(each.partition(".")[0] == "value" for each in wanted)
    if not (root or by_entry or first_character(file) == "["):
        return None
    rows = read_json(file)
    if root and not (rows := values_at(rows, root)):
        raise file.error(f"has nothing under the root {root}")
    if by_entry:
        objects = rows if isinstance(rows, list) else [rows]
        if len(objects) == 1 and isinstance(objects[0], dict) and "key" not in objects[0]:
            return [{"key": key, "value": value} for key, value in objects[0].items()]
    return rows if isinstance(rows, list) else [rows]


def _example_of(type: pa.DataType) -> Any:
    """A value with all the fields of the type."""
    if pa.types.is_struct(type):
        return {field.name: _example_of(field.type) for field in type}
    return _example_of(type.value_type) if hasattr(type, "value_field") else None
