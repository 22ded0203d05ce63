"""Defines a linker's results. It imports no library, so that `keblm --help` can read it."""

from dataclasses import dataclass, field
from typing import Literal

MAX_TOP = 1000
"""One mention can get at most this many candidates."""
ACCEPT_AT = 0.95
"""Accepted mentions should have this precision, unless the user states another."""

Decision = Literal["accept", "review", "none"]


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """Names a concept that a mention may mean. Only the first three fields make two equal."""

    concept_id: str
    name: str
    """Gives the concept's nearest name, as the dictionary spells it."""
    score: float
    """Gives the cosine between that name and the mention."""
    label: str = field(default="", compare=False)
    """Gives the concept's preferred name."""
    rank_score: float = field(default=0, compare=False)
    """Orders the candidates, by a mix of the cosine and the similarity in spelling."""
    ties: int = field(default=0, compare=False)
    """This many other concepts are just as good, whether or not they are candidates."""
    alt_ids: tuple[str, ...] = field(default=(), compare=False)
    """The dictionary also knows the concept by these ids."""


@dataclass(frozen=True, kw_only=True)
class Link:
    """Holds a mention's candidates, and says whether to trust the first."""

    candidates: list[Candidate]
    confidence: float
    """The first candidate is right with this probability."""
    decision: Decision
