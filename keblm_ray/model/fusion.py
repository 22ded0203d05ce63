"""The fusion of N adapters, with its matrices multiplied together once instead of for each token.

For a token h, adapter n gives zₙ = relu(Dₙh + cₙ) of width m, and uₙ = Uₙzₙ + bₙ of width d. The
library's fusion is

    q = Qh + q₀,   sₙ = q·(Kuₙ + k₀),   p = softmax(dropout(s)),   output = Σₙ pₙVuₙ.

All of that is linear in zₙ:

    sₙ = ((KUₙ)ᵀq)·zₙ + (Kbₙ + k₀)·q,   output = Σₙ (VUₙ)(pₙzₙ) + pₙVbₙ.

So a token needs three products of size d × Nm, and uₙ is never computed. Autograd carries the
gradients through the folding to Q, K and V. k₀ shifts every score alike, but cannot be left out,
because dropout comes before the softmax.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

REGULARISER = 0.01


@dataclass(frozen=True)
class FoldedFusion:
    down: Tensor
    """[Nm, d] the Dₙ."""
    down_bias: Tensor
    query: Tensor
    """[Nm, d] the (KUₙ)ᵀQ."""
    query_bias: Tensor
    offset: Tensor
    """[N, d] the (Kbₙ + k₀)ᵀQ."""
    offset_bias: Tensor
    value: Tensor
    """[d, Nm] the VUₙ."""
    value_bias: Tensor
    """[N, d] the Vbₙ."""
    dropout: float

    @classmethod
    def of(cls, fusion: Any, adapters: Sequence[Any]) -> "FoldedFusion":
        """Fold one layer's `BertFusion` and `Adapter` modules, in their own precision."""
        Q, q0 = fusion.query.weight, fusion.query.bias
        K, k0 = fusion.key.weight, fusion.key.bias
        V = fusion.value.weight
        with torch.autocast(V.device.type, enabled=False):
            U = torch.cat([adapter.adapter_up.weight for adapter in adapters], dim=1)
            b = torch.stack([adapter.adapter_up.bias for adapter in adapters])
            KU, Kb = (K @ U).T, F.linear(b, K, k0)
            return cls(
                down=torch.cat([adapter.adapter_down[0].weight for adapter in adapters]),
                down_bias=torch.cat([adapter.adapter_down[0].bias for adapter in adapters]),
                query=KU @ Q,
                query_bias=KU @ q0,
                offset=Kb @ Q,
                offset_bias=Kb @ q0,
                value=V @ U,
                value_bias=b @ V.T,
                dropout=fusion.dropout.p if fusion.training else 0.0,
            )

    def __call__(self, h: Tensor) -> Tensor:
        """[T, d] to [T, d]."""
        by_adapter = (len(self.offset), -1)
        z = F.linear(h, self.down, self.down_bias).relu().unflatten(1, by_adapter)  # [T, N, m]
        q = F.linear(h, self.query, self.query_bias).unflatten(1, by_adapter)
        scores = (q * z).sum(-1) + F.linear(h, self.offset, self.offset_bias)  # [T, N]
        p = F.dropout(scores, self.dropout).softmax(-1).to(z.dtype)
        return torch.addmm(p @ self.value_bias, (p[..., None] * z).flatten(1), self.value.T)


def fusion_penalty(values: Iterable[Tensor]) -> Tensor:
    """0.01·‖I − V‖² summed over the layers' V, which keeps the fusion near a plain mixture."""
    squares = [(torch.eye(len(V), device=V.device) - V).square().sum() for V in values]
    return REGULARISER * torch.stack(squares).sum()
