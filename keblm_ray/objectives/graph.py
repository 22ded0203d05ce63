"""Triples between nodes, from which false triples of the right types can be drawn."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from keblm_ray.hashing import hashes
from keblm_ray.model.batch import Integers

REDRAWS = 32


@dataclass(frozen=True)
class Graph:
    """A table of triples has `head` and `tail`, which index `nodes`, and `relation` in words."""

    nodes: pa.Table
    """As in `Concepts`."""
    true: pa.Table
    """The `key` of every true triple, ascending: eight bytes for each."""

    @classmethod
    def of(cls, nodes: pa.Table, triples: Iterable[pa.Table]) -> "Graph":
        keys = np.concatenate([_keys(_ends(each), hashes(each["relation"])) for each in triples])
        keys.sort()
        return cls(nodes, pa.table({"key": keys}))

    def words(self, triples: pa.Table) -> list[str]:
        """Each triple as the sentence "head relation tail"."""
        heads, tails = (self.nodes["name"].take(triples[end]) for end in ("head", "tail"))
        return pc.binary_join_element_wise(heads, triples["relation"], tails, " ").to_pylist()

    def corrupt(
        self, triples: pa.Table, which: NDArray[np.bool_], rng: np.random.Generator
    ) -> tuple[pa.Table, NDArray[np.bool_]]:
        """Replace the head or the tail of some triples by another node of the same types.

        Also returns which of them could not be made false, as happens in a tiny or dense graph.
        """
        start, stop = self.nodes["start"].to_numpy(), self.nodes["stop"].to_numpy()
        ends, relations = _ends(triples), hashes(triples["relation"])
        corrupted, pending = ends.copy(), np.flatnonzero(which)
        for _ in range(REDRAWS):
            drawn = ends[pending]
            end = np.arange(len(drawn)), rng.integers(2, size=len(drawn))
            drawn[end] = rng.integers(start[drawn[end]], stop[drawn[end]])
            corrupted[pending] = drawn
            is_true = self._has(_keys(drawn, relations[pending]))
            if not len(pending := pending[is_true | (drawn[:, 0] == drawn[:, 1])]):
                break
        columns = {
            "head": corrupted[:, 0],
            "relation": triples["relation"],
            "tail": corrupted[:, 1],
        }
        return pa.table(columns), np.isin(np.arange(len(triples)), pending)

    def _has(self, keys: Integers) -> NDArray[np.bool_]:
        true = self.true["key"].to_numpy()
        return true[np.searchsorted(true, keys).clip(max=len(true) - 1)] == keys


def _ends(triples: pa.Table) -> Integers:
    return np.stack([triples["head"].to_numpy(), triples["tail"].to_numpy()], axis=1)


def _keys(ends: Integers, relations: Integers) -> Integers:
    """The same in both directions, since "interacts with" is true in both and listed in one."""
    return relations ^ (ends.min(axis=1) << 31 | ends.max(axis=1))
