"""Draws false triples from a graph, and defines the objective that tells them from true ones."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import nn

from keblm_ray.config.training import Count, Length
from keblm_ray.model.batch import Batch, Forward, Integers
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.base import Concepts, Examples, Objective, Partition
from keblm_ray.objectives.losses import ClassificationLoss, Loss
from keblm_ray.sources.tables import Tables, Tally, drop_duplicates
from keblm_ray.store import hashes

REDRAWS = 32
"""A triple is drawn at most so often, until it is false."""


@dataclass(frozen=True)
class Graph:
    """Holds all true triples, for negative sampling.

    A table of triples has `head` and `tail`, which index `Concepts.nodes`, and a `relation`.
    """

    nodes: pa.Table
    true: pa.Table
    """It has the `key` of every true triple, ascending, which takes eight bytes for each."""

    @classmethod
    def from_lookup(cls, lookup: Tables) -> Self:
        return cls(lookup["nodes"], lookup["true"])

    @classmethod
    def of(cls, nodes: pa.Table, triples: Iterable[pa.Table]) -> Self:
        keys = np.concatenate([_keys(_ends(part), hashes(part["relation"])) for part in triples])
        keys.sort()
        return cls(nodes, pa.table({"key": keys}))

    def words(self, triples: pa.Table) -> list[str]:
        """Words each triple as the sentence "head relation tail"."""
        heads, tails = (self.nodes["name"].take(triples[end]) for end in ("head", "tail"))
        return pc.binary_join_element_wise(heads, triples["relation"], tails, " ").to_pylist()

    def corrupt(
        self, triples: pa.Table, which: NDArray[np.bool_], rng: np.random.Generator
    ) -> tuple[pa.Table, NDArray[np.bool_]]:
        """Replaces the head or the tail of some triples by another node of the same types.

        It also returns which of them could not be made false, as happens in a tiny or dense graph.
        """
        start, stop = self.nodes["start"].to_numpy(), self.nodes["stop"].to_numpy()
        ends, relations = _ends(triples), hashes(triples["relation"])
        corrupted, pending = ends.copy(), np.flatnonzero(which)
        for _ in range(REDRAWS):
            drawn = ends[pending]
            end = np.arange(len(drawn)), rng.integers(2, size=len(drawn))
            drawn[end] = rng.integers(start[drawn[end]], stop[drawn[end]])
            corrupted[pending] = drawn
            pending = pending[~self.is_false(drawn, relations[pending])]
            if not len(pending):
                break
        return _with_ends(triples, corrupted), np.isin(np.arange(len(triples)), pending)

    def is_false(self, ends: Integers, relations: Integers) -> NDArray[np.bool_]:
        """Returns whether each joins two nodes that its relation, given as a hash, does not."""
        true, keys = self.true["key"].to_numpy(), _keys(ends, relations)
        is_true = true[np.searchsorted(true, keys).clip(max=len(true) - 1)] == keys
        return ~is_true & (ends[:, 0] != ends[:, 1])


class GraphObjective(Objective):
    """Has triples as its examples, and their `Graph` as its lookup."""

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
        return Graph.from_lookup(lookup).words(examples)


class Triples(GraphObjective):
    """Classifies triples as true or false, which is the knowledge loss of Clinical KB-BERT."""

    metric = "triple_accuracy"
    texts_per_example = 2

    objective: Literal["triples"] = "triples"
    """The adapter learns whether a triple is true."""
    batch_size: Count = 64
    """The number of true triples in a step. Each comes with a false one."""
    max_length: Length = 128

    @property
    def loss(self) -> Loss:
        return ClassificationLoss(classes=2)

    def lookup(self, concepts: Concepts, train: Iterator[pa.Table], held_out: pa.Table) -> Tables:
        """Adds `seen`: the `node`s without types that stand in each `slot`, sorted by slot."""
        untyped = concepts.ids.filter(pc.equal(pc.list_value_length(concepts.ids["types"]), 0))
        seen = []

        def record_slots(triples: pa.Table) -> pa.Table:
            slots, ends = _slots(triples, concepts.nodes).ravel(), _ends(triples).ravel()
            found = pa.table({"slot": slots, "node": ends})
            seen.append(_distinct(found.filter(pc.is_in(found["node"], untyped["node"]))))
            return triples

        graph = Graph.of(concepts.nodes, map(record_slots, chain(train, [held_out])))
        return vars(graph) | {"seen": _distinct(pa.concat_tables(seen))}

    def encode(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Batch:
        """Follows each triple, labelled 1, with its negative, labelled 0."""
        negatives, is_false = falsify(examples, lookup, rng)
        both = pa.concat_tables([examples, negatives.cast(examples.schema)])
        labels = np.concatenate([np.ones(len(examples), int), ~is_false])
        order = np.arange(len(both)).reshape(2, -1).T.ravel()
        return self.tokenize(both.take(order), lookup, tokenizer).first_tokens(labels[order])

    def tokenize(self, triples: pa.Table, lookup: Tables, tokenizer: Tokenizer) -> Batch:
        """Puts the relation in words, since an adapter could not learn a new token's embedding."""
        return tokenizer(self.texts(triples, lookup), self.max_length)

    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        """Returns the accuracy on the triples that have a negative, so that chance is a half."""
        answers = torch.cat([head(forward(batch)).argmax(1) for batch in batches]).cpu().numpy()
        labels = np.concatenate([batch.labels for batch in batches])
        is_right = (answers == labels).reshape(-1, 2)[labels[1::2] == 0]
        return float(is_right.mean()) if len(is_right) else 0.5


