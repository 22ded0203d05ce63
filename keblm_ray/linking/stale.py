"""Links the same mentions after each epoch of training, without embedding every name each time."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
from torch import Tensor

from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.linking.index import Vectors
from keblm_ray.linking.linker import Linker, Match, MentionPart, split_mentions, unit_vectors
from keblm_ray.linking.settings import LinkerSettings, Splitting
from keblm_ray.model.batch import Integers
from keblm_ray.model.encoder import Encoder

CONCEPTS_RENEWED, LEADERS = 16, 2
"""For each mention, the nearest name of so many concepts is renewed, and all names of the first."""
FEWEST_NAMES = 20_000
"""A smaller dictionary is quick to embed whole."""


def is_worth_keeping(names: int, mentions: int) -> bool:
    return names >= max(FEWEST_NAMES, 2 * CONCEPTS_RENEWED * mentions)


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
        near = self._rows_of(linker.match(parts, CONCEPTS_RENEWED))
        renewed, stale = near[:0], near
        while True:
            self._renew(linker, encoder, stale)
            renewed, found = np.union1d(renewed, stale), linker.link(mentions, top, splitting)
            stale = np.setdiff1d(self._rows_of([part.matches for part in chain(*found)]), renewed)
            if not len(stale):
                return found

    def _rows_of(self, rankings: Sequence[list[Match]]) -> Integers:
        """Returns the matches' names, and all names of the concepts that lead a ranking."""
        leaders = [match.name.concept for matches in rankings for match in matches[:LEADERS]]
        is_wanted = np.isin(self.dictionary.names["concept"].to_numpy(), leaders)
        is_wanted[[match.row for match in chain(*rankings)]] = True
        return np.flatnonzero(is_wanted)

    def _embed_all(self, rough: Encoder) -> Linker:
        def embed(texts: list[str]) -> Vectors:
            vectors = self._vectors(rough, texts)
            return lambda: vectors

        return Linker(self.dictionary, rough, self.settings, embed, exact=True)

    def _renew(self, linker: Linker, encoder: Encoder, rows: Integers) -> None:
        for block in linker.index.blocks:
            if block.vectors and len(places := np.flatnonzero(np.isin(block.rows, rows))):
                texts = self.dictionary.names["text"].take(block.rows[places]).to_pylist()
                block.vectors()[places] = self._vectors(encoder, texts)

    def _vectors(self, encoder: Encoder, texts: list[str]) -> Tensor:
        return unit_vectors(encoder, self.settings, texts).cpu()
