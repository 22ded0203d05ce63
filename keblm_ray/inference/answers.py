"""What a model answers. The commands print the same fields as JSON."""

from dataclasses import dataclass

from keblm_ray.linking.candidate import Decision


@dataclass(frozen=True, kw_only=True)
class Label:
    """The class of a pair of texts. A pair of two empty texts has none."""

    label: str | None
    probabilities: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Span:
    """A span of a text: `text` is `original[start:end]`."""

    start: int
    end: int
    type: str
    text: str


@dataclass(frozen=True, kw_only=True)
class LinkedSpan(Span):
    """A span with its best concept. One that the model cannot read has none."""

    concept_id: str | None
    label: str | None
    confidence: float
    """The chance that the concept is right, if the span is."""
    decision: Decision


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """The weight that the fusion gave each adapter."""

    tokens: list[str]
    adapters: list[str]
    weights: list[list[list[float]]]
    """By layer, token and adapter. They sum to 1 over the adapters."""
