"""Reads the formats of tagging alone: CoNLL, and the clinical notes of i2b2 2010 and 2012."""

import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Literal, NamedTuple

from lxml import etree

from keblm_ray.sources.reading.files import InputFile
from keblm_ray.sources.tables import Tally
from keblm_ray.tasks.examples import OUTSIDE, Passage, Tag, TypedSpan, tags_to_spans
from keblm_ray.tasks.formats import SplitFiles

ConllColumn = Literal["word", "tag"]

_TAG = re.compile(r"O|([BIESLU])(?:[-_](.+))?", re.IGNORECASE)
_TYPED_TAG = re.compile(r"[BIESLU][-_].+")
_BILOU = {"L": "E", "U": "S"}
_BEGINNING = {"I": "B", "E": "S"}
_SETTING = re.compile(r"#\s*[\w .-]+ = ")
"""This matches a comment such as `# text = Vitamin B`, which may end like a tag."""


class _Line(NamedTuple):
    number: int
    cells: list[str]


class _Sentence(NamedTuple):
    lines: list[_Line]
    starts_document: bool


def read_conll(files: SplitFiles, columns: Mapping[ConllColumn, int]) -> Iterator[Passage]:
    """Reads a word and its tag from each line, and ends a sentence at each empty line."""
    for file in files.checked(r".*\.(tsv|txt|conll|bio|iob|iobes)"):
        tag_column = columns.get("tag", 0) - 1
        sentences, document = list(_sentences(file, tag_column, files.tally)), None
        word_column = columns["word"] - 1 if "word" in columns else _word_column(file, sentences)
        for count, (lines, starts_document) in enumerate(sentences, start=1):
            id = f"{file.plain_name}:{count}"
            document = id if starts_document else document
            tagged = [_word_and_tag(file, line, word_column, tag_column) for line in lines]
            texts = [text for text, _ in tagged if text]
            files.tally.suspect("word that is only white space", len(tagged) - len(texts))
            starts = accumulate((len(text) + 1 for text in texts), initial=0)
            words = tuple((at, at + len(text)) for text, at in zip(texts, starts, strict=False))
            spans = tags_to_spans(_tags_of_words(tagged), words, correct=True)
            yield Passage(id, document or id, " ".join(texts), words, tuple(spans))


def _sentences(file: InputFile, tag_column: int, tally: Tally) -> Iterator[_Sentence]:
    lines, starts_document = list[_Line](), False
    types_have_spaces = _types_have_spaces(file, tag_column)
    for number, line in enumerate(file.lines(), start=1):
        cells = _cells(line, types_have_spaces)
        if not any(cells) or cells[0] == "-DOCSTART-":
            yield from [_Sentence(lines, starts_document)] if lines else []
            lines, starts_document = [], any(cells) or (starts_document and not lines)
        elif _is_comment(line, cells, tag_column):
            tally.drop("comment")
        else:
            lines.append(_Line(number, cells))
    yield from [_Sentence(lines, starts_document)] if lines else []


def _cells(line: str, types_have_spaces: bool) -> list[str]:
    """Splits a line. A word that is a space leaves an empty cell."""
    cells = (
        line.rstrip().split("\t")
        if "\t" in line.rstrip()
        else _split_at_spaces(line, types_have_spaces)
    )
    if len(cells) == 1 and line[0].isspace():
        return ["", cells[0]]
    return [cell.strip() for cell in (cells[1:] if len(cells) > 2 and not cells[0] else cells)]


def _split_at_spaces(line: str, types_have_spaces: bool) -> list[str]:
    cells = line.split()
    tags = [place for place in range(1, len(cells)) if _TYPED_TAG.fullmatch(cells[place])]
    if cells[1:3] == ["-X-", "_"]:  # Label Studio writes these before every tag.
        tags = [3] if 3 in tags else []
    elif not types_have_spaces or cells[-1:] == ["O"] or line.startswith("# "):
        tags = []
    return [*cells[: tags[-1]], " ".join(cells[tags[-1] :])] if tags else cells


def _types_have_spaces(file: InputFile, tag_column: int) -> bool:
    """Tells a type such as "Adverse event" from a further column, which would follow O too."""
    rows = (line.split() for line in file.lines() if not line.startswith(("#", "-DOCSTART-")))
    return any(row[1:] and row[-1] == "O" == row[min(tag_column, len(row) - 1)] for row in rows)


def _is_comment(line: str, cells: list[str], tag_column: int) -> bool:
    has_tag = len(cells) > max(1, tag_column) and _TAG.fullmatch(cells[tag_column])
    return line.startswith("#") and (not has_tag or bool(_SETTING.match(line)))


def _word_column(file: InputFile, sentences: list[_Sentence]) -> int:
    """Returns the column of the words, which is the first unless that numbers them."""
    firsts = [[line.cells[0] for line in sentence.lines] for sentence in sentences]
    lines = [line for sentence in sentences for line in sentence.lines]
    if 2 * sum(len(line.cells) > 2 for line in lines) <= len(lines):
        return 0
    counted = all(ids in ([*map(str, range(n, n + len(ids)))] for n in (0, 1)) for ids in firsts)
    if counted and not all("".join(line.cells[1:2]).isdecimal() for line in lines):
        return 1
    are_numbers = 2 * sum(any(map(str.isdigit, line.cells[0])) for line in lines) > len(lines)
    repeat = any(ids[1:] for ids in firsts) and all(len(set(ids)) == 1 for ids in firsts)
    if are_numbers or repeat:
        raise file.error("has no words in its first column. Say where, as in columns: {word: 2}")
    return 0


