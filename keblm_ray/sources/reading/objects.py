"""Reads JSON, and reads JSON and Parquet as tables whose columns are paths into nested fields.

JSON's numbers stay as they are written, since they are ids.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from keblm_ray.errors import InputError
from keblm_ray.sources.reading.files import MAX_LINE, InputFile
from keblm_ray.sources.reading.sheets import Row, normalize_title

LOOK_AHEAD = 10_000
"""In JSON Lines, a column must appear within this many objects."""
ROWS_AT_ONCE = 32
"""Parquet stores a repeated text once, so a small file may have the longest text in every row."""
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_VALID = "of valid text and not deeply nested"
_ROOT_ADVICE = (
    ". If the file is one object, name the field that holds the rows with the key root, or the "
    "columns key and value"
)


def read_json(file: InputFile) -> object:
    try:
        return _decode("".join(file.lines(limit=None)))
    except json.JSONDecodeError as error:
        advice = ". With an object on each line, its name should end in .jsonl"
        problem = f"this is not valid JSON: {error.msg}{advice if 'Extra' in error.msg else ''}"
        raise file.line_error(error.lineno, problem) from None
    except (ValueError, RecursionError):
        raise file.error(f"should be JSON {_VALID}") from None


def json_lines(file: InputFile, advice: str = "") -> Iterator[tuple[int, dict[str, object]]]:
    """Yields the number of each line that is not empty, and the object on it."""
    for number, line in enumerate(file.lines(), start=1):
        if not line.strip():
            continue
        try:
            value = _decode(line)
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise file.line_error(number, f"expected one whole JSON object, {_VALID}{advice}")
        yield number, value


def _decode(text: str) -> object:
    value = _DECODER.decode(text)
    if "\\ud" in text or "\\uD" in text:
        json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair is no character.
    return value


def as_cell(value: object) -> str:
    """Returns a value from YAML, JSON or Parquet as a delimited file would spell it."""
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


class ObjectTable(ABC):
    """Reads a table whose rows are objects. It has the `has`, `rows` and `error` of a `Sheet`."""

    file: InputFile
    unit: str

    @abstractmethod
    def has(self, *columns: str) -> bool: ...

    @abstractmethod
    def _objects(self, columns: Sequence[str]) -> Iterator[tuple[int, Any]]: ...

    def error(self, number: int, problem: str) -> InputError:
        return self.file.line_error(number, problem, self.unit)

    def rows(self, columns: Sequence[str], prose: Collection[str] = ()) -> Iterator[Row]:
        for number, cells in self.raw_rows(columns):
            yield number, [cell.strip() for cell in cells]

    def raw_rows(self, columns: Sequence[str], any_type: Collection[str] = ()) -> Iterator[Row]:
        """Yields the cells as they are stored, and refuses one with several items."""
        for number, cells in self.items(columns, any_type):
            for column, items in zip(columns, cells, strict=True):
                if len(items) > 1:
                    raise self.error(number, f"{column} is a list. Give each of its items a row")
            yield number, ["".join(items) for items in cells]

    def items(
        self, columns: Sequence[str], any_type: Collection[str]
    ) -> Iterator[tuple[int, list[list[str]]]]:
        """Yields each cell as a list. Only the columns `any_type` may hold a date or the like."""
        for number, row in self._objects(columns):
            cells = [_values_at(row, column) or [] for column in columns]
            for column, values in zip(columns, cells, strict=True):
                for value in values:
                    if type(value) is str and len(value) > MAX_LINE:
                        raise self.error(number, f"{column} has over {MAX_LINE:,} characters")
                    if type(value) not in (str, int) and column not in any_type:
                        how = f". Name a field, as in {column}.name" if type(value) is dict else ""
                        raise self.error(number, f"{column} is not text or a whole number{how}")
            yield number, [list(map(as_cell, values)) for values in cells]


class JsonTable(ObjectTable):
    """Reads a list of objects, an object on each line, or one object whose entries are the rows."""

    def __init__(self, file: InputFile, wanted: Collection[str], root: str | None) -> None:
        """Finds which of `wanted`, all the columns that may be asked for, the file has."""
        self.file, self._loaded = file, _load_rows(file, wanted, root)
        self.unit = "line" if self._loaded is None else "item"
        self._absent = list(wanted)
        for _, row in islice(self._numbered(), LOOK_AHEAD if self._loaded is None else None):
            self._absent = [column for column in self._absent if _values_at(row, column) is None]
        self._present = set(wanted).difference(self._absent)

    def has(self, *columns: str) -> bool:
        return self._present.issuperset(columns)

    def _objects(self, columns: Sequence[str]) -> Iterator[tuple[int, Any]]:
        for number, row in self._numbered():
            for column in self._absent if number > LOOK_AHEAD else ():
                if _values_at(row, column):
                    problem = f"it has {column}, and none of the first {LOOK_AHEAD:,} objects has"
                    raise self.error(number, f"{problem}. Add it to the first, as null")
            yield number, row

    def _numbered(self) -> Iterator[tuple[int, Any]]:
        if self._loaded is not None:
            return enumerate(self._loaded, start=1)
        return json_lines(self.file, _ROOT_ADVICE if self.file.suffix == ".json" else "")


class ParquetTable(ObjectTable):
    unit = "row"

    def __init__(self, file: InputFile) -> None:
        self.file = file
        with self._open() as table:
            groups = map(table.metadata.row_group, range(table.metadata.num_row_groups))
            file.check_unpacked(sum(group.total_byte_size for group in groups))
            self.metadata = table.schema_arrow.metadata or {}
            self._example = _example_value(pa.struct(table.schema_arrow))

    def has(self, *columns: str) -> bool:
        return all(_values_at(self._example, column) is not None for column in columns)

    def objects(self, columns: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yields each row's number, and its whole values under `columns`, which may be absent."""
        for number, row in self._objects(columns):
            yield number, {name: value for name in columns for value, _ in _field(row, name)}

    def batches(self, columns: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
        """Yields the top-level fields in which `columns` lie, under the file's names for them."""
        fields = [
            name
            for name, example in self._example.items()
            if any(_values_at({name: example}, column) is not None for column in columns)
        ]
        with self._open() as table:
            yield from table.iter_batches(rows, columns=fields, use_threads=False)

    def _objects(self, columns: Sequence[str]) -> Iterator[tuple[int, Any]]:
        try:
            rows = (row for batch in self.batches(columns, ROWS_AT_ONCE) for row in _rows_of(batch))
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


def _rows_of(batch: pa.RecordBatch) -> Iterable[dict[str, Any]]:
    """Converts a large batch row by row, so that a long cell is refused before the next."""
    if batch.nbytes <= MAX_LINE:
        return batch.to_pylist()
    return (batch.slice(place, 1).to_pylist()[0] for place in range(len(batch)))


def _values_at(value: object, path: str) -> list[object] | None:
    """Returns the values at a dotted path, through any lists, or None if there is no such field.

    A number is a position in the innermost list, counting from 1.
    """
    found, pending, exists = list[object](), [(value, path)], False
    while pending:
        value, path = pending.pop()
        step, _, rest = path.partition(".")
        if isinstance(value, list):
            if step.isdecimal() and not (value and isinstance(value[0], list)):
                pending += [(item, rest) for item in value[int(step) - 1 : int(step)]]
            else:
                pending += [(item, path) for item in reversed(value)]
                exists = exists or not path
        elif not path:
            exists = True
            found += [] if value is None else [value]
        elif isinstance(value, dict):
            pending += _field(value, path) or _field(value, step, rest)
    return found if exists else None


def _field(row: dict[str, object], name: str, rest: str = "") -> list[tuple[object, str]]:
    """Finds a field in any spelling, as in a header, and pairs its value with the path's rest."""
    if name in row:
        return [(row[name], rest)]
    wanted = normalize_title(name)
    return [(value, rest) for key, value in row.items() if normalize_title(key) == wanted][:1]


def _load_rows(file: InputFile, wanted: Collection[str], root: str | None) -> list[object] | None:
    """Returns all rows of a JSON file, or None if it has an object on each line."""
    if file.suffix != ".json":
        return None
    by_entry = "key" in wanted and any(column.partition(".")[0] == "value" for column in wanted)
    filled_lines = filter(None, map(str.lstrip, file.lines(limit=None)))
    if not (root or by_entry or next(filled_lines, "").startswith("[")):
        return None
    content = read_json(file)
    if root and not (content := _values_at(content, root)):
        raise file.error(f"has nothing under the root {root}")
    rows = content if isinstance(content, list) else [content]
    if by_entry and len(rows) == 1 and isinstance(rows[0], dict) and "key" not in rows[0]:
        return [{"key": key, "value": value} for key, value in rows[0].items()]
    return rows


def _example_value(type: pa.DataType) -> Any:
    """Returns a value that has all the fields of the type."""
    if pa.types.is_struct(type):
        return {field.name: _example_value(field.type) for field in type}
    return _example_value(type.value_type) if hasattr(type, "value_field") else None
