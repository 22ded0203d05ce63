"""Teaches which concepts a knowledge base's triples connect."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from keblm_ray.config.training import Count, Length
from keblm_ray.model.batch import Batch, Forward
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.base import Examples, Partition
from keblm_ray.objectives.losses import MarginRankingLoss, unit_vectors
from keblm_ray.objectives.texts import PAIRS, PairObjective, normalize_names
from keblm_ray.objectives.triples import Graph, GraphObjective, pair_keys
from keblm_ray.sources.tables import Tables, Tally

DENIAL = "is not related to"


class RelationsInfoNCE(PairObjective):
    """Gives the names of a triple's two concepts close vectors.

    The relation is not worded, because a user embeds bare names.
    """

    table = "triples"
    metric = "relation_mrr"
    loss_keys = PairObjective.loss_keys | {"held_out_negatives"}

    objective: Literal["relations"] = "relations"
    """The preferred names of a triple's two concepts are a pair."""
    held_out_negatives: Count = 15
    """The number of other held-out triples' tails that a triple's own is ranked among."""

    def examples(self, partition: Partition) -> Examples:
        rows, tally = partition.tables["triples"], Tally()
        rows = tally.keep(rows, pc.not_equal(rows["relation"], DENIAL), "it denies a relation")
        names = (partition.concepts.find(rows[end])["name"] for end in ("head_id", "tail_id"))
        heads, tails = map(normalize_names, names)
        pairs = pa.table([heads, tails, heads, tails], schema=PAIRS)
        is_named = pair_keys(heads, tails).is_valid()
        pairs = tally.keep(pairs, is_named, "a concept has no name", suspicious=True)
        held = self.hold_out(pair_keys(pairs["first"], pairs["second"]), partition, "triples")
        return Examples(pairs.filter(~held), pairs.filter(held), tally)

    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        # The held-out triples are shuffled, so the next ones serve as each one's negatives.
        vectors, concepts = unit_vectors(forward, batches, self.modules)
        heads, tails, ends = vectors[::2], vectors[1::2], concepts.view(-1, 2)
        shifts = range(min(1 + self.held_out_negatives, max(2, len(ends))))
        cosines = torch.stack([(heads * tails.roll(-n, 0)).sum(1) for n in shifts], 1)
        shares = [(ends[:, :, None] == ends.roll(-n, 0)[:, None]).flatten(1).any(1) for n in shifts]
        usable = ~torch.stack(shares[1:], 1)
        return reciprocal_ranks(cosines[:, :1], cosines[:, 1:], usable).mean().item()


class RelationsMargin(GraphObjective):
    """Trains a head to score a true triple, in words, above false ones."""

    metric = "relation_mrr"
    loss_keys = frozenset({"negatives", "held_out_negatives", "margin"})

    objective: Literal["relations"] = "relations"
    """True triples are to outscore false ones."""
    batch_size: Count = 32
    max_length: Length = 128
    negatives: Count = 8
    """The number of false triples for each true one, which are drawn afresh at every visit."""
    held_out_negatives: Count = 15
    """The number of false triples that a held-out one is ranked among."""
    margin: PositiveFloat = 1
    """The margin by which a true triple should outscore a false one."""

    @property
    def loss(self) -> MarginRankingLoss:
        return MarginRankingLoss(self.margin, self.negatives)

    def encode(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Batch:
        """Follows each triple with its negatives. One that is not false has the label 0."""
        graph, texts_each = Graph.from_lookup(lookup), 1 + self.negatives
        example, place = np.divmod(np.arange(len(examples) * texts_each), texts_each)
        triples, failed = graph.corrupt(examples.take(example), place > 0, rng)
        return tokenizer(graph.words(triples), self.max_length).first_tokens(labels=1 - failed)

    def encode_held_out(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer
    ) -> list[Batch]:
        rng = np.random.default_rng(0)
        ranking = self.model_copy(update={"negatives": self.held_out_negatives})
        parts = self.held_out_slices(examples, 1 + self.held_out_negatives)
        return [ranking.encode(part, lookup, tokenizer, rng) for part in parts]

    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        ranking = MarginRankingLoss(self.margin, self.held_out_negatives)
        ranks = [reciprocal_ranks(*ranking.scores(forward, head, batch)) for batch in batches]
        return torch.cat(ranks).mean().item()


def reciprocal_ranks(true: Tensor, false: Tensor, usable: Tensor) -> Tensor:
    """Returns one for each triple. A tie costs half a place, so that constant scores do not win."""
    ahead = ((false > true) + 0.5 * (false == true)) * usable
    return 1 / (1 + ahead.sum(1))