def _word_and_tag(
    file: InputFile, line: _Line, word_column: int, tag_column: int
) -> tuple[str, Tag]:
    if len(line.cells) == 2 and (word_column, tag_column) == (1, -1):  # The word is a space.
        line = _Line(line.number, [line.cells[0], "", line.cells[1]])
    if len(line.cells) <= max(1, word_column, tag_column):
        problem = "expected a word and its tag, after a tab or a space"
        raise file.line_error(line.number, problem)
    if not (tag := _TAG.fullmatch(line.cells[tag_column])):
        column = f"column {tag_column + 1}" if tag_column >= 0 else "the last column"
        problem = f"{column} should be a tag, such as O or B-Disease. columns.tag names another"
        raise file.line_error(line.number, problem)
    word, prefix = line.cells[word_column], (tag[1] or "").upper()
    return word, Tag(_BILOU.get(prefix, prefix), tag[2] or "entity") if prefix else OUTSIDE


def _tags_of_words(tagged: list[tuple[str, Tag]]) -> list[Tag]:
    """Drops the tags of spaces. One that begins a span, or lies between two, still parts them."""
    tags, is_parted = [], False
    for word, tag in tagged:
        if word:
            prefix = _BEGINNING.get(tag.prefix, tag.prefix) if is_parted else tag.prefix
            tags.append(Tag(prefix, tag.type))
        is_parted = not word and (is_parted or tag.prefix != "I")
    return tags


_I2B2_CONCEPT = re.compile(
    r'c="(.*)" (\d{1,9}):(\d{1,9}) (\d{1,9}):(\d{1,9})\s*\|\|\s*t="([^"]+)"', re.IGNORECASE
)
_BARE_AMPERSAND = re.compile(
    rb"(<!\[CDATA\[.*?\]\]>)|&(?!(?:amp|lt|gt|quot|apos|#x?\w+);)", re.DOTALL
)


def read_i2b2_2010(files: SplitFiles) -> Iterator[Passage]:
    """Reads each `concept/NAME.con` at any depth, with the `txt/NAME.txt` beside it."""
    for file in files.named(r".*\.con"):
        name = file.stem
        if (note := file.beside(f"../txt/{name}.txt")) is None:
            raise file.error(f"needs its note, ../txt/{name}.txt")
        lines = list(note.lines())
        starts = accumulate(map(len, lines), initial=0)
        words = {
            (number, place): (start + word.start(), start + word.end())
            for number, (line, start) in enumerate(zip(lines, starts, strict=False), start=1)
            for place, word in enumerate(re.finditer(r"\S+", line))
        }
        spans = tuple(sorted(set(_i2b2_concepts(file, words))))
        yield Passage(name, name, "".join(lines), tuple(words.values()), spans)


def _i2b2_concepts(
    file: InputFile, words: dict[tuple[int, int], tuple[int, int]]
) -> Iterator[TypedSpan]:
    for number, line in enumerate(file.lines(), start=1):
        if not line.strip():
            continue
        if not (found := _I2B2_CONCEPT.match(line.strip())):
            raise file.line_error(number, 'expected c="text" LINE:WORD LINE:WORD||t="type"')
        first, last = (int(found[2]), int(found[3])), (int(found[4]), int(found[5]))
        if first not in words or last not in words or last < first:
            problem = "the note has no such words. Lines count from 1, and words from 0"
            raise file.line_error(number, problem)
        yield TypedSpan(words[first][0], words[last][1], found[6])


def read_i2b2_2012(files: SplitFiles) -> Iterator[Passage]:
    """Reads the events of each note."""
    for file in files.named(r".*\.xml"):
        root = _parse_i2b2_xml(file)
        if (text := root.findtext("TEXT")) is None:
            raise file.error("has no TEXT element")
        spans = []
        for event in root.iterfind("TAGS/EVENT"):
            if not (type := event.get("type", "").strip()):
                continue
            start, end = event.get("start", ""), event.get("end", "")
            are_numbers = start.isdecimal() and end.isdecimal() and len(start + end) < 20
            if not (are_numbers and int(start) < int(end) <= len(text)):
                raise file.line_error(event.sourceline, "start and end are not within the text")
            spans.append(TypedSpan(int(start), int(end), type))
        yield Passage.of_text(file.stem, file.stem, text, spans)


def _parse_i2b2_xml(file: InputFile) -> etree.Element:
    """Escapes the bare ampersands that the published files have in attributes, and parses."""
    content = _BARE_AMPERSAND.sub(lambda found: found[1] or b"&amp;", file.read_bytes())
    try:
        return etree.fromstring(content, etree.XMLParser(resolve_entities=False))
    except etree.XMLSyntaxError as error:  # Its message may quote the note.
        raise file.line_error(error.lineno, "this is not well-formed XML") from None
