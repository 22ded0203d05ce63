"""Computes adapters and their fusion, with its matrices multiplied once and not for each token.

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
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from keblm_ray.model.device import for_products
from keblm_ray.model.products import Linear, linear

REGULARISER = 0.01
ALIGNMENT = 8
"""Tensor cores are slower on other widths, so units that are always 0 fill zₙ to a multiple."""


class Adapter(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.down, self.up = Linear(source.adapter_down[0]), Linear(source.adapter_up)

    def forward(self, h: Tensor) -> Tensor:
        return self.up(self.down(h).relu_())


@dataclass(frozen=True)
class FoldedFusion:
    """Holds one layer's folded matrices. `down` and `query` each have a weight and a bias."""

    adapters: int
    down: tuple[Tensor, Tensor]  # Dₙ, as [Nm, d]
    query: tuple[Tensor, Tensor]  # (KUₙ)ᵀQ, as [Nm, d]
    value: Tensor  # VUₙ, as [d, Nm]
    dropout: float

    def __call__(self, h: Tensor) -> Tensor:
        """Returns what the fusion adds to `h`. Both are [T, d]."""
        z, p = self.units_and_weights(h)
        return linear((p.to(z.dtype)[..., None] * z).flatten(1), self.value)

    def units_and_weights(self, h: Tensor) -> tuple[Tensor, Tensor]:
        h, by_adapter = for_products(h), (self.adapters, -1)
        z = linear(h, *self.down).relu_().unflatten(1, by_adapter)  # [T, N, m]
        q = linear(h, *self.query).unflatten(1, by_adapter)
        if q.dtype == torch.float16:  # A few of ModernBERT's tokens would overflow the product.
            q = q.float()
        scores = (q * z).sum(-1)  # [T, N]
        return z, F.dropout(scores, self.dropout).softmax(-1)


class Fusion(nn.Module):
    """Folds the fusions of all L layers at once, since a GPU would wait for each small product."""

    def __init__(self, sources: Sequence[Any], adapters: Sequence[Sequence[Adapter]]) -> None:
        super().__init__()
        self.sources, self.adapters = sources, adapters
        self._kept: list[FoldedFusion] | None = None
        self._frozen_units: list[Tensor] | None = None

    def train(self, mode: bool = True) -> Self:
        self._kept = self._frozen_units = None
        return super().train(mode)

    def folded(self, is_learning: bool) -> list[FoldedFusion]:
        """Returns each layer's fusion. Inference reuses them until `train` or `eval` is called."""
        if self.training or torch.is_grad_enabled():
            return self._fold(self.sources[0].dropout.p if is_learning else 0)
        self._kept = self._kept or self._fold(dropout=0)
        return self._kept

    def _fold(self, dropout: float) -> list[FoldedFusion]:
        names = "query.weight", "query.bias", "key.weight", "key.bias", "value.weight"
        Q, q0, K, k0, V = (torch.stack([*map(attrgetter(name), self.sources)]) for name in names)
        D, c, U, is_constant = self._units()
        KU = torch.baddbmm(is_constant[:, :, None] * k0[:, None], U, K.mT)  # [L, Nm, d], as U is.
        # As a product, the gradient of KU·q₀ is an outer one, which torch 2.13 sends to Triton.
        folded = D, c, KU @ Q, (KU * q0[:, None]).sum(2), V @ U.mT
        layers = zip(*(for_products(part).unbind() for part in folded), strict=True)
        count = len(self.adapters[0])
        return [FoldedFusion(count, (D, c), (Q, q0), V, dropout) for D, c, Q, q0, V in layers]

    def _units(self) -> list[Tensor]:
        """Stacks each part of `_with_constant` as [L, Nm, ...]. Frozen adapters' are cached."""
        trains = any(adapter.down.weight.requires_grad for adapter in self.adapters[0])
        if self._frozen_units and not trains:
            return self._frozen_units
        padded = [_with_constant(adapter) for layer in self.adapters for adapter in layer]
        by_layer = (len(self.adapters), -1)
        units = [torch.cat(parts).unflatten(0, by_layer) for parts in zip(*padded, strict=True)]
        if self.training and not trains:
            self._frozen_units = units
        return units


def fusion_penalty(values: Sequence[Tensor]) -> Tensor:
    """Returns 0.01·‖I − V‖² summed over the layers, which keeps the fusion near a plain mixture."""
    V = torch.stack(list(values))
    identity = torch.eye(V.shape[1], dtype=V.dtype, device=V.device)
    return REGULARISER * F.mse_loss(V, identity.expand_as(V), reduction="sum")


def make_plain_mean(weights: Mapping[str, Tensor]) -> None:
    """Sets K = 0, which makes all scores equal. Q stays random, so that fine-tuning can move K."""
    for name, weight in weights.items():
        if name.endswith(("key.weight", "key.bias")):
            nn.init.zeros_(weight)
        elif name.endswith("value.weight"):
            nn.init.eye_(weight)


def _with_constant(adapter: Adapter) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns Dₙ, cₙ and Uₙᵀ with a row for each added unit, and which unit is always 1."""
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
