"""Computes the embeddings and layers of BERT and of ModernBERT, on tokens without padding.

T counts a batch's tokens, R those of them whose output is needed, and d is the model's width. As in
the papers, `x` holds the hidden states that each block adds to.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from keblm_ray.model.attention import Attention, AttentionConfig
from keblm_ray.model.backbone import BertLayout, Layout, first_position
from keblm_ray.model.batch import Batch
from keblm_ray.model.device import any_rows, compiled, for_products, to_device
from keblm_ray.model.fusion import Adapter
from keblm_ray.model.products import Linear, Matrix, Product

CPU_ROWS = 1024
"""A CPU takes at most this many rows through a layer at once. Larger tensors leave its cache, and
malloc maps their pages afresh each time."""

Knowledge = Callable[[Tensor], Tensor]
"""It computes what an adapter or the fusion adds to a layer's output, from [R, d] to [R, d]."""


class Products(NamedTuple):
    """Multiplies by each of a layer's matrices, exactly or in 8 bits."""

    qkv: Product
    attention_output: Product
    intermediate: Product
    output: Product


class Hidden(NamedTuple):
    """Holds a layer's output, [T, d], `exact` for residual sums and `rounded` for products.

    A compiled layer makes both in one kernel, and adds up their gradients in one, which saves
    nearly a tenth of the step's memory traffic.
    """

    exact: Tensor
    rounded: Tensor


def hidden(x: Tensor) -> Hidden:
    return Hidden(x, for_products(x))


class Layer(nn.Module, ABC):
    """Applies attention, the feed-forward block, and then an adapter or the fusion of them all."""

    attention_output: Linear
    intermediate: Linear
    output: Linear

    def __init__(self, source: Any, slot: str, heads: int, adapters: Sequence[str]) -> None:
        """`source` is the library's layer, and `slot` its module that holds the adapters."""
        super().__init__()
        self.heads, self.attention_config = heads, AttentionConfig()
        self.adapters, self.fusion = nn.ModuleDict(), None
        if adapters:
            held = source.get_submodule(slot)
            self.adapters.update({name: Adapter(held.adapters[name]) for name in adapters})
            # A `TorchBackbone` has no module without weights.
            self.fusion = next(iter(getattr(held, "adapter_fusion_layer", {}).values()), None)

    def forward(
        self,
        below: Hidden,
        rows: Tensor | None,
        attention: Attention,
        products: Products,
        knowledge: Knowledge | None,
        dropout: float,
        is_compiled: bool,
    ) -> Hidden:
        """Returns the output at `rows`, or else at all tokens, as [R, d]."""
        x = below.exact if rows is None else below.exact.index_select(0, rows)
        qkv = products.qkv
        if is_compiled and not isinstance(qkv, Matrix):  # This fuses the rounding to 8 bits.
            qkv = partial(_compiled_product, qkv)
        projected = self.project(below, rows, qkv)
        context = attention(*(part.unflatten(1, (self.heads, -1)) for part in projected)).flatten(1)
        if is_compiled:
            finish = compiled(type(self).finish)
            return finish(self, any_rows(x), any_rows(context), products, knowledge, dropout)
        if x.is_cpu and len(x) > CPU_ROWS:
            count = math.ceil(len(x) / CPU_ROWS)
            blocks = zip(x.chunk(count), context.chunk(count), strict=True)
            outputs = [self.finish(*block, products, knowledge, dropout).exact for block in blocks]
            return hidden(torch.cat(outputs))
        return self.finish(x, context, products, knowledge, dropout)

    def matrices(self) -> list[Matrix]:
        """Returns the exact `Products`, in their order."""
        modules = self.attention_output, self.intermediate, self.output
        return [self.qkv_matrix(), *(Matrix(module.weight, module.bias) for module in modules)]

    @abstractmethod
    def qkv_matrix(self) -> Matrix:
        """Returns the matrices of query, key and value, stacked for one product."""

    @abstractmethod
    def project(self, below: Hidden, rows: Tensor | None, qkv: Product) -> Sequence[Tensor]:
        """Returns the queries of `rows`, [R, d], and the keys and values of all tokens, [T, d]."""

    @abstractmethod
    def finish(
        self,
        x: Tensor,
        context: Tensor,
        products: Products,
        knowledge: Knowledge | None,
        dropout: float,
    ) -> Hidden:
        """Computes all that follows attention, row by row, so that one graph serves any batch."""


