"""`keblm predict` on a file: a text or a pair on each line, or in columns of a table."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict

from keblm_ray.errors import InputError
from keblm_ray.inference.model import Model
from keblm_ray.inference.texts import in_blocks, lines_of
from keblm_ray.sources.delimited import NoHeader, Sheet
from keblm_ray.sources.files import line_error, suffix_of
from keblm_ray.sources.headers import open_table
from keblm_ray.sources.records import TABLES, Records
from keblm_ray.store import Location

log = logging.getLogger(__name__)

Question = tuple[int, list[str]]
"""The line on which it starts, and its one or two texts."""
COLUMNS = {"tagging": ["text"], "pairs": ["sentence1", "sentence2"]}


def answers_to(file: Location, columns: Sequence[str], model: Model) -> Iterator[dict[str, object]]:
    model.predict(list[str]())  # Refuses a model that cannot.
    assert model.task is not None
    questions = _questions(file, model.task, columns)
    for block in in_blocks(questions, size=lambda question: sum(map(len, question[1]))):
        if model.task == "pairs":
            labels = model.predict([(first, second) for _, (first, second) in block])
            own = [asdict(label) for label in labels]
        else:
            found = model.predict([text for _, [text] in block])
            own = [{"spans": list(map(asdict, spans))} for spans in found]
        yield from ({"line": line} | answer for (line, _), answer in zip(block, own, strict=True))


def _questions(file: Location, task: str, columns: Sequence[str]) -> Iterator[Question]:
    """A table is known by `columns`, or by its name. A TSV file need not have a header."""
    own = COLUMNS[task]
    if columns and len(columns) != len(own):
        times = "twice, for the two texts of a pair" if task == "pairs" else "once"
        raise InputError(f"--column: for this model, give it {times}.")
    suffix = suffix_of(file)
    if columns or suffix in TABLES:
        with suppress(NoHeader):
            records = open_table(file, columns or own)
            if records.has(*columns or own):
                return _cells(records, columns or own)
        if columns or (suffix, task) != (".tsv", "pairs"):
            needed = " and ".join(columns or own)
            raise InputError(f"{file} has no header with {needed}. Name yours with --column.")
        log.warning(f"{file}: line 1 is read as a pair. If it is a header, give --column twice.")
    return _lines(file, len(own))


def _cells(records: Records, columns: Sequence[str]) -> Iterator[Question]:
    """As they are stored, so that offsets count from a cell's first character."""
    if not isinstance(records, Sheet):
        return records.raw_rows(columns)
    places = list(map(records.place, columns))
    return ((line, [cells[at] for at in places]) for line, cells in records.whole_rows())


def _lines(file: Location, parts: int) -> Iterator[Question]:
    for number, line in enumerate(lines_of(file), start=1):
        texts = [line]
        if parts == 2:
            texts = line.split("\t") if line.strip() else ["", ""]
        if len(texts) != parts:
            raise line_error(file, number, "expected two texts with a tab between them")
        yield number, texts
