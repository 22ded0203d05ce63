"""From the spans that a tagger found to their concepts."""

from collections.abc import Sequence
from itertools import islice

from keblm_ray.inference.answers import LinkedSpan, Span
from keblm_ray.inference.linkers import OpenLinker
from keblm_ray.linking.candidate import Link
from keblm_ray.linking.mentions import expand, find_abbreviations


def link_spans(
    texts: Sequence[str], found: Sequence[list[Span]], linker: OpenLinker, accept_at: float
) -> list[list[LinkedSpan]]:
    """An abbreviation means what its own text defines it as."""
    mentions = []
    for text, spans in zip(texts, found, strict=True):
        defined = (
            find_abbreviations(text, ((x.start, x.end, x.type) for x in spans)) if spans else {}
        )
        mentions += [expand(span.text, defined) for span in spans]
    links = iter(linker.decide(mentions, 1, accept_at, in_documents=True))
    return [list(map(_linked, spans, islice(links, len(spans)))) for spans in found]


def _linked(span: Span, link: Link) -> LinkedSpan:
    best = link.candidates[0] if link.candidates else None
    return LinkedSpan(
        **vars(span),
        concept_id=best.concept_id if best else None,
        label=best.label if best else None,
        confidence=link.confidence,
        decision=link.decision,
    )
