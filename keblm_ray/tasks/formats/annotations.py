"""Defines a document whose mentions are marked by their offsets."""

import re
from dataclasses import dataclass, field

from keblm_ray.linking.ids import concept_ids
from keblm_ray.tasks.examples import TypedSpan

Pieces = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Annotation:
    pieces: Pieces
    """Each piece has a start and an end. There are several if other words interrupt the mention."""
    type: str
    id_cell: str
    """It has the ids of the concepts as the file spells them."""
    parts: tuple[str, ...] = ()
    """A file may spell out the conjuncts of a composite mention."""
    quoted: str | None = None
    """The file may repeat the mention's text, against which the offsets are checked."""
    line: int = 0

    @property
    def span(self) -> TypedSpan:
        return TypedSpan(min(self.pieces)[0], max(end for _, end in self.pieces), self.type)

    @property
    def concepts(self) -> tuple[str, ...]:
        return concept_ids(self.id_cell)

    def text_in(self, text: str) -> str:
        return " ".join(text[start:end] for start, end in self.pieces)

    def is_at(self, text: str) -> bool:
        """Returns whether the offsets lie in the text, and give the quoted mention if any."""
        if not (self.pieces and all(0 <= start < end <= len(text) for start, end in self.pieces)):
            return False
        # NCBI-disease has a mention that is spelt with other punctuation than its span.
        return self.quoted is None or _letters(self.text_in(text)) == _letters(self.quoted)

    def is_interrupted(self, text: str) -> bool:
        """Returns whether words lie between the pieces. brat also splits at a line's end."""
        start, end, _ = self.span
        return len(self.pieces) > 1 and text[start:end].split() != self.text_in(text).split()


@dataclass
class Document:
    id: str
    text: str
    line: int = 1
    annotations: list[Annotation] = field(default_factory=list)


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text).lower()
