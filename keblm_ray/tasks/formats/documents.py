"""A text with its mentions, as PubTator, BioC and brat give it."""

import re
from dataclasses import dataclass, field

from keblm_ray.linking.ids import concept_ids
from keblm_ray.tasks.examples import TypedSpan


@dataclass(frozen=True)
class Annotation:
    pieces: tuple[tuple[int, int], ...]
    """Where each starts and ends. There are several if other words interrupt the mention."""
    type: str
    id_cell: str
    parts: tuple[str, ...] = ()
    """Of a composite, where the corpus spells them out."""

    @property
    def span(self) -> TypedSpan:
        return TypedSpan(min(self.pieces)[0], max(end for _, end in self.pieces), self.type)

    @property
    def concepts(self) -> tuple[str, ...]:
        return concept_ids(self.id_cell)

    def text_in(self, text: str) -> str:
        return " ".join(text[start:end] for start, end in self.pieces)

    def is_at(self, text: str, stated: str) -> bool:
        """NCBI-disease has a mention that is spelt with other punctuation than its span."""
        is_within = all(0 <= start < end <= len(text) for start, end in self.pieces)
        return bool(self.pieces) and is_within and _letters(self.text_in(text)) == _letters(stated)

    def is_interrupted(self, text: str) -> bool:
        """brat also splits a mention where a line ends."""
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
