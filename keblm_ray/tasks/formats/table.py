"""Examples as the rows of a table. MedNLI and COMETA are such tables."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from keblm_ray.linking.ids import concept_ids
from keblm_ray.reading.files import InputFile
from keblm_ray.reading.headers import NoHeader
from keblm_ray.reading.keys import TableKeys
from keblm_ray.reading.records import TABLE_NAMES, Records, items_of, open_records, positions_in
from keblm_ray.sources.damaged_ids import ADVICE, ROUNDED
from keblm_ray.tasks.examples import Mention, Pair, RatedPair
from keblm_ray.tasks.formats.splits import SplitFiles

Columns = dict[Any, str | int]
MEDNLI: Columns = {"id": "pairID", "label": "gold_label"}
COMETA: Columns = {"mention": "Term", "concept_id": "General SNOMED ID"}
OPTIONAL = ("id", "doc_id")
NUMBER = r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?"


class Row(NamedTuple):
    id: str
    document: str
    cells: list[str]


def read_pairs(files: SplitFiles, columns: Columns, keys: TableKeys) -> Iterator[Pair]:
    for id, document, cells in _rows(files, ["sentence1", "sentence2", "label"], columns, keys):
        yield Pair(id, document, *cells)


def read_mentions(files: SplitFiles, columns: Columns, keys: TableKeys) -> Iterator[Mention]:
    for id, document, (text, concepts) in _rows(files, ["mention", "concept_id"], columns, keys):
        yield Mention(id, document, tuple(text.split("|")), concept_ids(concepts), id_cell=concepts)


def read_ratings(files: SplitFiles, columns: Columns, keys: TableKeys) -> Iterator[RatedPair]:
    """A pair is its own document in either order, so that no pair is in both dev and test."""
    for id, _, (first, second, rating) in _rows(files, ["text1", "text2", "rating"], columns, keys):
        document = "\t".join(sorted([first.lower(), second.lower()]))
        yield RatedPair(id, document, first, second, float(rating.replace(",", ".")))


def _rows(files: SplitFiles, ours: list[str], columns: Columns, keys: TableKeys) -> Iterator[Row]:
    """Without the columns `id` and `doc_id`, a row is its own document."""
    theirs = {name: str(columns.get(name, name)) for name in (*ours, *OPTIONAL)}
    for file in files.named(*TABLE_NAMES):
        records = _open(file, ours, columns, keys)
        own = {name: column for name, column in theirs.items() if records.has(column)}
        rows = items_of(records, list(own.values()), [theirs[name] for name in ours[:-1]], keys)
        for place, (number, items) in enumerate(rows, start=1):
            if items is None:
                files.tally.drop("where or unless leaves it out")
                continue
            cells = {name: "|".join(items[column]) for name, column in own.items()}
            for name, column in own.items():
                if problem := _fault(name, items[column], is_needed=name in ours):
                    raise records.error(
                        number, f"{'column ' * column.isdecimal()}{column} {problem}"
                    )
            id = cells.get("id") or f"{file.plain_name}:{place}"
            yield Row(id, cells.get("doc_id") or id, [cells[name] for name in ours])


def _open(file: InputFile, ours: list[str], columns: Columns, keys: TableKeys) -> Records:
    needed = [str(columns.get(name, name)) for name in ours]
    required = needed + [str(columns[name]) for name in OPTIONAL if name in columns]
    required += keys.filter_columns
    try:
        records = open_records(
            file,
            needed,
            optional=[*required, *OPTIONAL],
            keys=keys,
            positions=positions_in(columns.values()),
        )
    except NoHeader:
        records = None
    if records is None or not records.has(*required):
        raise file.error(
            f"needs the columns {', '.join(required)}. Give the names of yours, or without a "
            f"header their positions, under the key columns, as in columns: {{{ours[0]}: text}} "
            f"or {{{', '.join(f'{name}: {at}' for at, name in enumerate(ours, start=1))}}}"
        )
    return records


def _fault(name: str, items: list[str], is_needed: bool) -> str | None:
    if name == "concept_id":  # It may list several, or none.
        is_rounded = any(re.match(ROUNDED, id) for id in items)
        return f"has an id that a spreadsheet has rounded. {ADVICE}" if is_rounded else None
    if len(items) > 1:
        return "is a list. Give each of its items a row"
    if name == "rating" and items and not re.fullmatch(NUMBER, items[0]):
        return "is not a number such as 3, 2.5 or 2,5"
    return "is empty" if is_needed and not items else None
