"""From spans to a tag for each word, and back."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from keblm_ray.tasks.examples import TypedSpan

Words = Sequence[tuple[int, int]]


class Tag(NamedTuple):
    place: str
    """B, I or O. A corpus may also have E for a span's end, and S for a span of one word."""
    type: str


OUTSIDE = Tag("O", "")


def tags_of(spans: Sequence[TypedSpan], words: Words) -> list[Tag]:
    """BIO. A span takes each word that it touches. Of spans that overlap, the longest is kept."""
    tags, starts, ends = [OUTSIDE] * len(words), [w[0] for w in words], [w[1] for w in words]
    for span in sorted(spans, key=lambda span: span.start - span.end):
        first, stop = bisect_right(ends, span.start), bisect_left(starts, span.end)
        if first < stop and set(tags[first:stop]) == {OUTSIDE}:
            tags[first:stop] = [Tag("B", span.type)] + [Tag("I", span.type)] * (stop - first - 1)
    return tags


def spans_of(tags: Sequence[Tag], words: Words, correct: bool) -> list[TypedSpan]:
    """An I that continues no span of its type begins one with `correct`, and is else dropped."""
    spans: list[TypedSpan] = []
    open_type = None
    for (place, type), (start, end) in zip(tags, words, strict=True):
        if place in "IE" and type == open_type:
            spans[-1] = spans[-1]._replace(end=end)
        elif place in "BS" or (place in "IE" and correct):
            spans.append(TypedSpan(start, end, type))
            open_type = type
        else:
            open_type = None
        if place in "ES":
            open_type = None
    return spans