def _compiled_product(product: Product, x: Tensor) -> Tensor:
    return compiled(type(product).__call__)(product, any_rows(x))


def project_jointly(x: Tensor, rows: Tensor | None, qkv: Product) -> Sequence[Tensor]:
    """Does `Layer.project` with the matrices of query, key and value stacked in one."""
    if rows is None or not isinstance(qkv, Matrix):
        queries, keys, values = qkv(x).chunk(3, dim=1)
        return queries if rows is None else queries.index_select(0, rows), keys, values
    width = x.shape[1]
    queries = qkv.outputs(slice(width))(x.index_select(0, rows))
    return queries, *qkv.outputs(slice(width, None))(x).chunk(2, dim=1)


def add_dropped(x: Tensor, y: Tensor, rate: float) -> Tensor:
    """Returns x + dropout(y).

    On a CPU, torch draws a double for each element, on one thread: a twentieth of a step. Here one
    draw serves four elements, and the rate is rounded down to a multiple of 1/65,536.
    """
    if not rate or not y.is_cpu or torch.compiler.is_compiling():
        return x + F.dropout(y, rate)
    draws = torch.empty(math.ceil(y.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    dropped = int(rate * 2**16)
    keep = draws.view(torch.int16)[: y.numel()].view_as(y) >= dropped - 2**15
    return torch.addcmul(x, y, keep, value=2**16 / (2**16 - dropped))


class BertEmbeddings(nn.Module):
    def __init__(self, base: Any, layout: BertLayout) -> None:
        super().__init__()
        source = base.embeddings
        self.words, self.dropout = source.word_embeddings, source.dropout
        self.segments = getattr(source, "token_type_embeddings", None)
        self.positions, self.norm = source.position_embeddings, source.LayerNorm
        self.first_position = first_position(base.config)
        name = layout.embedding_projection
        self.projection = base.get_submodule(name) if name in dict(base.named_modules()) else None

    def forward(self, batch: Batch, dropout: float) -> Tensor:  # [T, d]
        device = self.words.weight.device
        x = self.words(to_device(batch.ids, device))
        if self.segments and self.segments.num_embeddings > 1 and batch.segments is not None:
            x = x + self.segments(to_device(batch.segments, device))
        elif self.segments:
            x = x + self.segments.weight[0]
        x = x + self.positions(to_device(batch.positions + self.first_position, device))
        x = F.dropout(self.norm(x), dropout)
        # The sums that skip each block stay this precise.
        return self.projection(x).to(x.dtype) if self.projection else x


class BertLayer(Layer):
    """In BERT and its relatives, a norm follows each block."""

    def __init__(
        self, source: Any, layout: BertLayout, last_norm: str, heads: int, adapters: Sequence[str]
    ) -> None:
        super().__init__(source, layout.adapters, heads, adapters)
        part = source.get_submodule
        self.drops_output = layout.drops_output
        self.drops_attention_output = layout.drops_attention_output
        self.query = Linear(part(layout.query))
        self.key = Linear(part(layout.key))
        self.value = Linear(part(layout.value))
        self.attention_output = Linear(part(layout.attention_output))
        self.attention_norm = part(layout.attention_norm)
        self.intermediate = Linear(part(layout.intermediate))
        self.activation = part(layout.activation)
        self.output = Linear(part(layout.output))
        self.output_norm = part(last_norm)
        self._frozen_qkv: Matrix | None = None

    def project(self, below: Hidden, rows: Tensor | None, qkv: Product) -> Sequence[Tensor]:
        return project_jointly(below.rounded, rows, qkv)

    def finish(
        self,
        x: Tensor,
        context: Tensor,
        products: Products,
        knowledge: Knowledge | None,
        dropout: float,
    ) -> Hidden:
        attended = products.attention_output(context)
        x = self.attention_norm(
            add_dropped(x, attended, dropout if self.drops_attention_output else 0)
        )
        fed_forward = products.output(self.activation(products.intermediate(x)))
        residual = add_dropped(x, fed_forward, dropout if self.drops_output else 0)
        h = self.output_norm(residual)
        # Pfeiffer adapters read the layer's usual output, and share its LayerNorm.
        return hidden(h if knowledge is None else self.output_norm(residual + knowledge(h)))

    def qkv_matrix(self) -> Matrix:
        modules, trains = (self.query, self.key, self.value), self.query.weight.requires_grad
        if self._frozen_qkv and not trains:
            return self._frozen_qkv
        weight = torch.cat([module.weight for module in modules])
        bias = torch.cat([module.bias for module in modules])
        if not trains:
            self._frozen_qkv = Matrix(weight, bias)
            for module, view in zip(modules, weight.chunk(3), strict=True):
                module.weight.data = view  # So that no matrix is held twice.
        return Matrix(weight, bias)


class ModernEmbeddings(nn.Module):
    def __init__(self, base: Any) -> None:
        super().__init__()
        source = base.embeddings
        self.words, self.norm, self.dropout = source.tok_embeddings, source.norm, source.drop

    def forward(self, batch: Batch, dropout: float) -> Tensor:  # [T, d]
        ids = to_device(batch.ids, self.words.weight.device)
        return F.dropout(self.norm(self.words(ids)), dropout)


class ModernLayer(Layer):
    """In ModernBERT, a norm precedes each block, and the feed-forward block has a gate.

    Positions enter through attention, which in most layers reaches only the nearby tokens.
    """

    def __init__(
        self, source: Any, layout: Layout, config: Any, depth: int, adapters: Sequence[str]
    ) -> None:
        super().__init__(source, layout.adapters, config.num_attention_heads, adapters)
        self.attention_config = AttentionConfig(theta=config.global_rope_theta)
        if depth % config.global_attn_every_n_layers != 0:
            theta = config.local_rope_theta or config.global_rope_theta
            self.attention_config = AttentionConfig(theta, window=config.local_attention // 2)
        # The embeddings have just been through a norm, so the first layer has none here.
        self.attention_norm = source.attn_norm if depth else nn.Identity()
        self.qkv = Linear(source.attn.Wqkv)
        self.attention_output = Linear(source.attn.Wo)
        self.feed_forward_norm, self.activation = source.mlp_norm, source.mlp.act
        self.intermediate, self.output = Linear(source.mlp.Wi), Linear(source.mlp.Wo)

    def project(self, below: Hidden, rows: Tensor | None, qkv: Product) -> Sequence[Tensor]:
        return project_jointly(self.attention_norm(below.exact), rows, qkv)

    def qkv_matrix(self) -> Matrix:
        return Matrix(self.qkv.weight, self.qkv.bias)

    def finish(
        self,
        x: Tensor,
        context: Tensor,
        products: Products,
        knowledge: Knowledge | None,
        dropout: float,
    ) -> Hidden:
        x = add_dropped(x, products.attention_output(context), dropout)
        normed = self.feed_forward_norm(x)
        units, gate = products.intermediate(normed).chunk(2, dim=1)
        fed_forward = products.output(F.dropout(self.activation(units) * gate, dropout))
        x = x + fed_forward
        if knowledge is not None:  # `adapters` gives them the block's input plus its output.
            x = x + knowledge(normed + fed_forward)
        return Hidden(x, x)  # Only a norm reads it, so it is not rounded.
