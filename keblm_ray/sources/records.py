"""JSON Lines and Parquet, read as a `Sheet` is: every cell as text."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import pyarrow as pa

from keblm_ray.errors import InputError
from keblm_ray.sources.delimited import Sheet, plain
from keblm_ray.sources.files import MAX_LINE, line_error, read_lines, suffix_of
from keblm_ray.store import Location

Row = dict[str, object]
JSON_LINES, WORKBOOKS = (".jsonl", ".ndjson", ".json"), (".xlsx", ".xls", ".ods")
TABLES = (".csv", ".tsv", ".parquet", *JSON_LINES, *WORKBOOKS)


class _Objects:
    header: dict[str, str]
    """The file's spelling of each plain column name."""
    unit: str

    def __init__(self, file: Location, lists: Collection[str]) -> None:
        self.file, self.lists = file, lists

    def has(self, *columns: str) -> bool:
        return all(plain(column) in self.header for column in columns)

    def rows(
        self, columns: Sequence[str], prose: Collection[str] = ()
    ) -> Iterator[tuple[int, list[str]]]:
        for number, cells in self.raw_rows(columns):
            yield number, [cell.strip() for cell in cells]

    def raw_rows(
        self, columns: Sequence[str], any_type: str | None = None
    ) -> Iterator[tuple[int, list[str]]]:
        """The column `any_type` may hold what is not text, such as a date."""
        for number, row in self._objects([self.header[plain(column)] for column in columns]):
            if any_type and (cell := row.get(plain(any_type))) is not None:
                row[plain(any_type)] = str(cell)
            yield number, [self._text(row.get(plain(each)), number, each) for each in columns]

    def _objects(self, columns: list[str]) -> Iterator[tuple[int, Row]]:
        raise NotImplementedError

    def _text(self, cell: object, number: int, column: str) -> str:
        items = [item for item in (cell if isinstance(cell, list) else [cell]) if item is not None]
        if isinstance(cell, list) and column not in self.lists:
            problem = "is a list. Give each of its items a row of its own"
        elif not all(type(item) in (str, int) for item in items):
            problem = "is not text or a whole number"
        elif len(text := "|".join(map(str, items))) > MAX_LINE:
            problem = f"is longer than {MAX_LINE:,} characters"
        else:
            return text
        raise InputError(f"{self.file}, {self.unit} {number}: {column} {problem}.")


class JsonLines(_Objects):
    """The first object gives the columns."""

    unit = "line"

    def __init__(self, file: Location, lists: Collection[str], known: Collection[str]) -> None:
        super().__init__(file, lists)
        _, first = next(self._lines(), (0, {}))
        self.header = {key: key for key in first}
        self._absent = [column for column in known if not self.has(column)]

    def _objects(self, columns: list[str]) -> Iterator[tuple[int, Row]]:
        for number, row in self._lines():
            for column in self._absent:
                if row.get(plain(column)):
                    problem = f"it has {column}, and the first object has not"
                    raise line_error(self.file, number, f"{problem}. Add it there, as null")
            yield number, row

    def _lines(self) -> Iterator[tuple[int, Row]]:
        decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
        for number, line in enumerate(read_lines(self.file), start=1):
            if not line.strip():
                continue
            try:
                row = decoder.decode(line)
                if "\\ud" in line.lower():
                    json.dumps(row, ensure_ascii=False).encode()  # Half a pair is no character.
                yield number, {plain(key): value for key, value in row.items()}
            except (ValueError, AttributeError, RecursionError):
                problem = "expected one whole JSON object, of valid text and not deeply nested"
                raise line_error(self.file, number, problem) from None


class Parquet(_Objects):
    unit = "row"

    def __init__(self, file: Location, lists: Collection[str]) -> None:
        super().__init__(file, lists)
        with self._open() as table:
            self.header = {plain(name): name for name in table.schema_arrow.names}

    def _objects(self, columns: list[str]) -> Iterator[tuple[int, Row]]:
        with self._open() as table:
            batches = table.iter_batches(4096, columns=list(set(columns)), use_threads=False)
            renamed = (each.rename_columns(list(map(plain, each.column_names))) for each in batches)
            yield from enumerate((row for each in renamed for row in each.to_pylist()), start=1)

    @contextmanager
    def _open(self) -> Iterator["pa.parquet.ParquetFile"]:
        try:
            with self.file.open_table() as table:
                yield table
        except UnicodeDecodeError:
            raise InputError(f"{self.file} has text that is not UTF-8.") from None
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self.file} cannot be read as Parquet: {error}") from None


Records = Sheet | JsonLines | Parquet


def open_records(file: Location, *layouts: Sequence[str], lists: Collection[str]) -> Records:
    """By the file's name. A list in one of the columns `lists` is joined with bars."""
    if (suffix := suffix_of(file)) in WORKBOOKS:
        raise InputError(f"{file} is a workbook. Save its sheet as CSV, in UTF-8.")
    if suffix in JSON_LINES:
        return JsonLines(file, lists, known=dict.fromkeys(chain(lists, *layouts)))
    if suffix == ".parquet":
        return Parquet(file, lists)
    return Sheet.with_columns(file, *layouts)
