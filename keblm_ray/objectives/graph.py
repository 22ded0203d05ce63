"""Triples between nodes, from which false triples of the right types can be drawn."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from keblm_ray.model.batch import Integers
from keblm_ray.objectives.base import Examples, Objective, Partition
from keblm_ray.objectives.concepts import Concepts, pair_keys
from keblm_ray.sources.tables import Tables
from keblm_ray.sources.tally import Tally
from keblm_ray.store import hashes

REDRAWS = 32


@dataclass(frozen=True)
class Graph:
    """A table of triples has `head` and `tail`, which index `nodes`, and `relation` in words."""

    nodes: pa.Table
    """As in `Concepts`."""
    true: pa.Table
    """The `key` of every true triple, ascending: eight bytes for each."""

    @classmethod
    def at(cls, lookup: Tables) -> "Graph":
        return cls(lookup["nodes"], lookup["true"])

    @classmethod
    def of(cls, nodes: pa.Table, triples: Iterable[pa.Table]) -> "Graph":
        keys = np.concatenate([_keys(ends_of(each), hashes(each["relation"])) for each in triples])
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
        ends, relations = ends_of(triples), hashes(triples["relation"])
        corrupted, pending = ends.copy(), np.flatnonzero(which)
        for _ in range(REDRAWS):
            drawn = ends[pending]
            end = np.arange(len(drawn)), rng.integers(2, size=len(drawn))
            drawn[end] = rng.integers(start[drawn[end]], stop[drawn[end]])
            corrupted[pending] = drawn
            pending = pending[~self.is_false(drawn, relations[pending])]
            if not len(pending):
                break
        return with_ends(triples, corrupted), np.isin(np.arange(len(triples)), pending)

    def is_false(self, ends: Integers, relations: Integers) -> NDArray[np.bool_]:
        """Whether each joins two nodes that its relation does not. `relations` are hashes."""
        true, keys = self.true["key"].to_numpy(), _keys(ends, relations)
        is_true = true[np.searchsorted(true, keys).clip(max=len(true) - 1)] == keys
        return ~is_true & (ends[:, 0] != ends[:, 1])


class OnGraph(Objective):
    """An objective whose examples are triples, and whose lookup is their `Graph`."""

    table = "triples"

    def examples(self, partition: Partition) -> Examples:
        rows, tally = partition.tables["triples"], Tally()
        heads, tails = (partition.concepts.find(rows[end]) for end in ("head_id", "tail_id"))
        columns = {"head": heads["node"], "relation": rows["relation"], "tail": tails["node"]}
        triples = pa.table(columns | {"pair": pair_keys(heads["name"], tails["name"])})
        triples = tally.keep(
            triples, triples["pair"].is_valid(), "a concept has no name", suspicious=True
        )
        held = self.hold_out(triples["pair"], partition, "triples")
        triples = triples.drop_columns("pair")
        return Examples(triples.filter(~held), triples.filter(held), tally)

    def lookup(self, concepts: Concepts, train: Iterator[pa.Table], held_out: pa.Table) -> Tables:
        return vars(Graph.of(concepts.nodes, chain(train, [held_out])))

    def texts(self, examples: pa.Table, lookup: Tables) -> list[str]:
        return Graph.at(lookup).words(examples)


def ends_of(triples: pa.Table) -> Integers:
    """[triples, 2] the head's node and the tail's."""
    return np.stack([triples["head"].to_numpy(), triples["tail"].to_numpy()], axis=1)


def with_ends(triples: pa.Table, ends: Integers) -> pa.Table:
    return pa.table({"head": ends[:, 0], "relation": triples["relation"], "tail": ends[:, 1]})


def _keys(ends: Integers, relations: Integers) -> Integers:
    """The same in both directions, since "interacts with" is true in both and listed in one."""
    return relations ^ (ends.min(axis=1) << 31 | ends.max(axis=1))
