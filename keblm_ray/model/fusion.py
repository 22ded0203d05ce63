"""The fusion of N adapters, with its matrices multiplied together once instead of for each token.

For a token h, adapter n gives zₙ = relu(Dₙh + cₙ) of width m, and uₙ = Uₙzₙ + bₙ of width d. The
library's fusion is

    q = Qh + q₀,   sₙ = q·(Kuₙ + k₀),   p = softmax(dropout(s)),   output = Σₙ pₙVuₙ.

Give zₙ one more unit that is always 1, and let bₙ be its column of Uₙ. With k₀ added to that
column of KUₙ, all of the above is linear in zₙ:

    sₙ = ((KUₙ)ᵀq)·zₙ,   output = Σₙ (VUₙ)(pₙzₙ).

So a token needs three products of size d × Nm, and uₙ is never computed. Autograd carries the
gradients through the folding to Q, K and V. k₀ shifts every score alike, but cannot be left out,
because dropout comes before the softmax.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from keblm_ray.model.device import for_products
from keblm_ray.model.layer import Bottleneck, Linear

REGULARISER = 0.01
ALIGNMENT = 8
"""Tensor cores are slower on other widths, so units that are always 0 fill zₙ to a multiple."""


@dataclass(frozen=True)
class FoldedFusion:
    adapters: int
    down: Linear
    """[Nm, d] the Dₙ."""
    query: Linear
    """[Nm, d] the (KUₙ)ᵀQ."""
    value: Tensor
    """[d, Nm] the VUₙ."""
    dropout: float

    @classmethod
    def of(cls, fusion: Any, adapters: Sequence[Bottleneck], training: bool) -> "FoldedFusion":
        """Fold one layer's `BertFusion` in its own precision, and only then round to autocast's."""
        Q, q0 = fusion.query.weight, fusion.query.bias
        K, k0 = fusion.key.weight, fusion.key.bias
        V = fusion.value.weight
        with torch.autocast(V.device.type, enabled=False):
            D, c, U, is_constant = map(torch.cat, zip(*map(_with_constant, adapters), strict=True))
            KU = torch.addr(U @ K.T, is_constant, k0)  # [Nm, d], as U is here.
            query, query_bias, value = KU @ Q, KU @ q0, V @ U.T
        return cls(
            adapters=len(adapters),
            down=Linear(for_products(D), for_products(c)),
            query=Linear(for_products(query), for_products(query_bias)),
            value=for_products(value),
            dropout=fusion.dropout.p if training else 0.0,
        )

    def __call__(self, h: Tensor) -> Tensor:
        """[T, d] to [T, d]."""
        h, by_adapter = for_products(h), (self.adapters, -1)
        z = self.down(h).relu_().unflatten(1, by_adapter)  # [T, N, m]
        scores = (self.query(h).unflatten(1, by_adapter) * z).sum(-1)  # [T, N]
        p = F.dropout(scores, self.dropout).softmax(-1).to(z.dtype)
        return F.linear((p[..., None] * z).flatten(1), self.value)


def fusion_penalty(values: Sequence[Tensor]) -> Tensor:
    """0.01·‖I − V‖² summed over the layers' V, which keeps the fusion near a plain mixture."""
    identity = torch.eye(len(values[0]), dtype=values[0].dtype, device=values[0].device)
    squares = [F.mse_loss(V, identity, reduction="sum") for V in values]
    return REGULARISER * torch.stack(squares).sum()


def _with_constant(adapter: Bottleneck) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Dₙ, cₙ and Uₙᵀ with the added units, a row for each unit, and which of them is always 1."""
    down, up = adapter.down, adapter.up
    width = len(down.bias)
    added = ALIGNMENT - width % ALIGNMENT
    is_constant = F.pad(down.bias.new_ones(1), (width, added - 1))
    return (
        F.pad(down.weight, (0, 0, 0, added)),
        F.pad(down.bias, (0, added)) + is_constant,
        F.pad(torch.cat([up.weight.T, up.bias[None]]), (0, 0, 0, added - 1)),
        is_constant,
    )
