"""The clinical notes of i2b2 2010 (concepts) and 2012 (events)."""

import re
from collections.abc import Iterator
from itertools import accumulate

from lxml import etree

from keblm_ray.reading.files import InputFile
from keblm_ray.tasks.examples import Passage, TypedSpan
from keblm_ray.tasks.formats.splits import SplitFiles

_CONCEPT = re.compile(
    r'c="(.*)" (\d{1,9}):(\d{1,9}) (\d{1,9}):(\d{1,9})\s*\|\|\s*t="([^"]+)"', re.IGNORECASE
)
_BARE_AMPERSAND = re.compile(
    rb"(<!\[CDATA\[.*?\]\]>)|&(?!(?:amp|lt|gt|quot|apos|#x?\w+);)", re.DOTALL
)


def read_2010(files: SplitFiles) -> Iterator[Passage]:
    """Each `concept/NAME.con` at any depth, with the `txt/NAME.txt` beside it."""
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
        spans = tuple(sorted(set(_concepts(file, words))))
        yield Passage(name, name, "".join(lines), tuple(words.values()), spans)


def _concepts(
    file: InputFile, words: dict[tuple[int, int], tuple[int, int]]
) -> Iterator[TypedSpan]:
    for number, line in enumerate(file.lines(), start=1):
        if not line.strip():
            continue
        if not (found := _CONCEPT.match(line.strip())):
            raise file.line_error(number, 'expected c="text" LINE:WORD LINE:WORD||t="type"')
        first, last = (int(found[2]), int(found[3])), (int(found[4]), int(found[5]))
        if first not in words or last not in words or last < first:
            problem = "the note has no such words. Lines count from 1, and words from 0"
            raise file.line_error(number, problem)
        yield TypedSpan(words[first][0], words[last][1], found[6])


def read_2012(files: SplitFiles) -> Iterator[Passage]:
    for file in files.named(r".*\.xml"):
        root = _parse(file)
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
        name = file.stem
        yield Passage.of_text(name, name, text, spans)


def _parse(file: InputFile) -> etree.Element:
    """The published files have bare ampersands in their attributes."""
    content = _BARE_AMPERSAND.sub(lambda found: found[1] or b"&amp;", file.read_bytes())
    try:
        return etree.fromstring(content, etree.XMLParser(resolve_entities=False))
    except etree.XMLSyntaxError as error:  # Its message may quote the note.
        raise file.line_error(error.lineno, "this is not well-formed XML") from None
