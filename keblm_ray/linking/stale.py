"""Links the same mentions after each epoch of training, without embedding every name each time."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
from torch import Tensor

from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.linking.index import Vectors
from keblm_ray.linking.linker import (
    Linker,
    LinkerSettings,
    MentionPart,
    Splitting,
    split_mentions,
    unit_vectors,
)
from keblm_ray.model.encoder import Encoder

CONCEPTS_RENEWED = 24
"""The nearest name of so many concepts is embedded again for each mention."""
FEWEST_NAMES = 20_000
"""A smaller dictionary is quick to embed whole."""


def is_worth_keeping(names: int, mentions: int) -> bool:
    return names >= max(FEWEST_NAMES, CONCEPTS_RENEWED * mentions)


class StaleLinker:
    """Keeps the names' vectors from the first time that it links, as `rough` then gives them.

    Names move little from one epoch to the next, so those vectors still show which are near a
    mention. Only these are embedded again, and every match has a vector of the present weights.
    """

    def __init__(
        self, dictionary: Dictionary, settings: LinkerSettings, rough: Callable[[], Encoder]
    ) -> None:
        self.dictionary, self.settings, self.rough = dictionary, settings, rough
        self._linker: Linker | None = None

    def link(
        self, encoder: Encoder, mentions: Sequence[str], top: int, splitting: Splitting
    ) -> list[list[MentionPart]]:
        linker = self._linker = self._linker or self._embed_all(self.rough())
        linker.encoder = encoder
        parts = list(dict.fromkeys(chain(*split_mentions(mentions, self.dictionary, splitting))))
        renewed, matches = set[int](), linker.match(parts, CONCEPTS_RENEWED)
        while True:
            stale = {match.row for match in chain(*matches)} - renewed
            self._renew(linker, encoder, np.array(sorted(stale), np.int64))
            renewed |= stale
            found = linker.link(mentions, top, splitting)
            matches = [part.matches for part in chain(*found)]
            if all(match.row in renewed for match in chain(*matches)):
                return found

    def _embed_all(self, rough: Encoder) -> Linker:
        def embed(texts: list[str]) -> Vectors:
            vectors = self._vectors(rough, texts)
            return lambda: vectors

        return Linker(self.dictionary, rough, self.settings, embed)

    def _renew(self, linker: Linker, encoder: Encoder, rows: np.ndarray) -> None:
        for block in linker.index.blocks:
            if block.vectors and len(places := np.flatnonzero(np.isin(block.rows, rows))):
                texts = self.dictionary.names["text"].take(block.rows[places]).to_pylist()
                block.vectors()[places] = self._vectors(encoder, texts)

    def _vectors(self, encoder: Encoder, texts: list[str]) -> Tensor:
        return unit_vectors(encoder, self.settings, texts).cpu()
