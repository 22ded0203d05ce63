"""One layer of BERT or ALBERT, on tokens that have no padding between them."""

import math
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

CPU_ROWS = 1024
"""The most rows that a CPU takes through a layer at once. Larger tensors leave its cache, and
malloc maps their pages afresh each time."""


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
        """One product for several. Frozen modules become views of it, so none is held twice."""
        weight = torch.cat([module.weight for module in modules])
        for module, view in zip(modules, weight.chunk(len(modules)), strict=True):
            if not module.weight.requires_grad:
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
    drops_output: bool = True
    """ALBERT has no dropout after its feed-forward block."""

    @classmethod
    def of_bert(cls, module: Any) -> "Layer":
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

    @classmethod
    def of_albert(cls, module: Any) -> "Layer":
        attention = module.attention
        return cls(
            heads=attention.num_attention_heads,
            qkv=Linear.fused(attention.query, attention.key, attention.value),
            merge=Linear.of(attention.dense),
            attention_norm=attention.LayerNorm,
            widen=Linear.of(module.ffn),
            activation=module.activation,
            narrow=Linear.of(module.ffn_output),
            norm=module.full_layer_layer_norm,
            drops_output=False,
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
        context = context.flatten(1)
        if compiled:
            return _finish_compiled(self, x, context, knowledge, dropout)
        if x.is_cpu and (count := math.ceil(len(x) / CPU_ROWS)) > 1:
            blocks = zip(x.chunk(count), context.chunk(count), strict=True)
            return torch.cat([self.finish(*block, knowledge, dropout) for block in blocks])
        return self.finish(x, context, knowledge, dropout)

    def finish(
        self, x: Tensor, context: Tensor, knowledge: Knowledge | None, dropout: float
    ) -> Tensor:
        """All that follows attention. It treats each row alone, so one graph serves any batch."""
        a = self.attention_norm(add_dropped(x, self.merge(context), dropout))
        f = self.narrow(self.activation(self.widen(a)))
        residual = add_dropped(a, f, dropout * self.drops_output)
        h = self.norm(residual)
        # Pfeiffer adapters read the layer's usual output, and share its LayerNorm.
        return h if knowledge is None else self.norm(residual + knowledge(h))


def add_dropped(x: Tensor, y: Tensor, rate: float) -> Tensor:
    """x + dropout(y).

    On a CPU, torch draws a double for each element, on one thread: a twentieth of a step. Here one
    draw serves four elements, and the rate is rounded down to a multiple of 1/65,536.
    """
    if not rate or not y.is_cpu or torch.compiler.is_compiling():
        return x + F.dropout(y, rate)
    draws = torch.empty(math.ceil(y.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    dropped = int(rate * 2**16)
    keep = draws.view(torch.int16)[: y.numel()].view_as(y) >= dropped - 2**15
    return torch.addcmul(x, y, keep, value=2**16 / (2**16 - dropped))


def _finish_compiled(
    layer: Layer, x: Tensor, context: Tensor, knowledge: Knowledge | None, dropout: float
) -> Tensor:
    for rows in (x, context):
        torch._dynamo.maybe_mark_dynamic(rows, 0)
    return _compiled()(layer, x, context, knowledge, dropout)


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(Layer.finish, fullgraph=True)
