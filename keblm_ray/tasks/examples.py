"""Defines labelled examples, and converts between spans and BIO tags."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple, Self

from keblm_ray.linking.segmentation import find_sentences, find_words

Words = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Example:
    """Every task's examples derive from this. Their fields must be JSON, for fingerprints."""

    id: str
    document: str
    """Examples of one document go to one side of a split, and are resampled together."""

    def parts_as_documents(self) -> list[Self]:
        """Returns the parts that could be examples themselves, each as a document of its own."""
        return [self]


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
        return cls(id, document, text, tuple(find_words(text)), tuple(sorted(set(spans))))

    def parts_as_documents(self) -> list[Self]:
        """Returns its sentences. Those that a span or a word joins stay together."""
        within = {at for start, end, _ in self.spans for at in range(start + 1, end)}
        starts = {start for start, _ in self.words[1:]} - within
        cuts = [start for start, _ in find_sentences(self.text) if start in starts]
        return [self._part(start, end) for start, end in pairwise([0, *cuts, len(self.text)])]

    def _part(self, start: int, end: int) -> Self:
        id = f"{self.id}:{start}-{end}"
        words = self.words[bisect_left(self.words, (start,)) : bisect_left(self.words, (end,))]
        spans = self.spans[bisect_left(self.spans, (start,)) : bisect_left(self.spans, (end,))]
        return type(self)(
            id,
            id,
            self.text[start:end],
            tuple((first - start, last - start) for first, last in words),
            tuple(TypedSpan(first - start, last - start, type) for first, last, type in spans),
        )


class Tag(NamedTuple):
    prefix: str
    """It is B, I or O. A file may also have E for a span's end, and S for a span of one word."""
    type: str


OUTSIDE = Tag("O", "")


def words_in(span: Sequence[Any], words: Words) -> tuple[int, int]:
    """Returns the index of the first word that a span touches, and of the one after the last."""
    first = bisect_right(words, span[0], key=itemgetter(1))
    return first, bisect_left(words, span[1], key=itemgetter(0))


def trim_span(span: TypedSpan, words: Words) -> TypedSpan | None:
    """Takes white space off a span's edges, where a double click often selects some."""
    first, stop = words_in(span, words)
    if first >= stop:
        return None
    return TypedSpan(max(span.start, words[first][0]), min(span.end, words[stop - 1][1]), span.type)


def spans_to_tags(spans: Sequence[TypedSpan], words: Words) -> list[Tag]:
    """Returns BIO tags. A span takes each word that it touches, and the longest wins an overlap."""
    tags = [OUTSIDE] * len(words)
    for span in sorted(spans, key=lambda span: span.start - span.end):
        first, stop = words_in(span, words)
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
