"""Defines the spans of a document, and makes them from a tagger's or the matcher's findings."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

from keblm_ray.linking.abbreviations import Abbreviations, Resolved, resolve
from keblm_ray.linking.candidate import Decision, Link
from keblm_ray.linking.matcher import Found
from keblm_ray.linking.negation import negated
from keblm_ray.linking.segmentation import Offsets, Tokenize, unwrap

if TYPE_CHECKING:
    from keblm_ray.inference.linkers import OpenLinker

VERSION = 1
"""Raise it with any change to where a stored tagger finds spans, or to which are negated."""
MATCHED_TYPE = "entity"
"""A dictionary has no types, so the matcher's spans get that of a tag without one."""


@dataclass(frozen=True, kw_only=True)
class Span:
    """Marks a span of a text, so that `text` is `original[start:end]`."""

    start: int
    end: int
    type: str
    text: str


@dataclass(frozen=True, kw_only=True)
class LinkedSpan(Span):
    """Adds its best concept to a span. One that the model cannot read has none."""

    concept_id: str | None
    label: str | None
    confidence: float
    """The concept is right with this probability, if the span is."""
    decision: Decision
    negated: bool
    """The text says that this is absent, as in "no pneumonia"."""


def matched_spans(
    text: str, found: list[Found], accept_at: float, type: str = MATCHED_TYPE
) -> list[LinkedSpan]:
    return [
        LinkedSpan(
            start=start,
            end=end,
            type=type,
            text=text[start:end],
            concept_id=meaning.concept_id,
            label=meaning.label,
            confidence=meaning.confidence,
            decision=meaning.decision(accept_at),
            negated=is_negated,
        )
        for (start, end, meaning), is_negated in zip(
            found, negated(text, [mention[:2] for mention in found]), strict=True
        )
    ]


def link_places(
    texts: list[str],
    places: list[list[Offsets]],
    tokenize: Tokenize,
    linker: "OpenLinker",
    accept_at: float,
) -> list[list[Link]]:
    """Links some places of each text. An abbreviation means what its own text defines it as."""
    readings = []
    for text, offsets in zip(texts, places, strict=True):
        abbreviations = Abbreviations(text if offsets else "", offsets)
        readings += [abbreviations.read(unwrap(text[a:b], tokenize), a) for a, b in offsets]
    mentions = resolve(readings, linker.linker.dictionary)
    decided = linker.decide([mention.text for mention in mentions], 1, accept_at, in_documents=True)
    links = map(Resolved.judged, mentions, decided)
    return [list(islice(links, len(offsets))) for offsets in places]


def linked_spans(
    texts: list[str],
    found: list[list[Span]],
    tokenize: Tokenize,
    linker: "OpenLinker",
    accept_at: float,
) -> Iterator[list[LinkedSpan]]:
    places = [[(span.start, span.end) for span in spans] for spans in found]
    linked = link_places(texts, places, tokenize, linker, accept_at)
    for text, spans, offsets, links in zip(texts, found, places, linked, strict=True):
        yield list(map(_linked_span, spans, links, negated(text, offsets)))


def with_inner_spans(tagged: list[LinkedSpan], matched: list[LinkedSpan]) -> list[LinkedSpan]:
    """Adds the names that lie within a tagger's spans, since tags cannot nest."""
    inner = [
        replace(span, type=outer.type)
        for outer in tagged
        for span in matched
        if outer.start <= span.start and span.end <= outer.end
        if span.text != outer.text and span.concept_id != outer.concept_id
    ]
    return sorted(tagged + inner, key=lambda span: (span.start, -span.end))


def _linked_span(span: Span, link: Link, is_negated: bool) -> LinkedSpan:
    best = link.candidates[0] if link.candidates else None
    return LinkedSpan(
        **vars(span),
        concept_id=best.concept_id if best else None,
        label=best.label if best else None,
        confidence=link.confidence,
        decision=link.decision,
        negated=is_negated,
    )
