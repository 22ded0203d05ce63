"""Triples as integers, from which false triples of the right types can be drawn."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from keblm_ray.model.batch import Integers
from keblm_ray.objectives.base import Tables

COLUMNS = ("head", "relation", "tail")
HEAD, RELATION, TAIL = range(3)
REDRAWS = 32


@dataclass(frozen=True)
class Graph:
    """A triple is three indices: into `nodes`, `relations` and `nodes`.

    Concepts with the same types and name are one node, since the model sees only the words. OMIM
    and Orphanet list many diseases twice, and one's held-out triple is the other's training text.
    """

    nodes: pa.Table
    """`concept_id`, `name`, and the range `start`, `stop` of the nodes with the same types."""
    relations: pa.Table
    """`words`."""
    true: pa.Table
    """The `key` of every true triple, ascending."""

    @classmethod
    def build(cls, triples: pa.Table, concepts: pa.Table) -> tuple["Graph", Integers, int]:
        """The graph, its distinct triples [n, 3], and how many rows had an end without a name."""
        nodes, node_of_concept = _merge_namesakes(concepts)
        heads, tails = (
            node_of_concept.take(pc.index_in(triples[end], concepts["concept_id"]))
            for end in ("head_id", "tail_id")
        )
        words = pc.unique(triples["relation"]).sort()
        named = pa.table([heads, pc.index_in(triples["relation"], words), tails], COLUMNS)
        named = named.drop_null()
        indices = cls.indices(named)
        keys, first = np.unique(_keys(indices, len(nodes)), return_index=True)
        graph = cls(nodes, pa.table({"words": words}), pa.table({"key": keys}))
        return graph, indices[first], len(triples) - len(named)

    @staticmethod
    def indices(table: pa.Table) -> Integers:
        return np.stack([table[column].to_numpy() for column in COLUMNS], axis=1).astype(np.int64)

    @staticmethod
    def table(triples: Integers) -> pa.Table:
        return pa.table(list(triples.T), COLUMNS)

    @property
    def lookup(self) -> Tables:
        """`Graph(**lookup)` is this graph again."""
        return {"nodes": self.nodes, "relations": self.relations, "true": self.true}

    def words(self, triples: Integers) -> list[str]:
        """Each triple as the sentence "head relation tail"."""
        heads, tails = (self.nodes["name"].take(triples[:, end]) for end in (HEAD, TAIL))
        relations = self.relations["words"].take(triples[:, RELATION])
        return pc.binary_join_element_wise(heads, relations, tails, " ").to_pylist()

    def pairs(self, triples: Integers) -> pa.Array:
        """Each triple's two ids in sorted order, which its inverse shares."""
        heads, tails = (self.nodes["concept_id"].take(triples[:, end]) for end in (HEAD, TAIL))
        ordered = pc.min_element_wise(heads, tails), pc.max_element_wise(heads, tails)
        return pc.binary_join_element_wise(*ordered, "\t")

    def corrupt(
        self, triples: Integers, rng: np.random.Generator
    ) -> tuple[Integers, NDArray[np.bool_]]:
        """Replace each triple's head or tail by another node of the same types.

        Also returns which results are false. In a tiny or dense graph, some may stay true.
        """
        start, stop = self.nodes["start"].to_numpy(), self.nodes["stop"].to_numpy()
        corrupted, pending = triples.copy(), np.arange(len(triples))
        for _ in range(REDRAWS):
            drawn = triples[pending]
            end = np.arange(len(drawn)), rng.choice([HEAD, TAIL], len(drawn))
            drawn[end] = rng.integers(start[drawn[end]], stop[drawn[end]])
            corrupted[pending] = drawn
            pending = pending[self._is_true(drawn) | (drawn[:, HEAD] == drawn[:, TAIL])]
            if not len(pending):
                break
        return corrupted, ~np.isin(np.arange(len(triples)), pending)

    def _is_true(self, triples: Integers) -> NDArray[np.bool_]:
        true, keys = self.true["key"].to_numpy(), _keys(triples, len(self.nodes))
        return true[np.searchsorted(true, keys).clip(max=len(true) - 1)] == keys


def _keys(triples: Integers, nodes: int) -> Integers:
    return (triples[:, RELATION] * nodes + triples[:, HEAD]) * nodes + triples[:, TAIL]


def _merge_namesakes(concepts: pa.Table) -> tuple[pa.Table, pa.Array]:
    """The nodes, sorted by their types, and each concept's node."""
    types = pc.binary_join(concepts["types"], "|")
    identity = pc.binary_join_element_wise(types, pc.utf8_lower(concepts["name"]), "\t")
    node_of_concept = pc.rank(identity, tiebreaker="dense").to_numpy().astype(np.int64) - 1
    _, first = np.unique(node_of_concept, return_index=True)
    kind = pc.dictionary_encode(types.take(first).combine_chunks()).indices.to_numpy()
    nodes = pa.table(
        {
            "concept_id": concepts["concept_id"].take(first),
            "name": concepts["name"].take(first),
            "start": np.searchsorted(kind, kind, "left"),
            "stop": np.searchsorted(kind, kind, "right"),
        }
    )
    return nodes, pa.array(node_of_concept)
