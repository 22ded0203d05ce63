"""Gives the padded baseline FlashAttention, which it cannot turn on by itself.

With transformers 4.57, `adapters` has only SDPA for BERT, and SDPA leaves FlashAttention for a
slower kernel once a batch has a padding mask. So this does what transformers does for the models
that have `flash_attention_2`: it takes the padding off for attention, and then puts it back. Where
texts are too short for FlashAttention, it gets the faster kernel that our layers then use.
"""

from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import chain, repeat
from typing import Any
from unittest.mock import patch  # noqa: TID251

import numpy as np
import torch
from torch import Tensor, nn

from keblm_ray.model.attention import AttentionConfig, attention_for_batch
from keblm_ray.model.batch import Batch
from keblm_ray.model.device import for_products, to_device


def layer_windows(model: nn.Module) -> list[int | None]:
    """Returns how far each of ModernBERT's layers sees, and nothing for another model."""
    sides = (vars(module).get("local_attention") for module in model.modules())
    return [side[0] if side[0] > 0 else None for side in sides if isinstance(side, tuple)]


def unpadded_attention(
    batch: Batch, windows: list[int | None], device: torch.device
) -> AbstractContextManager[Any]:
    """Replaces SDPA for one forward pass over `batch`, with the kernel that our layers use."""
    real = np.arange(batch.lengths.max()) < batch.lengths[:, None]
    slots, layers = to_device(np.flatnonzero(real), device), chain(windows, repeat(None))
    planned = cache(partial(attention_for_batch, batch, only_rows=False, device=device))

    def attend(*heads: Tensor, **_: Any) -> Tensor:  # Each is [texts, heads, longest, size].
        rows = (for_products(part).transpose(1, 2).flatten(0, 1) for part in heads)
        attention = planned(AttentionConfig(window=next(layers)), head_size=heads[0].shape[3])
        output = attention(*(part.index_select(0, slots) for part in rows))
        padded = output.new_zeros(real.size, *output.shape[1:]).index_copy_(0, slots, output)
        return padded.unflatten(0, real.shape).transpose(1, 2)

    return patch("torch.nn.functional.scaled_dot_product_attention", attend)