def pair_keys(heads: pa.ChunkedArray, tails: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns what each triple is held out by: its two names, sorted, which its inverse shares.

    A key is null where a name is.
    """
    names = pc.utf8_lower(heads), pc.utf8_lower(tails)
    first = pc.min_element_wise(*names, skip_nulls=False)
    return pc.binary_join_element_wise(first, pc.max_element_wise(*names), "\t")


def falsify(
    triples: pa.Table, lookup: Tables, rng: np.random.Generator
) -> tuple[pa.Table, NDArray[np.bool_]]:
    """Replaces both concepts of each triple by others of the same types, or else the same slot.

    A concept that is alone of its kind stays. It also returns which triples became false. In a
    tiny or dense graph some cannot, and those stay as they are, so the true triple trains twice.
    """
    graph, seen = Graph.from_lookup(lookup), lookup["seen"]
    ends, relations = _ends(triples), hashes(triples["relation"])
    slots = _slots(triples, graph.nodes)
    first, last = (np.searchsorted(seen["slot"].to_numpy(), slots, at) for at in ("left", "right"))
    by_slot = first < last
    start = np.where(by_slot, first, graph.nodes["start"].to_numpy()[ends])
    stop = np.where(by_slot, last, graph.nodes["stop"].to_numpy()[ends])

    false, is_false = ends.copy(), np.zeros(len(triples), bool)
    for _ in range(REDRAWS):
        drawn = rng.integers(start, stop)
        drawn[by_slot] = seen["node"].to_numpy()[drawn[by_slot]]
        is_new = ((drawn != ends) | (stop - start == 1)).all(axis=1)
        is_taken = ~is_false & is_new & graph.is_false(drawn, relations)
        false[is_taken] = drawn[is_taken]
        is_false |= is_taken
        if is_false.all():
            break
    return _with_ends(triples, false), is_false


def _slots(triples: pa.Table, nodes: pa.Table) -> Integers:
    """Returns [triples, 2] numbers, one for each relation, end, and kind of node at that end."""
    kinds = nodes["start"].to_numpy()[_ends(triples)]
    return hashes(triples["relation"])[:, None] ^ (2 * kinds + [0, 1])


def _distinct(seen: pa.Table) -> pa.Table:
    order = [(column, "ascending") for column in seen.column_names]
    return drop_duplicates(seen, seen.column_names).sort_by(order).combine_chunks()


def _ends(triples: pa.Table) -> Integers:
    """Returns the nodes of each triple's head and tail, as [triples, 2]."""
    return np.stack([triples["head"].to_numpy(), triples["tail"].to_numpy()], axis=1)


def _with_ends(triples: pa.Table, ends: Integers) -> pa.Table:
    return pa.table({"head": ends[:, 0], "relation": triples["relation"], "tail": ends[:, 1]})


def _keys(ends: Integers, relations: Integers) -> Integers:
    """Returns the same in both directions, as "interacts with" is true in both, listed in one."""
    return relations ^ (ends.min(axis=1) << 31 | ends.max(axis=1))
