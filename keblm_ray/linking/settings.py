"""Holds the linker's version and settings, which the cache and the matcher need without torch."""

from typing import Literal, NamedTuple

from keblm_ray.model.backbone import Pooling

VERSION = 3
"""Raise it with any change to what a dictionary gives, or to what the linker answers."""
NGRAM_WEIGHT = 0.2
"""This is MiniLM's best weight on the dev splits of five corpora, where it raised the mean
`unseen_top1` by two points. Weaker encoders do better with more."""

Splitting = Literal["none", "bars", "lists"]
"""Says where a composite is split. `lists` is at bars, or else as in "skin and lung cancer"."""


class LinkerSettings(NamedTuple):
    """Says how a model links. A fine-tuned model keeps the settings of its task."""

    strip_punctuation: bool
    max_length: int
    pooling: Pooling
    ngram_weight: float
