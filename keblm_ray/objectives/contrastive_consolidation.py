"""Consolidation, by the contrastive method: the adapters' mean, or a fusion on their losses.

The mean is already a good model. So the stage is short, and reads few documents, however many the
corpus has.
"""

import math
from collections.abc import Sequence
from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat

from keblm_ray.config.training import Count, Length, Share
from keblm_ray.model.backbone import Backbone
from keblm_ray.objectives.consolidation import Consolidation

SHARE_OF_STEPS, FEWEST_STEPS, MOST_STEPS = 0.15, 30, 2000
PAIRS_IN_A_STEP = 128
"""Stored runs depend on these four."""


class ContrastiveConsolidation(Consolidation):
    method = "contrastive"
    tiny_lr = 2.5e-3
    accumulates = False

    fusion: Literal["learned", "mean"] | None = None
    """`learned`, or `mean` for the plain mean of the adapters, with which only the masked-word head
    trains. The default is `mean` if the backbone states a pooling, as sentence encoders do, unless
    you set `steps`, `epochs`, `lr` or a key of replay."""
    epochs: PositiveFloat | None = None  # type: ignore[assignment]
    """Passes over the documents. By default a learned fusion makes 15% as many steps as all
    adapters together, from 30 to 2,000, and a mean makes 30."""
    max_length: Length = 128
    clip: NonNegativeFloat = 1
    """The largest norm of a step's gradient, or 0 for no clipping."""
    dropout: Share | None = 0
    replay: Share = 0.9
    """The share of steps that train on an adapter's pairs, by its loss. The others predict masked
    words in documents."""
    replay_batch_size: Count | None = None
    """The pairs in such a step, by default 128. It is rounded up to a multiple of `batch_size`."""

    @property
    def replay_pairs(self) -> int:
        """Every worker needs equally many."""
        wanted = self.replay_batch_size or PAIRS_IN_A_STEP
        return math.ceil(wanted / self.batch_size) * self.batch_size

    @property
    def learns_fusion(self) -> bool:
        return self.fusion != "mean"

    def for_backbone(self, backbone: Backbone) -> "ContrastiveConsolidation":
        """A sentence encoder has much to lose, and the mean keeps it near its own vectors."""
        given = self.model_dump(exclude_unset=True, exclude_none=True)
        is_tuned = any(key in ("steps", "epochs", "lr") or "replay" in key for key in given)
        is_mean = backbone.stated_pooling and not is_tuned
        return self.model_copy(update={"fusion": self.fusion or ("mean" if is_mean else "learned")})

    def total_steps(self, examples: int, adapters: Sequence[int] = ()) -> int:
        if self.steps or self.epochs:
            return super().total_steps(examples)
        wanted = math.ceil(SHARE_OF_STEPS * sum(adapters)) if self.learns_fusion else 0
        return min(MOST_STEPS, max(FEWEST_STEPS, wanted))
