"""Turns a table that a program gives, from pandas or Arrow, into a Parquet file for the readers.

Every cell becomes text, as in a CSV file, so the types that a library has chosen make no
difference. A copy's folder is named by a hash of those cells, and stands for its content.
"""

import hashlib
import json
import math
import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Protocol, Self, get_args

import numpy as np
import pyarrow as pa

from keblm_ray.config.settings import validate
from keblm_ray.errors import GIVEN, InputError
from keblm_ray.sources.base import Source
from keblm_ray.sources.dictionaries import COLUMNS, has_names_first, name_source
from keblm_ray.sources.reading.objects import as_cell
from keblm_ray.sources.reading.records import TableKeys
from keblm_ray.sources.reading.sheets import normalize_title
from keblm_ray.sources.table import FIELDS, FieldName
from keblm_ray.store import Location, hashes
from keblm_ray.store.cache_files import is_whole, write_checksum
from keblm_ray.store.location import cache_folder

Keys = dict[str, Any]

ID_FIELDS = ("concept_id", "head_id", "tail_id", "doc_id")
DICTIONARY_FIELDS = (*COLUMNS, "types")
UNNAMED_INDEX = "index"
_FILTERS = ("where", "unless")
_TEXT = pa.large_string()


class AnyTable(Protocol):
    """A DataFrame has this method, and so has a table of Arrow or Polars."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


def is_table(value: object) -> bool:
    """Knows pandas' and Arrow's tables and columns, and those of libraries that speak Arrow."""
    return any(hasattr(value, name) for name in ("iloc", "__arrow_c_stream__", "__arrow_c_array__"))


def has_table(keys: object) -> bool:
    """Says whether a source or a split is a table, or has one as its `path`."""
    return is_table(keys.get("path") if isinstance(keys, Mapping) else keys)


def is_missing(value: object) -> bool:
    """Knows None, NaN, NumPy's masked value, and pandas' NA and NaT, without importing pandas."""
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    pandas = sys.modules.get("pandas")
    is_of_pandas = pandas is not None and (value is pandas.NA or value is pandas.NaT)
    return value is None or value is np.ma.masked or is_of_pandas


def as_plain(value: Any, key: str = "") -> Any:
    """Returns a copy with only YAML's types, and with tables where a path may stand."""
    if isinstance(value, Mapping):
        if key in _FILTERS:
            value = {name: _filter_values(item) for name, item in value.items()}
        return {str(name): as_plain(item, str(name)) for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple | range):
        return list(map(as_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _filter_values(values: Any) -> Any:
    """Lists any collection, such as a column's `unique()`, which would else count as one value."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.to_pylist()
    if isinstance(values, str | bytes | Mapping | set | frozenset) or not isinstance(
        values, Iterable
    ):
        return values
    return list(values)


def named_columns(table: Any, alone: str = "text") -> list[tuple[str, Any]]:
    """Returns a table's columns with their titles. A single column gets the title `alone`."""
    if hasattr(table, "iloc"):
        if table.ndim == 1:
            return [(alone, table)]
        return [(str(title), column) for title, column in table.items()]
    rows = pa.chunked_array(table if hasattr(table, "__arrow_c_stream__") else [pa.array(table)])
    if not pa.types.is_struct(rows.type):
        return [(alone, rows)]
    return list(zip((field.name for field in rows.type), rows.flatten(), strict=True))


@dataclass(frozen=True)
class GivenTable:
    """Holds the columns of a program's table as text."""

    cells: pa.Table

    @classmethod
    def of(
        cls, columns: list[tuple[str, Any]], usual: Collection[str], keys: Keys, whole: bool = False
    ) -> Self:
        """Takes only what a reader would take, unless the copy is to be `whole`.

        A reader takes the `usual` columns and those that its `keys` name, from the rows that its
        filters keep. The rest may be private, and is no reason to train again.
        """
        filters = validate(TableKeys, {key: keys[key] for key in _FILTERS if key in keys})
        renamed = _renamed(keys)
        wanted = _titles([*usual, *renamed], renamed) | _titles(filters.filter_columns, {})
        ids, cells = _titles(ID_FIELDS, renamed), dict[str, pa.Array]()
        for title, column in columns:
            if (name := normalize_title(title)) in wanted:
                if name in map(normalize_title, cells):
                    raise InputError(f"the table has two columns called {title}. Drop one.")
                cells[title] = _checked_text(title, column, is_id=name in ids)
            elif whole and title not in cells:
                cells[title] = _text_or_nothing(column)
        if not cells:
            titles = ", ".join(dict.fromkeys(map(str, _flat(renamed.get(f, f) for f in usual))))
            raise InputError(
                f"the table has none of the columns {titles}. Rename yours, or give their names "
                "under the key columns, as in {'path': table, 'columns': {'concept_id': 'code'}}."
            )
        if not len(table := pa.table(cells)):
            raise InputError("the table has no rows.")
        return cls(_with_kept_rows(table, filters))

    def has(self, title: str) -> bool:
        return normalize_title(title) in map(normalize_title, self.cells.column_names)

    @cached_property
    def digest(self) -> str:
        """Returns a hash of the titles and the cells, whatever the order of the columns."""
        digest = hashlib.sha256()
        for title in sorted(self.cells.column_names):
            column = self.cells[title].combine_chunks()
            digest.update(json.dumps([title, len(column)]).encode())
            if column.type != _TEXT:
                digest.update(json.dumps(column.to_pylist(), sort_keys=True).encode())
                continue
            # Each call of `link` hashes its dictionary, so plain text is hashed where it lies.
            column = column.fill_null("")
            _, offsets, text = column.buffers()
            ends = np.frombuffer(offsets, "<i8")[column.offset :][: len(column) + 1]
            digest.update(np.diff(ends).tobytes())
            digest.update(text[ends[0] : ends[-1]])
        return digest.hexdigest()

    def file(self, folder: Location, name: str) -> Location:
        """Returns the place of its copy below a folder."""
        return folder / f"{GIVEN}/{self.digest}/{name}.parquet"

    def write(self, file: Location) -> None:
        file.write_table(self.cells)
        write_checksum(file)


def dictionary_source(dictionary: Any) -> Source:
    """Returns the source of a dictionary. A table's names are cached, as those of a file are."""
    if not has_table(dictionary):
        return name_source(dictionary)
    try:
        table, keys = source_table(dictionary, is_dictionary=True)
    except InputError as error:
        raise InputError(f"dictionary: {error}") from None
    if not is_whole(file := table.file(cache_folder() / "dictionaries", "dictionary")):
        table.write(file)
    return name_source(keys | {"path": file.uri})


def source_table(source: object, is_dictionary: bool = False) -> tuple[GivenTable, Keys]:
    """Returns the table of a source or a dictionary, and its other keys."""
    keys = as_plain(source) if isinstance(source, Mapping) else {"path": source}
    if keys.get("format", "table") not in ("table", "two-column" if is_dictionary else "text"):
        raise InputError(
            f"a table is no file of {keys['format']}. Leave out format, and give the names of its "
            "columns under the key columns."
        )
    keys["format"] = "table"
    columns = table_columns(keys.pop("path"), keys, "name" if is_dictionary else "text")
    if is_dictionary:
        if "columns" not in keys and len(columns) == 2:
            keys["columns"] = _id_and_name(columns)
        elif renamed := _renamed(keys):  # A source may have more fields.
            keys["columns"] = {
                field: titles
                for field, titles in renamed.items()
                if field in DICTIONARY_FIELDS or field not in get_args(FieldName)
            }
        return GivenTable.of(columns, DICTIONARY_FIELDS, keys), keys
    table = GivenTable.of(columns, _fields_read([title for title, _ in columns], keys), keys)
    return _with_document_ids(table, keys), keys


def table_columns(table: Any, keys: Keys, alone: str = "text") -> list[tuple[str, Any]]:
    """Returns the columns and then the index. If `keys` give positions, those are the titles."""
    columns, given = named_columns(table, alone), list(_flat(_renamed(keys).values()))
    if given and all(type(title) is int for title in given):
        return [(str(place), column) for place, (_, column) in enumerate(columns, start=1)]
    if getattr(table, "ndim", 2) == 1 and table.name in given:
        columns = [(table.name, table)]
    return columns + _index_columns(table, taken=[title for title, _ in columns])


def _fields_read(titles: list[str], keys: Keys) -> Sequence[str]:
    """Returns the fields of the tables that the columns fill. Beside notes, `name` is none."""
    present = set(map(normalize_title, titles))
    filled = {field for field in get_args(FieldName) if _titles([field], _renamed(keys)) & present}
    read = [
        f for of_table in FIELDS.values() if {of_table[0], of_table[-1]} <= filled for f in of_table
    ]
    read += ["types"] * ("name" in read)
    return read or (["text"] if "text" in filled else get_args(FieldName))


def _renamed(keys: Keys) -> Mapping[str, Any]:
    """Returns the key `columns`. If it is no mapping, its reader will say so."""
    return keys["columns"] if isinstance(keys.get("columns"), Mapping) else {}


def _index_columns(table: Any, taken: Sequence[str]) -> list[tuple[str, Any]]:
    """An index of numbers without a name only counts the rows that a table once had."""
    columns = []
    for level, name in enumerate(table.index.names if hasattr(table, "iloc") else ()):
        values = table.index.get_level_values(level)
        title = UNNAMED_INDEX if name is None else str(name)
        is_data = name is not None or values.inferred_type == "string"
        if is_data and normalize_title(title) not in map(normalize_title, taken):
            columns.append((title, values))
    return columns


def _id_and_name(columns: list[tuple[str, Any]]) -> dict[str, str]:
    """Returns the key `columns` of a dictionary that has just two, as a file may have."""
    titles = [title for title, _ in columns]
    first, second = (_text_or_nothing(column[:100]).to_pylist() for _, column in columns)
    is_swapped = titles[1] == UNNAMED_INDEX or has_names_first(titles, first, second)
    return dict(zip(COLUMNS, titles[::-1] if is_swapped else titles, strict=True))


def _with_document_ids(table: GivenTable, keys: Keys) -> GivenTable:
    """Lets texts without any id be documents, each known by its hash as in a file of text."""
    renamed = _renamed(keys)
    has_id = any(field in renamed or table.has(field) for field in ID_FIELDS)
    wanted = _titles(["text"], renamed)
    texts = [table.cells[t] for t in table.cells.column_names if normalize_title(t) in wanted]
    if has_id or len(texts) != 1 or texts[0].type != _TEXT:
        return table
    ids = pa.array(hashes(texts[0].fill_null("").cast(pa.string()))).cast(_TEXT)
    if any(type(title) is int for title in _flat(renamed.values())):
        keys["columns"] = {field: list(map(str, _flat([at]))) for field, at in renamed.items()}
    return GivenTable(table.cells.append_column("doc_id", ids))


def _titles(fields: Iterable[str], renamed: Mapping[str, Any]) -> set[str]:
    """Returns the columns in which these fields lie. A dot may lead into a nested field."""
    paths = list(map(str, _flat(renamed.get(field, field) for field in fields)))
    return {normalize_title(title) for path in paths for title in (path, path.partition(".")[0])}


def _flat(values: Iterable[Any]) -> Iterable[Any]:
    return chain.from_iterable(v if isinstance(v, list | tuple) else [v] for v in values)


def _with_kept_rows(table: pa.Table, keys: TableKeys) -> pa.Table:
    """Empties the rows that the filters leave out. They stay, so that others keep their numbers."""
    titles = {normalize_title(title): title for title in table.column_names}
    found = {name: titles.get(normalize_title(name)) for name in keys.filter_columns}
    filters = {name: table[title] for name, title in found.items() if title}
    if not filters or any(column.type != _TEXT for column in filters.values()):
        return table
    is_kept, rows = keys.row_filter(), pa.table(filters).to_pylist()
    is_out = [not is_kept({name: [cell or ""] for name, cell in row.items()}) for row in rows]
    places = pa.array(np.arange(len(rows)), mask=np.array(is_out))
    return pa.table(
        {t: table[t] if t in found.values() else table[t].take(places) for t in table.column_names}
    )


class _LostDigitsError(Exception):
    """A number is no longer the id that it was read from."""


def _checked_text(title: str, column: Any, is_id: bool) -> pa.Array:
    try:
        return _as_text(column, is_id)
    except _LostDigitsError as error:
        advice = "Load that column as text, as with dtype=str"
        raise InputError(f"the table's column {title} has {error}. {advice}.") from None
    except (pa.ArrowException, UnicodeError, RecursionError):  # Their messages would quote a cell.
        problem = "has text that is not valid Unicode, or cells of unlike shapes"
        raise InputError(f"the table's column {title} {problem}.") from None


def _text_or_nothing(column: Any) -> pa.Array:
    """Empties a column that cannot be converted, since no reader is known to take it."""
    try:
        return _checked_text("", column, is_id=False)
    except InputError:
        return pa.nulls(len(column), _TEXT)


def _as_text(column: Any, is_id: bool) -> pa.Array:
    """Converts a whole column at once if it has one plain type, and else cell by cell."""
    if isinstance(column, pa.ChunkedArray):
        array = column
    else:
        try:
            array = pa.array(column, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError):  # As for numbers among strings.
            return _from_cells(column, is_id)
    if pa.types.is_dictionary(array.type):
        chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
        decoded = [_as_text(chunk.dictionary, is_id).take(chunk.indices) for chunk in chunks]
        return pa.chunked_array(decoded, decoded[0].type if decoded else _TEXT)
    if pa.types.is_floating(array.type):
        numbers = array.to_numpy(zero_copy_only=False)
        known = numbers[~np.isnan(numbers)]
        if not np.all(_is_exact(known) & (known == np.floor(known))):
            return _from_cells(numbers, is_id)
        array = pa.array(np.nan_to_num(numbers).astype(np.int64), mask=np.isnan(numbers))
    if pa.types.is_nested(array.type) or isinstance(array.type, pa.BaseExtensionType):
        return _from_cells(array.to_pylist(), is_id)
    if pa.types.is_timestamp(array.type):
        return _times_as_text(array)
    return array.cast(_TEXT)


def _times_as_text(times: pa.Array) -> pa.Array:
    """Writes times as pandas does in a CSV file: as dates if none has an hour."""
    import pyarrow.compute as pc

    text = pc.replace_substring_regex(times.cast(_TEXT), r"\.0+\b", "")
    has_hour = pc.any(pc.invert(pc.ends_with(text, " 00:00:00"))).as_py()
    return text if has_hour else pc.utf8_slice_codeunits(text, 0, len("2000-01-01"))


def _from_cells(values: Iterable[object], is_id: bool) -> pa.Array:
    cells = [_as_cell(value, is_id) for value in values]
    if any(isinstance(cell, list) for cell in cells):
        cells = [cell if isinstance(cell, list) else [cell] * bool(cell) for cell in cells]
    is_flat = not any(isinstance(cell, list | dict) for cell in cells)
    return pa.array(cells, _TEXT if is_flat else None)


def _as_cell(value: Any, is_id: bool) -> Any:
    """Returns text, or a list or a dict of such cells, or None for a missing value."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return None
    if isinstance(value, float | np.floating):
        return _spell_float(value, is_id)
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _as_cell(item, is_id=key in ID_FIELDS) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple | np.ndarray):
        return [_as_cell(item, is_id) for item in value]
    if isinstance(value, bytes):
        return value.decode()
    return as_cell(bool(value) if isinstance(value, np.bool_) else value)


def _is_exact(numbers: Any) -> Any:
    """Says of floats whether their type still tells each whole number from the next."""
    return np.spacing(abs(numbers)) <= 1


def _spell_float(value: float | np.floating, is_id: bool) -> str:
    """Writes 12.0 as 12, since one missing value makes pandas turn whole numbers into floats."""
    if not float(value).is_integer():
        if is_id:
            raise _LostDigitsError("ids with decimals, where 250.1 may once have been 250.10")
        return str(value)
    if is_id and not _is_exact(value):
        raise _LostDigitsError("ids that are too long for floats, so their last digits are lost")
    return str(int(value))
