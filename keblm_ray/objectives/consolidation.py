"""Consolidation: the fusion learns from masked documents, and by replaying each adapter.

Masked LM alone gives the fusion no reason to use the synonym adapter, whose gain is then mostly
lost. On a replay step the fused model reads one adapter's own training texts, and learns to give
the hidden states which that adapter gives alone. That needs no head, negatives or gathering, so it
serves any objective. `replay: 0` is the KEBLM paper's method.
"""

import math
from fractions import Fraction
from typing import TYPE_CHECKING, Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from keblm_ray.model.backbone import Backbone
from keblm_ray.model.device import full_precision
from keblm_ray.model.heads import copy_masked_lm_head
from keblm_ray.objectives.base import Examples, Partition
from keblm_ray.objectives.masked_lm import MaskedLM
from keblm_ray.objectives.training import Count, Length, Share

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Consolidation(MaskedLM):
    table = "documents"
    metric = "document_loss"
    tiny_lr = 1e-3

    batch_size: Count = 32
    max_length: Length = 512
    clip: NonNegativeFloat = 0
    """Off, because it levels the large gradients of the adapter that the fusion is farthest from.
    The fusion then loses that adapter's gain, despite replay."""
    replay: Share = 0.5
    """The share of steps that replay an adapter. 0 is the KEBLM paper's method. `epochs` counts
    only the other steps."""
    replay_batch_size: Count | None = None
    """Texts in a replay step, over as many passes as any other step. At least, and by default,
    `batch_size`."""
    replay_examples: Count = 100_000
    """How many of each adapter's examples replay draws on."""
    replay_weight: PositiveFloat = 10
    """The factor on replay's mean squared error."""

    @model_validator(mode="after")
    def _every_worker_gets_replay_texts(self) -> Self:
        if self.replay_batch_size and self.replay_batch_size < self.batch_size:
            raise ValueError(f"replay_batch_size must be at least batch_size, {self.batch_size}")
        return self

    @classmethod
    def example_keys(cls) -> set[str]:
        return {"held_out"}

    def examples(self, partition: Partition) -> Examples:
        rows = partition.tables["documents"].select(["text"])
        # By text, not by id: the same text often stands under several ids.
        held = self.hold_out(rows["text"], partition, "documents")
        return Examples(rows.filter(~held), rows.filter(held))

    def head(self, model: "PreTrainedModel", backbone: Backbone) -> nn.Module:
        return copy_masked_lm_head(model, trainable=True)

    def steps_for_epochs(self, examples: int) -> int:
        return math.ceil(super().steps_for_epochs(examples) / (1 - self._exact_replay))

    def replays_before(self, step: int) -> int:
        """Replay steps are spread evenly, as a function of the step number alone."""
        return math.floor(step * self._exact_replay)

    def teacher_at(self, step: int, adapters: int) -> int | None:
        """The index of the adapter that `step` replays, or None if it reads documents."""
        replays = self.replays_before(step)
        return replays % adapters if self.replays_before(step + 1) > replays else None

    def replay_loss(self, fused: Tensor, teacher: Tensor) -> Tensor:
        """Both are the last hidden states of all tokens, [T, d]."""
        return self.replay_weight * mse_loss(full_precision(fused), full_precision(teacher))

    @property
    def _exact_replay(self) -> Fraction:
        return Fraction(str(self.replay))
