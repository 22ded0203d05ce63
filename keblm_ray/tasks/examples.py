"""Defines labelled examples, and converts between spans and BIO tags."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

WORD = re.compile(r"[^\W_]+|\S")
"""A word is a run of letters and digits, or any other character that is not a space."""
Words = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Example:
    """Every task's examples derive from this. Their fields must be JSON, for fingerprints."""

    id: str
    document: str
    """Examples of one document go to one side of a split, and are resampled together."""


@dataclass(frozen=True)
class Mention(Example):
    parts: tuple[str, ...]
    """There is one text, or several for a composite such as "breast and ovarian cancer"."""
    concepts: tuple[str, ...]
    id_cell: str = field(default="", compare=False, kw_only=True)
    """Only `runs/migrate.py` reads this. It has the concepts' ids as the file spells them."""


@dataclass(frozen=True)
class Pair(Example):
    first: str
    second: str
    label: str


@dataclass(frozen=True)
class RatedPair(Example):
    first: str
    second: str
    rating: float


class TypedSpan(NamedTuple):
    """Its offsets count characters, and the end is exclusive."""

    start: int
    end: int
    type: str


@dataclass(frozen=True)
class Passage(Example):
    """Holds a text with the spans that a tagger should find."""

    text: str
    words: tuple[tuple[int, int], ...]
    """Each word's start and end follow from the text alone, never from the spans."""
    spans: tuple[TypedSpan, ...]

    @classmethod
    def of_text(cls, id: str, document: str, text: str, spans: list[TypedSpan]) -> Self:
        words = tuple(word.span() for word in WORD.finditer(text))
        return cls(id, document, text, words, tuple(sorted(set(spans))))


class Tag(NamedTuple):
    prefix: str
    """It is B, I or O. A file may also have E for a span's end, and S for a span of one word."""
    type: str


OUTSIDE = Tag("O", "")


def spans_to_tags(spans: Sequence[TypedSpan], words: Words) -> list[Tag]:
    """Returns BIO tags. A span takes each word that it touches, and the longest wins an overlap."""
    tags, starts, ends = [OUTSIDE] * len(words), [w[0] for w in words], [w[1] for w in words]
    for span in sorted(spans, key=lambda span: span.start - span.end):
        first, stop = bisect_right(ends, span.start), bisect_left(starts, span.end)
        if first < stop and set(tags[first:stop]) == {OUTSIDE}:
            tags[first:stop] = [Tag("B", span.type)] + [Tag("I", span.type)] * (stop - first - 1)
    return tags


def tags_to_spans(tags: Sequence[Tag], words: Words, correct: bool) -> list[TypedSpan]:
    """Decodes tags. An I that continues no span begins one with `correct`, and is else dropped."""
    spans: list[TypedSpan] = []
    open_type = None
    for (prefix, type), (start, end) in zip(tags, words, strict=True):
        if prefix in "IE" and type == open_type:
            spans[-1] = spans[-1]._replace(end=end)
        elif prefix in "BS" or (prefix in "IE" and correct):
            spans.append(TypedSpan(start, end, type))
            open_type = type
        else:
            open_type = None
        if prefix in "ES":
            open_type = None
    return spans
