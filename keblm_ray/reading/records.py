"""A table of any kind: delimited text, a workbook, JSON or Parquet."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain

from keblm_ray.errors import InputError
from keblm_ray.reading.files import InputFile
from keblm_ray.reading.finding import warn_once
from keblm_ray.reading.headers import NO_KEYS, by_header, by_position, stands_out
from keblm_ray.reading.keys import TableKeys
from keblm_ray.reading.objects import Json, Objects, Parquet
from keblm_ray.reading.sheets import Sheet
from keblm_ray.reading.workbooks import WORKBOOKS

Records = Sheet | Objects

JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv", ".parquet", *JSON, *WORKBOOKS, ".xls", ".ods")
"""The last two only to be refused as tables, rather than read as lines of text."""
TABLE_NAMES = (r".*\.(csv|tsv|jsonl|ndjson|parquet)", r".*\.(xlsx|xlsm|json)")
"""Beside the first kinds, the second are often their originals or their metadata."""


def open_records(
    file: InputFile,
    *layouts: Sequence[str],
    optional: Collection[str] = (),
    keys: TableKeys = NO_KEYS,
    positions: Sequence[int] = (),
) -> Records:
    """By the file's name. It should have the columns of one of `layouts`, and may have `optional`.

    With `positions`, columns are called by their numbers, and those are the ones that are read.
    """
    if file.suffix in JSON:
        return Json(file, dict.fromkeys(chain(optional, *layouts)), keys.root)
    if file.suffix == ".parquet":
        return Parquet(file)
    if not positions:
        return by_header(file, *layouts, keys=keys)
    sheet = by_position(file, max(positions), keys)
    if keys.header is not False and any(stands_out(sheet, each - 1) for each in positions):
        if keys.header is None:
            problem = "this may be a header or a row. Say which with the key header: true or false"
            raise sheet.error(sheet.line + 1, problem)
        warn_once(f"{file}: line {sheet.line + 1} is read as a row, though it looks like a header.")
    return sheet


def positions_in(columns: Iterable[str | int]) -> list[int]:
    columns = list(columns)
    positions = [each for each in columns if isinstance(each, int)]
    if 0 < len(positions) < len(columns):
        raise InputError("columns: give them all by name, or all by position.")
    return positions


def items_of(
    records: Records,
    columns: Sequence[str],
    prose: Collection[str],
    keys: TableKeys,
    separators: Mapping[str, str] | None = None,
) -> Iterable[tuple[int, dict[str, list[str]] | None]]:
    """The items of each row's cells by column, or None for a row that the keys leave out."""
    filters = list(filter(records.has, keys.filter_columns))
    names, is_kept = list(dict.fromkeys([*columns, *filters])), keys.row_filter()
    if isinstance(records, Sheet):
        rows = records.items(names, prose)
    else:
        rows = records.items(names, any_type=set(filters).difference(columns))
    for number, cells in rows:
        row = dict(zip(names, cells, strict=True))
        for column, separator in (separators or {}).items():
            if column in row:
                row[column] = split_items(row[column], separator)
        yield number, row if not filters or is_kept(row) else None


def split_items(items: list[str], separator: str) -> list[str]:
    return [part for item in items for part in map(str.strip, item.split(separator)) if part]
