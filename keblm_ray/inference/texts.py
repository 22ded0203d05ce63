"""Reads the texts for a model from a caller or a file, and cuts them into batches."""

import io
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple, TypeVar

from keblm_ray.errors import InputError
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.sources.reading.records import TABLE_SUFFIXES, NoHeaderError, Records, open_records
from keblm_ray.sources.reading.sheets import Sheet, normalize_title
from keblm_ray.sources.tables import Tally
from keblm_ray.tasks.formats.documents import read_pubtator_file

log = logging.getLogger(__name__)

T = TypeVar("T")
TEXTS_AT_ONCE, CHARACTERS_AT_ONCE = 8192, 2_000_000
"""These limit a batch. A corpus is stored in batches, so resuming one depends on them."""
TEXT_COLUMNS, PAIR_COLUMNS, ID_COLUMNS = ["text"], ["sentence1", "sentence2"], ["id", "doc_id"]


class Row(NamedTuple):
    line: int
    """The row starts on this line of its file."""
    texts: list[str]
    """Holds one text, or the two of a pair."""
    id: str | None = None

    def size(self) -> int:
        return sum(map(len, self.texts))


class Columns(NamedTuple):
    """Holds the columns of a table that the user has named."""

    texts: Sequence[str]
    id: str | None


def checked_texts(texts: Iterable[object]) -> Iterator[str]:
    if isinstance(texts, str | bytes):
        raise InputError("Give a list of texts, not one text.")
    if getattr(texts, "ndim", 1) > 1:  # A DataFrame would give the names of its columns.
        raise InputError("Give one column of texts, not a table.")
    return map(_checked_text, texts, count(1))


def checked_pair(pair: object) -> tuple[str, str]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError("This model labels pairs: give it a list of (first, second).")
    first, second = checked_texts(pair)
    return first, second


def in_batches(items: Iterable[T], size: Callable[[Any], int] = len) -> Iterator[list[T]]:
    """Yields batches that fit in memory. `size` counts an item's characters."""
    batch, characters = [], 0
    for item in items:
        batch.append(item)
        characters += size(item)
        if len(batch) == TEXTS_AT_ONCE or characters >= CHARACTERS_AT_ONCE:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def read_lines(file: InputFile) -> Iterator[str]:
    """Yields every line, even an empty or a very long one, so that outputs stay in step."""
    return _without_endings(file.lines(limit=None, newline="\n"))


def read_standard_input() -> Iterator[str]:
    try:
        with io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", newline="\n") as text:
            yield from _without_endings(text)
    except UnicodeDecodeError:
        raise InputError("Standard input is not UTF-8 text.") from None


def read_rows(file: InputFile, columns: Columns, are_pairs: bool = False) -> Iterator[Row]:
    """Reads the rows of a table, the abstracts of a PubTator file, or else the lines of a file.

    A file is a table if its name says so, or if the user has named a column.
    """
    usual = PAIR_COLUMNS if are_pairs else TEXT_COLUMNS
    if columns.texts and len(columns.texts) != len(usual):
        times = "twice, for the two texts of a pair" if are_pairs else "once"
        raise InputError(f"--column: for this model, give it {times}.")
    if any(columns) or file.suffix in TABLE_SUFFIXES:
        texts = columns.texts or usual
        with suppress(NoHeaderError):
            records = open_records(file, texts, optional=[*ID_COLUMNS, *filter(None, [columns.id])])
            if records.has(*texts):
                return _table_rows(records, texts, _id_column(records, texts, columns.id))
        if any(columns) or not (are_pairs and file.suffix == ".tsv"):
            raise file.error(f"has no header with {' and '.join(texts)}. Name yours with --column")
        log.warning(f"{file}: line 1 is read as a pair. If it is a header, give --column twice.")
    if are_pairs:
        return _pair_rows(file)
    if re.match(r"[^|\s]+\|[tT]\|", next(filter(str.strip, read_lines(file)), "")):
        abstracts = read_pubtator_file(file, Tally())
        return (Row(abstract.line, [abstract.text], abstract.id) for abstract in abstracts)
    return (Row(number, [line]) for number, line in enumerate(read_lines(file), start=1))


def _id_column(records: Records, texts: Sequence[str], asked: str | None) -> str | None:
    if asked and not records.has(asked):
        raise InputError(f"--id-column: {records.file} has no column {asked}.")
    taken = set(map(normalize_title, texts))
    unused = (name for name in ID_COLUMNS if normalize_title(name) not in taken)
    return asked or next(filter(records.has, unused), None)


def _table_rows(records: Records, texts: Sequence[str], id: str | None) -> Iterator[Row]:
    """Reads cells exactly as they are stored, so that offsets count from their first character."""
    rows: Iterable[tuple[int, list[str]]]
    if isinstance(records, Sheet):
        places = list(map(records.place, texts))
        places += [records.header.index(normalize_title(id))] if id else []
        rows = ((line, [cells[at] for at in places]) for line, cells in records.whole_rows())
    else:
        rows = records.raw_rows([*texts, id] if id else texts, any_type=[id or ""])
    return (Row(line, cells[: len(texts)], cells[-1] if id else None) for line, cells in rows)


def _pair_rows(file: InputFile) -> Iterator[Row]:
    for number, line in enumerate(read_lines(file), start=1):
        texts = line.split("\t") if line.strip() else ["", ""]
        if len(texts) != 2:
            raise file.line_error(number, "expected two texts with a tab between them")
        yield Row(number, texts)


def _without_endings(lines: Iterable[str]) -> Iterator[str]:
    """Strips line endings. A lone carriage return is one only if the file has no other kind."""
    for index, line in enumerate(lines):
        text = line.removesuffix("\n").removesuffix("\r")
        yield from [text] if index or line.endswith("\n") else text.split("\r")


def _checked_text(text: object, number: int) -> str:
    if not isinstance(text, str):
        raise InputError(f"Text {number:,} is a {type(text).__name__}, not a string.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"Text {number:,} is not valid Unicode.") from None
    return str(text)
