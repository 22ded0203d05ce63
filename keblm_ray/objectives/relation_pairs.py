"""Relations, by the contrastive method: the names of a triple's two concepts are a pair.

The relation is not worded. A user embeds bare names, and it is their vectors that should be close.
"""

from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import nn

from keblm_ray.config.training import Count
from keblm_ray.model.batch import Batch, Forward
from keblm_ray.objectives.base import Examples, Partition
from keblm_ray.objectives.concepts import pair_keys
from keblm_ray.objectives.contrastive import PAIRS, Contrastive, spelt, vectors_of
from keblm_ray.objectives.relations import reciprocal_ranks
from keblm_ray.sources.tally import Tally

DENIAL = "is not related to"


class RelationPairs(Contrastive):
    table = "triples"
    metric = "relation_mrr"
    loss_keys = Contrastive.loss_keys | {"held_out_negatives"}

    objective: Literal["relations"] = "relations"
    """The preferred names of a triple's two concepts are a pair."""
    held_out_negatives: Count = 15
    """The tails of other held-out triples that a triple's own is ranked among."""

    def examples(self, partition: Partition) -> Examples:
        rows, tally = partition.tables["triples"], Tally()
        rows = tally.keep(rows, pc.not_equal(rows["relation"], DENIAL), "it denies a relation")
        heads, tails = (
            spelt(partition.concepts.find(rows[end])["name"]) for end in ("head_id", "tail_id")
        )
        pairs = pa.table([heads, tails, heads, tails], schema=PAIRS)
        is_named = pair_keys(heads, tails).is_valid()
        pairs = tally.keep(pairs, is_named, "a concept has no name", suspicious=True)
        held = self.hold_out(pair_keys(pairs["first"], pairs["second"]), partition, "triples")
        return Examples(pairs.filter(~held), pairs.filter(held), tally)

    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        """The held-out triples are shuffled, so the rivals of each are simply the next ones."""
        vectors, concepts = vectors_of(forward, batches)
        heads, tails, ends = vectors[::2], vectors[1::2], concepts.view(-1, 2)
        shifts = range(min(1 + self.held_out_negatives, max(2, len(ends))))
        cosines = torch.stack([(heads * tails.roll(-n, 0)).sum(1) for n in shifts], 1)
        shares = [(ends[:, :, None] == ends.roll(-n, 0)[:, None]).flatten(1).any(1) for n in shifts]
        usable = ~torch.stack(shares[1:], 1)
        return reciprocal_ranks(cosines[:, :1], cosines[:, 1:], usable).mean().item()
