"""Reads the texts for a model from a caller or a file, and cuts them into batches."""

import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np

from keblm_ray.errors import InputError
from keblm_ray.sources.given_tables import is_missing, named_columns
from keblm_ray.sources.reading.files import MAX_LINE, InputFile
from keblm_ray.sources.reading.folders import warn_once
from keblm_ray.sources.reading.records import TABLE_SUFFIXES, NoHeaderError, Records, open_records
from keblm_ray.sources.reading.sheets import normalize_title
from keblm_ray.sources.tables import Tally
from keblm_ray.tasks.formats.documents import read_pubtator_file

T = TypeVar("T")
TEXTS_AT_ONCE, CHARACTERS_AT_ONCE = 8192, 2_000_000
"""These limit a batch. A corpus is stored in batches, so resuming one depends on them."""
TEXT_COLUMNS, ID_COLUMNS = [["text"]], ["id", "doc_id", "note_id"]
PAIR_COLUMNS = [["sentence1", "sentence2"], ["premise", "hypothesis"], ["text1", "text2"]]
_PAIR_TITLE = re.compile(
    r"(first|second|left|right|source|target)?(sent(ence)?|text|term|premise|hypothesis|question"
    r"|query|context|passage|answer|claim|evidence|pair|textpair|first|second|left|right|col|[sqt])?"
    r"([012ab]|one|two)?"
)
"""Matches what the two columns of pairs are usually called, once normalized."""
_BETWEEN_TITLES = re.compile(r"[,;|](?! )")
"""Prose has a space after these."""
_PUBTATOR_TITLE = re.compile(r"[^|\s]+\|[tT]\|")

Document = Literal["line", "file"]
"""Says what one text of a plain text file is."""


class Row(NamedTuple):
    line: int | None
    """The row starts on this line of its file. PubMed's abstracts have none."""
    texts: list[str]
    """Holds one text, or the two of a pair."""
    id: str | None = None
    file: str | None = None
    """In a folder, the row's file has this path."""

    def size(self) -> int:
        return sum(map(len, self.texts))


class Columns(NamedTuple):
    """Holds the columns of a table that the user has named."""

    texts: Sequence[str]
    id: str | None


def checked_texts(texts: Any) -> list[str]:
    """Takes any sequence or column of texts. A missing one is empty, as it is in a file."""
    if isinstance(texts, str | bytes):
        raise InputError("Give a list of texts, not one text.")
    # A DataFrame would give the names of its columns.
    if hasattr(texts, "columns") or getattr(texts, "ndim", 1) > 1:
        raise InputError("Give one column of texts, not a table.")
    return list(map(_checked_text, _items(texts), count(1)))


def checked_pairs(pairs: Any) -> list[tuple[str, str]]:
    """Takes a sequence of pairs, or a table with two columns or with those that a file may have."""
    if not hasattr(pairs, "columns"):
        return list(map(_checked_pair, _items(pairs), count(1)))
    columns = named_columns(pairs)
    titled = {normalize_title(title): column for title, column in columns}
    layouts = ([titled[t] for t in titles] for titles in PAIR_COLUMNS if set(titles) <= set(titled))
    if len(sides := next(layouts, [column for _, column in columns])) != 2:
        raise InputError("This model labels pairs: give it a table of just their two columns.")
    return list(zip(*map(checked_texts, sides), strict=True))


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


@dataclass(frozen=True)
class TextReader:
    """Reads a file's rows, in the same way for every command, here and on Ray."""

    columns: Columns
    document: Document | None = None
    """`TextFiles.reader` settles it, where it is None."""
    are_pairs: bool = False

    def __post_init__(self) -> None:
        if len(self.columns.texts) not in (0, 1 + self.are_pairs):
            times = "twice, for the two texts of a pair" if self.are_pairs else "once"
            raise InputError(f"--column: for this model, give it {times}.")
        if self.are_pairs and self.document == "file":
            raise InputError("--document: this model reads a pair from each line.")

    def with_document(self, document: Document) -> Self:
        return replace(self, document=document)

    def is_table(self, file: InputFile) -> bool:
        """Says whether a file is a table by its name, or because the user has named a column."""
        return any(self.columns) or file.suffix in TABLE_SUFFIXES

    def rows(self, file: InputFile, name: str) -> Iterator[Row]:
        """Reads a table, PubTator abstracts, or plain text. A whole file gets the id `name`."""
        first = "" if self.is_table(file) else next(filter(str.strip, _lines(file)), "")
        if self.is_table(file) or self._is_header(first):
            if (rows := self._table_rows(file)) is not None:
                return rows
            if any(self.columns) or not (self.are_pairs and file.suffix == ".tsv"):
                titles = " and ".join(self._layouts[0])
                raise file.error(
                    f"has no header with {titles}. Name yours with --column, or end the name of "
                    "a file without one in .txt"
                )
        if self.are_pairs:
            return _pair_rows(file)
        if _PUBTATOR_TITLE.match(first):
            abstracts = read_pubtator_file(file, Tally())
            return (Row(abstract.line, [abstract.text], abstract.id) for abstract in abstracts)
        if self.document == "file":
            return iter([Row(1, [file.text("If each line is one, give --document line")], name)])
        return (Row(number, [line]) for number, line in enumerate(_lines(file), start=1))

    def splits_at_lines(self, file: InputFile) -> bool:
        """Says whether a file that is not named as a table has several lines of plain text."""
        lines = list(islice(filter(str.strip, _lines(file)), 2))
        return len(lines) > 1 and not (self._is_header(lines[0]) or _PUBTATOR_TITLE.match(lines[0]))

    @property
    def _layouts(self) -> Sequence[Sequence[str]]:
        usual = PAIR_COLUMNS if self.are_pairs else TEXT_COLUMNS
        return [self.columns.texts] if self.columns.texts else usual

    def _is_header(self, line: str) -> bool:
        """Knows a table that is named as a text is, as Excel and databases name their exports."""
        cells = _BETWEEN_TITLES.split(line, 100) if "\t" not in line else line.split("\t", 100)
        titles = {normalize_title(cell[:40]) for cell in cells}
        return len(titles) > 1 and any(titles.issuperset(layout) for layout in self._layouts)

    def _table_rows(self, file: InputFile) -> Iterator[Row] | None:
        """Reads cells as they are stored, so that offsets count from their first character."""
        with suppress(NoHeaderError):
            optional = [*ID_COLUMNS, *filter(None, [self.columns.id])]
            records = open_records(file, *self._layouts, optional=optional)
            for texts in self._layouts:
                if records.has(*texts):
                    id = _id_column(records, texts, self.columns.id)
                    rows = records.raw_rows([*texts, id] if id else texts, any_type=[id or ""])
                    return (
                        Row(line, cells[: len(texts)], *cells[len(texts) :]) for line, cells in rows
                    )
        return None


