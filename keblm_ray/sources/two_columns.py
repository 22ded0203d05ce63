"""A plain dictionary: an id and a name on each line, with a header or without."""

import re
from itertools import islice, takewhile
from typing import Literal

from keblm_ray.config.settings import Name
from keblm_ray.errors import InputError
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.delimited import DELIMITERS, MAX_PREAMBLE, Sheet, split_line
from keblm_ray.sources.files import line_error, read_lines
from keblm_ray.sources.tables import SYNONYM, RawRows
from keblm_ray.store import Location

Pair = tuple[int, str, str]
"""A line's number, and its cells."""
COLUMNS = ["concept_id", "name"]
_ID_HEADING = re.compile(r"\D*(?:(?i:(?:\b|_)(?:concept_?)?(?:id|code|cui|identifier))|[a-z]I[Dd])")
_NAME_HEADING = re.compile(
    r"(?i)((preferred|concept|long|short)[ _]?)?(name|term|label|synonym|title|text|description)s?"
)
_HOW = "Put a line with concept_id and name above the rows, in the order of your columns"


class TwoColumns(Source):
    tables = ("names",)
    file_names = r".*\.(csv|tsv|txt)"

    format: Literal["two-column"] = "two-column"
    namespace: Name = "table"

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        for _, (id, name) in _open(file).rows(COLUMNS):
            rows.tally.records += 1
            rows.add_text("names", id, name if id else "", SYNONYM)


def _open(file: Location) -> Sheet:
    """Without a header that says which is which, the id is first."""
    lines = list(islice(read_lines(file), MAX_PREAMBLE))
    by_delimiter = {each: _pairs(lines, each) for each in DELIMITERS}
    # Of two that split as many lines, the one that comes earlier: a name may hold the other.
    delimiter, pairs = max(
        by_delimiter.items(),
        key=lambda each: (len(each[1]), -sum(len(first) for _, first, _ in each[1])),
    )
    if 2 * len(pairs) < sum(bool(line.strip(f"{DELIMITERS} \n")) for line in lines) or not pairs:
        raise InputError(
            f"{file} has neither two columns, nor a header with concept_id and name. If yours have "
            "other names, give them under the key columns, as in columns.concept_id=code."
        )
    for place, (number, *cells) in enumerate(pairs[:3]):  # A title may have two cells too.
        if order := _order_of(cells, pairs[place + 1 :]):
            return Sheet.below(file, number, delimiter, order)
    (number, first, _), *rest = pairs
    if rest and not _has_digit(first) and all(_has_digit(id) for _, id, _ in rest):
        raise line_error(file, number, f"this may be a header or a row. {_HOW}")
    if _like_ids(pairs, 1) > _like_ids(pairs, 0) + len(pairs) / 2:
        raise InputError(f"{file} seems to have its names first and its ids second. {_HOW}.")
    titles = takewhile(lambda line: not any(split_line(line, delimiter)[1:]), lines)
    return Sheet.below(file, len(list(titles)), delimiter, COLUMNS)


def _order_of(cells: list[str], below: list[Pair]) -> list[str] | None:
    """The columns, if `cells` are a header. "Full code" is a name, unless ids stand below it."""
    for id, order in enumerate((COLUMNS, COLUMNS[::-1])):
        heads_ids = _ID_HEADING.fullmatch(cells[id]) and 2 * _like_ids(below, id) > len(below)
        if heads_ids or _NAME_HEADING.fullmatch(cells[1 - id]):
            return order
    return None


def _pairs(lines: list[str], delimiter: str) -> list[Pair]:
    """The lines that have exactly two cells."""
    rows = ([cell.strip() for cell in split_line(line, delimiter)] for line in lines)
    return [
        (number, cells[0], cells[1])
        for number, cells in enumerate(rows, start=1)
        if len(cells) > 1 and cells[0] and cells[1] and not any(cells[2:])
    ]


def _like_ids(pairs: list[Pair], column: int) -> int:
    return sum(_has_digit(cells[column]) and " " not in cells[column] for _, *cells in pairs)


def _has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))
