"""Defines a linker's results. It imports no library, so that `keblm --help` can read it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

MAX_TOP = 1000
"""The largest number of candidates that one mention can get."""
ACCEPT_AT = 0.95
"""The precision that accepted mentions should have, unless the user states another."""

Decision = Literal["accept", "review", "none"]


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A concept that a mention may mean. Only its first three fields make two of them equal."""

    concept_id: str
    name: str
    """The concept's nearest name, as the dictionary spells it."""
    score: float
    """The cosine between that name and the mention."""
    label: str = field(default="", compare=False)
    """The concept's preferred name."""
    rank_score: float = field(default=0, compare=False)
    """The score that orders the candidates: the cosine, mixed with the similarity in spelling."""
    ties: int = field(default=0, compare=False)
    """The number of other concepts that are just as good, whether or not they are candidates."""
    alt_ids: tuple[str, ...] = field(default=(), compare=False)
    """The other ids by which the dictionary knows the concept."""

    @classmethod
    def joined(cls, parts: Sequence["Candidate"]) -> Self:
        """Returns a composite mention's candidate, which is as good as its worst part."""
        return cls(
            concept_id="|".join(part.concept_id for part in parts),
            name="|".join(part.name for part in parts),
            score=min(part.score for part in parts),
            label="|".join(part.label for part in parts),
            rank_score=min(part.rank_score for part in parts),
            ties=max(part.ties for part in parts),
            alt_ids=tuple(id for part in parts for id in part.alt_ids),
        )


@dataclass(frozen=True, kw_only=True)
class Link:
    """A mention's candidates, and whether to trust the first."""

    candidates: list[Candidate]
    confidence: float
    """The probability that the first candidate is right."""
    decision: Decision
