"""Relations: a true triple, in words, should outscore false ones by a margin."""

from typing import Literal

import numpy as np
import pyarrow as pa
import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from keblm_ray.config.training import Count, Length
from keblm_ray.model.backbone import Backbone
from keblm_ray.model.batch import Batch, Forward
from keblm_ray.model.device import full_precision, to_device
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.graph import Graph, OnGraph
from keblm_ray.sources.tables import Tables


class Relations(OnGraph):
    metric = "relation_mrr"
    loss_keys = frozenset({"negatives", "held_out_negatives", "margin"})

    objective: Literal["relations"] = "relations"
    """True triples are to outscore false ones."""
    batch_size: Count = 32
    max_length: Length = 128
    negatives: Count = 8
    """False triples for each true one, drawn afresh at every visit."""
    held_out_negatives: Count = 15
    """False triples that a held-out one is ranked among."""
    margin: PositiveFloat = 1
    """By how much a true triple should outscore a false one."""

    def encode(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Batch:
        """Each triple, then its negatives. A label of 0 marks one that could not be made false."""
        graph, texts_each = Graph.at(lookup), 1 + self.negatives
        example, place = np.divmod(np.arange(len(examples) * texts_each), texts_each)
        triples, failed = graph.corrupt(examples.take(example), place > 0, rng)
        return tokenizer(graph.words(triples), self.max_length).first_tokens(labels=1 - failed)

    def encode_held_out(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer
    ) -> list[Batch]:
        rng, ranking = np.random.default_rng(0), self._ranking
        parts = self.held_out_slices(examples, texts_each=1 + ranking.negatives)
        return [ranking.encode(part, lookup, tokenizer, rng) for part in parts]

    def head(self, model: nn.Module, backbone: Backbone) -> nn.Module:
        # No bias: it would cancel in every difference of scores.
        return nn.Linear(backbone.shape.width, 1, bias=False)

    def has_new_head(self, backbone: Backbone) -> bool:
        return True

    def loss(self, forward: Forward, head: nn.Module, batch: Batch) -> Tensor:
        true, false, usable = self._scores(forward, head, batch)
        return margin_loss(true, false, usable, self.margin)

    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        scores = (self._ranking._scores(forward, head, batch) for batch in batches)
        return torch.cat([reciprocal_ranks(*each) for each in scores]).mean().item()

    def _scores(
        self, forward: Forward, head: nn.Module, batch: Batch
    ) -> tuple[Tensor, Tensor, Tensor]:
        first_tokens = full_precision(forward(batch))
        with torch.autocast(first_tokens.device.type, enabled=False):
            scores = head(first_tokens).view(-1, 1 + self.negatives)
        usable = to_device(batch.labels, scores.device).view_as(scores)
        return scores[:, :1], scores[:, 1:], usable[:, 1:]

    @property
    def _ranking(self) -> "Relations":
        return self.model_copy(update={"negatives": self.held_out_negatives})


def margin_loss(true: Tensor, false: Tensor, usable: Tensor, margin: float) -> Tensor:
    """The KEBLM paper's equation 1, (1/B) Σᵢ max(0, λ − f(x) + f(x̃ᵢ)), averaged over triples.

    true: [triples, 1]. false, usable: [triples, B].
    """
    hinges = (margin - true + false).relu() * usable
    return (hinges.sum(1) / usable.sum(1).clamp(min=1)).mean()


def reciprocal_ranks(true: Tensor, false: Tensor, usable: Tensor) -> Tensor:
    """[triples]. A tie costs half a place, so that constant scores do not come first."""
    ahead = ((false > true) + 0.5 * (false == true)) * usable
    return 1 / (1 + ahead.sum(1))
