"""What a linker answers."""

from dataclasses import dataclass

MAX_TOP = 1000
"""The most candidates for one mention."""


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A concept that a mention may mean."""

    concept_id: str
    name: str
    """The nearest of its names, as the dictionary spells it."""
    score: float
    """The cosine between that name and the mention."""
