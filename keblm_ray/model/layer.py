"""One layer of a frozen BERT, on tokens that have no padding between them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from keblm_ray.model.attention import Attention

Knowledge = Callable[[Tensor], Tensor]
"""What an adapter or the fusion adds to a layer's output: [R, d] to [R, d]."""


@dataclass(frozen=True)
class Linear:
    """Without the LoRA wrapper that the library puts around each of the backbone's matrices."""

    weight: Tensor
    bias: Tensor

    @classmethod
    def of(cls, module: nn.Linear) -> "Linear":
        return cls(module.weight, module.bias)

    @classmethod
    def fused(cls, *modules: nn.Linear) -> "Linear":
        """One product for several. The modules become views of it, so no weight is held twice."""
        weight = torch.cat([module.weight for module in modules])
        for module, view in zip(modules, weight.chunk(len(modules)), strict=True):
            module.weight.data = view
        return cls(weight, torch.cat([module.bias for module in modules]))

    def __getitem__(self, outputs: slice) -> "Linear":
        return Linear(self.weight[outputs], self.bias[outputs])

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class Bottleneck:
    """One adapter in one layer."""

    down: Linear
    up: Linear

    @classmethod
    def of(cls, adapter: Any) -> "Bottleneck":
        return cls(Linear.of(adapter.adapter_down[0]), Linear.of(adapter.adapter_up))

    def __call__(self, h: Tensor) -> Tensor:
        return self.up(self.down(h).relu_())


@dataclass(frozen=True)
class Layer:
    heads: int
    qkv: Linear
    merge: Linear
    attention_norm: nn.LayerNorm
    widen: Linear
    activation: Callable[[Tensor], Tensor]
    narrow: Linear
    norm: nn.LayerNorm

    @classmethod
    def of(cls, module: Any) -> "Layer":
        """Reads the parameters of a `BertLayer`, which must be on their device by now."""
        attention, merge, output = module.attention.self, module.attention.output, module.output
        return cls(
            heads=attention.num_attention_heads,
            qkv=Linear.fused(attention.query, attention.key, attention.value),
            merge=Linear.of(merge.dense),
            attention_norm=merge.LayerNorm,
            widen=Linear.of(module.intermediate.dense),
            activation=module.intermediate.intermediate_act_fn,
            narrow=Linear.of(output.dense),
            norm=output.LayerNorm,
        )

    def __call__(
        self,
        x: Tensor,
        rows: Tensor | None,
        attention: Attention,
        knowledge: Knowledge | None,
        dropout: float,
        compiled: bool,
    ) -> Tensor:
        """The output at `rows` of x [T, d], or else at all of them: [R, d]."""
        if rows is None:
            projections = self.qkv(x).chunk(3, dim=1)
        else:
            width = x.shape[1]
            keys_and_values, x = self.qkv[width:](x), x.index_select(0, rows)
            projections = self.qkv[:width](x), *keys_and_values.chunk(2, dim=1)
        context = attention(*(each.unflatten(1, (self.heads, -1)) for each in projections))
        finish = _finish_compiled if compiled else Layer.finish
        return finish(self, x, context.flatten(1), knowledge, dropout)

    def finish(
        self, x: Tensor, context: Tensor, knowledge: Knowledge | None, dropout: float
    ) -> Tensor:
        """All that follows attention. It treats each row alone, so one graph serves any batch."""
        a = self.attention_norm(x + F.dropout(self.merge(context), dropout))
        residual = a + F.dropout(self.narrow(self.activation(self.widen(a))), dropout)
        h = self.norm(residual)
        # Pfeiffer adapters read the layer's usual output, and share its LayerNorm.
        return h if knowledge is None else self.norm(residual + knowledge(h))


def _finish_compiled(
    layer: Layer, x: Tensor, context: Tensor, knowledge: Knowledge | None, dropout: float
) -> Tensor:
    for rows in (x, context):
        torch._dynamo.maybe_mark_dynamic(rows, 0)
    return _compiled()(layer, x, context, knowledge, dropout)


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(Layer.finish, fullgraph=True)
