"""Adapters, and their fusion, whose matrices are multiplied together once and not for each token.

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

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from keblm_ray.model.device import for_products

REGULARISER = 0.01
ALIGNMENT = 8
"""Tensor cores are slower on other widths, so units that are always 0 fill zₙ to a multiple."""


class Adapter(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.down, self.up = source.adapter_down[0], source.adapter_up

    def forward(self, h: Tensor) -> Tensor:
        return self.up(self.down(h).relu_())


@dataclass(frozen=True)
class FoldedFusion:
    adapters: int
    down: tuple[Tensor, Tensor]
    """[Nm, d] the Dₙ, and their bias."""
    query: tuple[Tensor, Tensor]
    """[Nm, d] the (KUₙ)ᵀQ, and their bias."""
    value: Tensor
    """[d, Nm] the VUₙ."""
    dropout: float

    def __call__(self, h: Tensor) -> Tensor:
        """[T, d] to [T, d]."""
        h, by_adapter = for_products(h), (self.adapters, -1)
        z = F.linear(h, *self.down).relu_().unflatten(1, by_adapter)  # [T, N, m]
        scores = (F.linear(h, *self.query).unflatten(1, by_adapter) * z).sum(-1)  # [T, N]
        p = F.dropout(scores, self.dropout).softmax(-1).to(z.dtype)
        return F.linear((p[..., None] * z).flatten(1), self.value)


class Fusion(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.query, self.key, self.value = source.query, source.key, source.value
        self.dropout = source.dropout
        self._kept: FoldedFusion | None = None

    def train(self, mode: bool = True) -> Self:
        self._kept = None
        return super().train(mode)

    def folded(self, adapters: Sequence[Any], is_learning: bool) -> FoldedFusion:
        """For inference it is folded once, and kept until `train` or `eval` is next called."""
        if self.training or torch.is_grad_enabled():
            return self._fold(adapters, self.dropout.p if is_learning else 0)
        self._kept = self._kept or self._fold(adapters, dropout=0)
        return self._kept

    def _fold(self, adapters: Sequence[Adapter], dropout: float) -> FoldedFusion:
        """In the weights' own precision. Only the results are rounded to autocast's."""
        Q, q0 = self.query.weight, self.query.bias
        K, k0 = self.key.weight, self.key.bias
        V = self.value.weight
        with torch.autocast(V.device.type, enabled=False):
            D, c, U, is_constant = map(torch.cat, zip(*map(_with_constant, adapters), strict=True))
            KU = torch.addr(U @ K.T, is_constant, k0)  # [Nm, d], as U is here.
            folded = D, c, KU @ Q, KU @ q0, V @ U.T
        D, c, query, query_bias, value = map(for_products, folded)
        return FoldedFusion(len(adapters), (D, c), (query, query_bias), value, dropout)


def fusion_penalty(values: Sequence[Tensor]) -> Tensor:
    """0.01·‖I − V‖² summed over the layers' V, which keeps the fusion near a plain mixture."""
    identity = torch.eye(len(values[0]), dtype=values[0].dtype, device=values[0].device)
    squares = [F.mse_loss(V, identity, reduction="sum") for V in values]
    return REGULARISER * torch.stack(squares).sum()


def make_plain_mean(weights: Mapping[str, Tensor]) -> None:
    """With K = 0 all scores are equal. Q stays random, so that fine-tuning can still move K."""
    for name, weight in weights.items():
        if name.endswith(("key.weight", "key.bias")):
            nn.init.zeros_(weight)
        elif name.endswith("value.weight"):
            nn.init.eye_(weight)


def _with_constant(adapter: Adapter) -> tuple[Tensor, Tensor, Tensor, Tensor]:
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