def read_standard_input() -> Iterator[str]:
    try:
        with io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", newline="\n") as text:
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE + 2), ""), start=1):
                if len(line.rstrip("\r\n")) > MAX_LINE:
                    raise InputError(
                        f"Standard input, line {number}: longer than {MAX_LINE:,} characters."
                    )
                is_all = number == 1 and not line.endswith("\n")
                yield from _without_ending(line).split("\r") if is_all else [_without_ending(line)]
    except UnicodeDecodeError:
        raise InputError("Standard input is not UTF-8 text.") from None


def _lines(file: InputFile) -> Iterator[str]:
    """Yields every line, even an empty one, so that outputs stay in step.

    A lone carriage return ends a line only if the file has no other kind of ending.
    """
    has_line_feed = b"\n" in file.start(MAX_LINE)
    return map(_without_ending, file.lines(newline="\n" if has_line_feed else ""))


def _without_ending(line: str) -> str:
    return line.removesuffix("\n").removesuffix("\r")


def _id_column(records: Records, texts: Sequence[str], asked: str | None) -> str | None:
    if asked and not records.has(asked):
        raise InputError(f"--id-column: {records.file} has no column {asked}.")
    taken = set(map(normalize_title, texts))
    unused = (name for name in ID_COLUMNS if normalize_title(name) not in taken)
    return asked or next(filter(records.has, unused), None)


def _pair_rows(file: InputFile) -> Iterator[Row]:
    first, *below = [line.split("\t") for line in islice(filter(str.strip, _lines(file)), 20)] or [
        []
    ]
    is_header = _heads_pairs(first, below)
    for number, line in enumerate(_lines(file), start=1):
        texts = line.split("\t") if line.strip() else ["", ""]
        if len(texts) != 2:
            problem = (
                "expected two texts with a tab between them. Or name two columns with --column"
            )
            raise file.line_error(number, problem)
        if is_header and texts == first:
            warn_once(f"{file}: line {number} is taken for the header.")
        else:
            yield Row(number, texts)


def _heads_pairs(first: list[str], below: list[list[str]]) -> bool:
    """Knows a header by its usual titles, or as bare words above sentences."""
    if all(title and _PAIR_TITLE.fullmatch(title) for title in map(normalize_title, first)):
        return True
    are_bare = all(re.fullmatch(r"\s*[^\W\d][\w-]*( [12AB])?\s*", cell) for cell in first)
    return are_bare and bool(below) and all(len(" ".join(row).split()) > 4 for row in below)


def _items(column: Any) -> Iterable[object]:
    if hasattr(column, "to_pylist"):  # Arrow would give scalars of its own.
        return column.to_pylist()
    if not isinstance(column, Iterable) or getattr(column, "ndim", 1) == 0:
        raise InputError(f"Give a list of texts, not a {type(column).__name__}.")
    return column


def _checked_pair(pair: object, number: int) -> tuple[str, str]:
    if is_missing(pair):
        return "", ""
    if not isinstance(pair, tuple | list | np.ndarray) or len(pair) != 2:
        raise InputError("This model labels pairs: give it a list of (first, second).")
    return _checked_text(pair[0], number), _checked_text(pair[1], number)


def _checked_text(text: object, number: int) -> str:
    if not isinstance(text, str):
        if is_missing(text):
            return ""
        raise InputError(f"Text {number:,} is a {type(text).__name__}, not a string.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"Text {number:,} is not valid Unicode.") from None
    return str(text)
