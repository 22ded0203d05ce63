"""Consolidation: the fusion learns from masked documents, and by replaying each adapter.

Masked LM alone gives the fusion no reason to use the synonym adapter, whose gain is then mostly
lost. On a replay step the fused model reads one adapter's own training texts, and learns to give
the hidden states which that adapter gives alone. That needs no head, negatives or gathering, so it
serves any objective. `replay: 0` is the KEBLM paper's method.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from keblm_ray.config.training import Count, Length, Share
from keblm_ray.model.backbone import Backbone
from keblm_ray.model.device import full_precision
from keblm_ray.model.heads import copy_masked_lm_head
from keblm_ray.objectives.base import Draw, Examples, Partition
from keblm_ray.objectives.masked_lm import MaskedLM


class Consolidation(MaskedLM):
    table = "documents"
    metric = "document_loss"
    tiny_lr = 1e-3

    batch_size: Count = 32
    max_length: Length = 512
    clip: NonNegativeFloat = 0
    """Clipping is off, because it shrinks the gradient of the adapter that the fusion is farthest
    from, and the fusion would then lose that adapter's gain."""
    replay: Share = 0.5
    """The share of steps that replay an adapter. 0 is the KEBLM paper's method. `epochs` counts
    only the other steps."""
    replay_batch_size: Count | None = None
    """The texts in a replay step, which has as many micro-batches as any other. The default is
    `batch_size`, which is also the least allowed."""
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

    @property
    def learns_fusion(self) -> bool:
        return True

    def examples(self, partition: Partition) -> Examples:
        rows = partition.tables["documents"].select(["text"])
        # By text, not by id: the same text often stands under several ids.
        held = self.hold_out(rows["text"], partition, "documents")
        return Examples(rows.filter(~held), rows.filter(held))

    def head(self, model: nn.Module, backbone: Backbone) -> nn.Module:
        return copy_masked_lm_head(model, backbone, trainable=True)

    def total_steps(self, examples: int, adapters: Sequence[int] = ()) -> int:
        return self.steps or math.ceil(super().total_steps(examples) / (1 - self._exact_replay))

    def draw_at(self, step: int, adapters: int) -> Draw:
        """Replay steps are spread evenly, and take the adapters in turn."""
        replays = math.floor(step * self._exact_replay)
        is_replay = math.floor((step + 1) * self._exact_replay) > replays
        return Draw(step - replays, teacher=replays % adapters if is_replay else None)

    def replay_loss(self, fused: Tensor, teacher: Tensor) -> Tensor:
        """Both are the last hidden states of all tokens, [T, d]."""
        return self.replay_weight * mse_loss(full_precision(fused), full_precision(teacher))

    @property
    def _exact_replay(self) -> Fraction:
        return Fraction(str(self.replay if self.learns_fusion else 0))
