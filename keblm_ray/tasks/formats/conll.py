"""A word on each line with its tag last, and an empty line after each sentence."""

import re
from collections.abc import Iterator
from itertools import accumulate, groupby

from keblm_ray.sources.files import find_files, line_error, plain_name, read_lines
from keblm_ray.store import Location
from keblm_ray.tasks.examples import Passage
from keblm_ray.tasks.spans import OUTSIDE, Tag, spans_of

_TAG = re.compile(r"([BIESLU])(?:[-_](.+))?", re.IGNORECASE)
_BILOU = {"L": "E", "U": "S"}


def read_sentences(path: str) -> Iterator[Passage]:
    """A sentence's text is its words, with a space between them."""
    for file in find_files(path, r".*\.(tsv|txt|conll|bio|iob|iobes)"):
        rows = ((number, _cells(line)) for number, line in enumerate(read_lines(file), start=1))
        document, count = None, 0
        for kind, group in groupby(rows, key=lambda row: row[1] and row[1][0] != "-DOCSTART-"):
            lines = list(group)
            if not kind:
                if any(cells for _, cells in lines):
                    document = f"{plain_name(file)}:{count + 1}"
                continue
            count += 1
            id = f"{plain_name(file)}:{count}"
            texts = [cells[0] for _, cells in lines]
            starts = accumulate((len(text) + 1 for text in texts), initial=0)
            words = tuple((at, at + len(text)) for text, at in zip(texts, starts, strict=False))
            spans = spans_of([_tag(file, *line) for line in lines], words, correct=True)
            yield Passage(id, document or id, " ".join(texts), words, tuple(spans))


def _cells(line: str) -> list[str]:
    cells = line.strip().split("\t" if "\t" in line.strip() else None)
    return [cell.strip() for cell in cells]


def _tag(file: Location, number: int, cells: list[str]) -> Tag:
    if len(cells) < 2:
        raise line_error(file, number, "expected a word and its tag, after a tab or a space")
    if cells[-1].upper() == "O":
        return OUTSIDE
    if not (tag := _TAG.fullmatch(cells[-1])):
        raise line_error(file, number, "the last column should be a tag, such as O or B-Disease")
    return Tag(_BILOU.get(tag[1].upper(), tag[1].upper()), tag[2] or "entity")
