"""Writes the page that shows documents with their spans marked."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import IO, Any, NamedTuple

from keblm_ray.report.templates import render

Fields = dict[str, Any]


class Piece(NamedTuple):
    """Holds a stretch of text within which no span begins or ends."""

    text: str
    within: list[Fields]
    """These spans cover it, the outermost first."""
    opening: list[Fields]
    closing: list[Fields]
    """These spans end with it, the innermost first."""


@dataclass
class ConceptCount:
    mentions: int = 0
    negated: int = 0
    documents: dict[int, str] = field(default_factory=dict)
    """Holds the id of each document that mentions the concept, by its number on the page."""


def write_documents(records: Iterable[Fields], stream: IO[bytes], name: str) -> None:
    """Takes documents as `annotate --with-text` prints them. `name` is the page's title."""
    documents, concepts = list(records), defaultdict[tuple[str, str], ConceptCount](ConceptCount)
    for number, document in enumerate(documents, start=1):
        for span in document["spans"]:
            count = concepts[span["label"] or "No concept", span["concept_id"] or ""]
            count.mentions += 1
            count.negated += span["negated"]
            count.documents[number] = document["id"]
    spans = [span for document in documents for span in document["spans"]]
    page = render(
        "documents.html",
        name=name,
        documents=documents,
        pieces=pieces,
        concepts=sorted(concepts.items(), key=lambda item: (-len(item[1].documents), item[0])),
        spans=len(spans),
        accepted=sum(span["decision"] == "accept" for span in spans),
        negated=sum(span["negated"] for span in spans),
    )
    stream.writelines(part.encode() for part in page)


def pieces(text: str, spans: list[Fields]) -> Iterator[Piece]:
    """Cuts a text wherever a span begins or ends, since elements cannot cross and spans can."""
    by_start, within = defaultdict[int, list[Fields]](list), list[Fields]()
    for span in sorted(spans, key=lambda span: -span["end"]):
        by_start[span["start"]].append(span)
    cuts = {0, len(text), *by_start, *(span["end"] for span in spans)}
    for start, end in pairwise(sorted(cuts)):
        within = [span for span in within if span["end"] > start] + by_start[start]
        closing = [span for span in reversed(within) if span["end"] == end]
        yield Piece(text[start:end], within, by_start[start], closing)
