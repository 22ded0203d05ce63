"""Triples: tell true ones from false ones. This is the knowledge loss of Clinical KB-BERT."""

from collections.abc import Iterator
from itertools import chain
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from keblm_ray.config.training import Count, Length
from keblm_ray.model.backbone import Backbone
from keblm_ray.model.batch import Batch, Forward, Integers
from keblm_ray.model.device import full_precision, to_device
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.concepts import Concepts
from keblm_ray.objectives.graph import REDRAWS, Graph, OnGraph, ends_of, with_ends
from keblm_ray.sources.tables import Tables, first_of_each
from keblm_ray.store import hashes


class Triples(OnGraph):
    metric = "triple_accuracy"

    objective: Literal["triples"] = "triples"
    """Whether a triple is true."""
    batch_size: Count = 64
    """The true triples in a step. Each comes with a false one."""
    max_length: Length = 128

    def lookup(self, concepts: Concepts, train: Iterator[pa.Table], held_out: pa.Table) -> Tables:
        """Adds `seen`: the `node`s without types that stand in each `slot`, sorted by slot."""
        untyped = concepts.ids.filter(pc.equal(pc.list_value_length(concepts.ids["types"]), 0))
        seen = []

        def noted(triples: pa.Table) -> pa.Table:
            slots, ends = _slots(triples, concepts.nodes).ravel(), ends_of(triples).ravel()
            own = pa.table({"slot": slots, "node": ends})
            seen.append(_distinct(own.filter(pc.is_in(own["node"], untyped["node"]))))
            return triples

        graph = Graph.of(concepts.nodes, map(noted, chain(train, [held_out])))
        return vars(graph) | {"seen": _distinct(pa.concat_tables(seen))}

    def encode(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Batch:
        """Each triple, labelled 1, and then its negative, labelled 0."""
        negatives, is_false = falsify(examples, lookup, rng)
        both = pa.concat_tables([examples, negatives.cast(examples.schema)])
        labels = np.concatenate([np.ones(len(examples), int), ~is_false])
        order = np.arange(len(both)).reshape(2, -1).T.ravel()
        return self.tokenize(both.take(order), lookup, tokenizer).first_tokens(labels[order])

    def tokenize(self, triples: pa.Table, lookup: Tables, tokenizer: Tokenizer) -> Batch:
        """The relation is in words, since an adapter could not learn a new token's embedding."""
        return tokenizer(self.texts(triples, lookup), self.max_length)

    def held_out_slices(self, examples: pa.Table, texts_each: int = 2) -> list[pa.Table]:
        return super().held_out_slices(examples, texts_each)

    def head(self, model: nn.Module, backbone: Backbone) -> nn.Module:
        return nn.Linear(backbone.shape.width, 2)

    def has_new_head(self, backbone: Backbone) -> bool:
        return True

    def loss(self, forward: Forward, head: nn.Module, batch: Batch) -> Tensor:
        logits = full_precision(head(forward(batch)))  # [triples, 2]
        return cross_entropy(logits, to_device(batch.labels, logits.device))

    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        """A triple without a negative is left out, so that chance is a half."""
        answers = torch.cat([head(forward(batch)).argmax(1) for batch in batches]).cpu().numpy()
        labels = np.concatenate([batch.labels for batch in batches])
        is_right = (answers == labels).reshape(-1, 2)[labels[1::2] == 0]
        return float(is_right.mean()) if len(is_right) else 0.5


def falsify(
    triples: pa.Table, lookup: Tables, rng: np.random.Generator
) -> tuple[pa.Table, NDArray[np.bool_]]:
    """Replace both concepts of each triple by others of the same types, or else of the same slot.

    A concept that is alone of its kind stays. Also returns which triples became false: in a tiny
    or dense graph some cannot, and those stay as they are.
    """
    graph, seen = Graph.at(lookup), lookup["seen"]
    ends, relations = ends_of(triples), hashes(triples["relation"])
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
    return with_ends(triples, false), is_false


def _slots(triples: pa.Table, nodes: pa.Table) -> Integers:
    """[triples, 2] a number for each relation, end, and kind of node at that end."""
    kinds = nodes["start"].to_numpy()[ends_of(triples)]
    return hashes(triples["relation"])[:, None] ^ (2 * kinds + [0, 1])


def _distinct(seen: pa.Table) -> pa.Table:
    order = [(column, "ascending") for column in seen.column_names]
    return first_of_each(seen, seen.column_names).sort_by(order).combine_chunks()
