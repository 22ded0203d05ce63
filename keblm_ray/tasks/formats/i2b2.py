"""The clinical notes of i2b2 2010 (concepts) and 2012 (events)."""

import re
from collections.abc import Iterator
from itertools import accumulate

from lxml import etree

from keblm_ray.errors import InputError
from keblm_ray.sources.files import find_files, line_error, open_plain, plain_name, read_lines
from keblm_ray.store import Location
from keblm_ray.tasks.examples import Passage, TypedSpan

_CONCEPT = re.compile(r'c="(.*)" (\d+):(\d+) (\d+):(\d+)\s*\|\|\s*t="([^"]+)"', re.IGNORECASE)
_BARE_AMPERSAND = re.compile(
    rb"(<!\[CDATA\[.*?\]\]>)|&(?!(?:amp|lt|gt|quot|apos|#x?\w+);)", re.DOTALL
)


def read_2010(path: str) -> Iterator[Passage]:
    """Each `concept/NAME.con` at any depth, with the `txt/NAME.txt` beside it."""
    for file in find_files(path, r".*\.con"):
        name = plain_name(file).rpartition(".")[0]
        if not (note := file.parent.parent / f"txt/{name}.txt").is_file():
            raise InputError(f"{file} needs its note, {note}.")
        lines = list(read_lines(note))
        starts = accumulate(map(len, lines), initial=0)
        words = {
            (number, place): (start + word.start(), start + word.end())
            for number, (line, start) in enumerate(zip(lines, starts, strict=False), start=1)
            for place, word in enumerate(re.finditer(r"\S+", line))
        }
        spans = tuple(sorted(set(_concepts(file, words))))
        yield Passage(name, name, "".join(lines), tuple(words.values()), spans)


def _concepts(file: Location, words: dict[tuple[int, int], tuple[int, int]]) -> Iterator[TypedSpan]:
    for number, line in enumerate(read_lines(file), start=1):
        if not line.strip():
            continue
        if not (found := _CONCEPT.match(line.strip())):
            raise line_error(file, number, 'expected c="text" LINE:WORD LINE:WORD||t="type"')
        first, last = (int(found[2]), int(found[3])), (int(found[4]), int(found[5]))
        if first not in words or last not in words or last < first:
            problem = "the note has no such words. Lines count from 1, and words from 0"
            raise line_error(file, number, problem)
        yield TypedSpan(words[first][0], words[last][1], found[6])


def read_2012(path: str) -> Iterator[Passage]:
    for file in find_files(path, r".*\.xml"):
        root = _parse(file)
        if (text := root.findtext("TEXT")) is None:
            raise InputError(f"{file} has no TEXT element.")
        spans = []
        for event in root.iterfind("TAGS/EVENT"):
            if not (type := event.get("type", "").strip()):
                continue
            start, end = event.get("start", ""), event.get("end", "")
            if not (start.isdecimal() and end.isdecimal() and int(start) < int(end) <= len(text)):
                raise line_error(file, event.sourceline, "start and end are not within the text")
            spans.append(TypedSpan(int(start), int(end), type))
        name = plain_name(file).rpartition(".")[0]
        yield Passage.of_text(name, name, text, spans)


def _parse(file: Location) -> etree.Element:
    """The published files have bare ampersands in their attributes."""
    with open_plain(file) as stream:
        content = _BARE_AMPERSAND.sub(lambda found: found[1] or b"&amp;", stream.read())
    try:
        return etree.fromstring(content, etree.XMLParser(resolve_entities=False))
    except etree.XMLSyntaxError as error:  # Its message may quote the note.
        raise line_error(file, error.lineno, "this is not well-formed XML") from None
