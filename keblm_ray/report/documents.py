"""Shows documents with their spans marked, as a page or in a notebook."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import IO, Any, NamedTuple

from keblm_ray.report.templates import render, render_cell

Fields = dict[str, Any]

DOCUMENTS_IN_A_CELL, CHARACTERS_IN_A_CELL = 20, 100_000
"""A notebook shows no more than this, since it stores all that it shows."""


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


def draw_documents(records: Iterable[Fields], total: int) -> str:
    """Returns the first of `total` such documents as a notebook's output."""
    documents, remarks, room = [], [], CHARACTERS_IN_A_CELL
    for record in islice(records, DOCUMENTS_IN_A_CELL):
        text = record["text"][:room]
        spans = [span for span in record["spans"] if span["end"] <= len(text)]
        documents.append((record["id"], list(pieces(text, spans))))
        if text != record["text"]:
            remarks.append(f"This text is shown only up to its character {room:,}.")
        if not (room := room - len(text)):
            break
    if len(documents) < total:
        remarks.append(f"{len(documents):,} of {total:,} texts. A slice of the list shows others.")
    return render_cell(documents=documents, remarks=remarks if total else ["No texts."])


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
