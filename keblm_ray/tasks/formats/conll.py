"""A word on each line with its tag, and an empty line after each sentence."""

import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Literal, NamedTuple

from keblm_ray.reading.files import InputFile
from keblm_ray.sources.tally import Tally
from keblm_ray.tasks.examples import Passage
from keblm_ray.tasks.formats.splits import SplitFiles
from keblm_ray.tasks.spans import OUTSIDE, Tag, spans_of

Column = Literal["word", "tag"]

_TAG = re.compile(r"O|([BIESLU])(?:[-_](.+))?", re.IGNORECASE)
_BILOU = {"L": "E", "U": "S"}
_BEGINNING = {"I": "B", "E": "S"}
_SETTING = re.compile(r"#\s*[\w .-]+ = ")
"""A comment such as `# text = Vitamin B`, which may end like a tag."""


class Line(NamedTuple):
    number: int
    cells: list[str]


class Sentence(NamedTuple):
    lines: list[Line]
    starts_document: bool


def read_sentences(files: SplitFiles, columns: Mapping[Column, int]) -> Iterator[Passage]:
    """A sentence's text is its words, with a space between them. `columns` count from 1."""
    for file in files.named(r".*\.(tsv|txt|conll|bio|iob|iobes)"):
        tag_place = columns.get("tag", 0) - 1
        sentences, document = list(_sentences(file, tag_place, files.tally)), None
        word_place = columns["word"] - 1 if "word" in columns else _word_place(file, sentences)
        for count, (lines, starts_document) in enumerate(sentences, start=1):
            id = f"{file.plain_name}:{count}"
            document = id if starts_document else document
            tagged = [_tagged(file, line, word_place, tag_place) for line in lines]
            texts = [text for text, _ in tagged if text]
            files.tally.suspect("word that is only white space", len(tagged) - len(texts))
            starts = accumulate((len(text) + 1 for text in texts), initial=0)
            words = tuple((at, at + len(text)) for text, at in zip(texts, starts, strict=False))
            spans = spans_of(_tags_of_words(tagged), words, correct=True)
            yield Passage(id, document or id, " ".join(texts), words, tuple(spans))


def _sentences(file: InputFile, tag_place: int, tally: Tally) -> Iterator[Sentence]:
    lines, starts_document = list[Line](), False
    for number, line in enumerate(file.lines(), start=1):
        cells = _cells(line)
        if not any(cells) or cells[0] == "-DOCSTART-":
            yield from [Sentence(lines, starts_document)] if lines else []
            lines, starts_document = [], any(cells) or (starts_document and not lines)
        elif _is_comment(line, cells, tag_place):
            tally.drop("comment")
        else:
            lines.append(Line(number, cells))
    yield from [Sentence(lines, starts_document)] if lines else []


def _cells(line: str) -> list[str]:
    """A word that is a space leaves an empty cell."""
    cells = line.rstrip().split("\t") if "\t" in line.rstrip() else line.split()
    if len(cells) == 1 and line[0].isspace():
        return ["", cells[0]]
    return [cell.strip() for cell in (cells[1:] if len(cells) > 2 and not cells[0] else cells)]


def _is_comment(line: str, cells: list[str], tag_place: int) -> bool:
    has_tag = len(cells) > max(1, tag_place) and _TAG.fullmatch(cells[tag_place])
    return line.startswith("#") and (not has_tag or bool(_SETTING.match(line)))


def _word_place(file: InputFile, sentences: list[Sentence]) -> int:
    """The first column, unless that numbers the words."""
    firsts = [[line.cells[0] for line in each.lines] for each in sentences]
    lines = [line for each in sentences for line in each.lines]
    if 2 * sum(len(line.cells) > 2 for line in lines) <= len(lines):
        return 0
    counted = all(own in ([*map(str, range(x, x + len(own)))] for x in (0, 1)) for own in firsts)
    if counted and not all("".join(line.cells[1:2]).isdecimal() for line in lines):
        return 1
    are_numbers = 2 * sum(any(map(str.isdigit, x.cells[0])) for x in lines) > len(lines)
    repeat = any(own[1:] for own in firsts) and all(len(set(own)) == 1 for own in firsts)
    if are_numbers or repeat:
        raise file.error("has no words in its first column. Say where, as in columns: {word: 2}")
    return 0


def _tagged(file: InputFile, line: Line, word_place: int, tag_place: int) -> tuple[str, Tag]:
    if len(line.cells) == 2 and (word_place, tag_place) == (1, -1):  # The word is a space.
        line = Line(line.number, [line.cells[0], "", line.cells[1]])
    if len(line.cells) <= max(1, word_place, tag_place):
        problem = "expected a word and its tag, after a tab or a space"
        raise file.line_error(line.number, problem)
    if not (tag := _TAG.fullmatch(line.cells[tag_place])):
        column = f"column {tag_place + 1}" if tag_place >= 0 else "the last column"
        problem = f"{column} should be a tag, such as O or B-Disease. columns.tag names another"
        raise file.line_error(line.number, problem)
    word, place = line.cells[word_place], (tag[1] or "").upper()
    return word, Tag(_BILOU.get(place, place), tag[2] or "entity") if place else OUTSIDE


def _tags_of_words(tagged: list[tuple[str, Tag]]) -> list[Tag]:
    """A space that begins a span, or lies between two, still parts it from the one before."""
    tags, is_parted = [], False
    for word, tag in tagged:
        if word:
            place = _BEGINNING.get(tag.place, tag.place) if is_parted else tag.place
            tags.append(Tag(place, tag.type))
        is_parted = not word and (is_parted or tag.place != "I")
    return tags
