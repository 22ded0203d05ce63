"""From a batch to hidden states, through no adapter, one adapter or the fusion.

`adapters` owns the parameters. For BERT and RoBERTa we read them in a forward pass of our own,
which gives the library's outputs and gradients with three savings:

1. no token is padding;
2. past its keys and values, the last layer runs only on the rows that the loss reads;
3. the fusion is folded (`fusion.py`).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeAlias

import numpy as np
import torch
from adapters import AdapterSetup
from adapters.composition import Fuse
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from keblm_ray.model.attention import Attention, plan_attention
from keblm_ray.model.batch import Batch
from keblm_ray.model.device import to_device
from keblm_ray.model.fusion import FoldedFusion
from keblm_ray.model.loading import first_position

Route: TypeAlias = str | Fuse | None
"""An adapter's name, a fusion, or the bare backbone."""


class Encoder(ABC):
    def __init__(self, model: PreTrainedModel, route: Route) -> None:
        self.model = model.base_model
        self.route = route

    @abstractmethod
    def __call__(self, batch: Batch) -> Tensor:
        """The last hidden states at `batch.rows`: [R, d]."""


def fastest_encoder(model: PreTrainedModel, route: Route) -> Encoder:
    config = model.config
    is_bert = (
        config.model_type in ("bert", "roberta", "xlm-roberta")
        and config.position_embedding_type == "absolute"
        and not config.is_decoder
    )
    return PackedEncoder(model, route) if is_bert else PaddedEncoder(model, route)


class PaddedEncoder(Encoder):
    """The library's own forward pass, for any architecture."""

    def __call__(self, batch: Batch) -> Tensor:
        device = self.model.device
        real = np.arange(batch.lengths.max()) < batch.lengths[:, None]
        ids = np.full(real.shape, self.model.config.pad_token_id or 0)
        ids[real] = batch.ids
        with AdapterSetup(self.route) if self.route is not None else nullcontext():
            output = self.model(to_device(ids, device), attention_mask=to_device(real, device))
        slots = to_device(np.flatnonzero(real)[batch.rows], device)
        return output.last_hidden_state.flatten(0, 1).index_select(0, slots)


class PackedEncoder(Encoder):
    """The padding-free forward pass of BERT and RoBERTa."""

    def __call__(self, batch: Batch) -> Tensor:
        config, device = self.model.config, self.model.device
        head_size = config.hidden_size // config.num_attention_heads
        *layers, last = self.model.encoder.layer

        x = self._embed(batch)
        attention = plan_attention(batch.lengths, batch.lengths, head_size, device)
        for layer in layers:
            x = _layer(layer, x, x, attention, self._knowledge(layer))

        read = x
        if len(batch.rows) < len(batch.ids):
            read = x.index_select(0, to_device(batch.rows, device))
            attention = plan_attention(batch.rows_per_text, batch.lengths, head_size, device)
        return _layer(last, read, x, attention, self._knowledge(last))

    def _embed(self, batch: Batch) -> Tensor:
        embeddings, device = self.model.embeddings, self.model.device
        positions = batch.positions + first_position(self.model.config)
        x = (
            embeddings.word_embeddings(to_device(batch.ids, device))
            + embeddings.token_type_embeddings.weight[0]
            + embeddings.position_embeddings(to_device(positions, device))
        )
        return embeddings.dropout(embeddings.LayerNorm(x))

    def _knowledge(self, layer: Any) -> Callable[[Tensor], Tensor] | None:
        """What the route adds to this layer's output."""
        adapters = layer.output.adapters
        if isinstance(self.route, Fuse):
            fusion = layer.output.adapter_fusion_layer[self.route.name]
            return FoldedFusion.of(fusion, [adapters[name] for name in self.route])
        if self.route is not None:
            adapter = adapters[self.route]
            return lambda h: adapter.adapter_up(adapter.adapter_down(h))
        return None


def _layer(
    layer: Any,
    read: Tensor,
    x: Tensor,
    attention: Attention,
    knowledge: Callable[[Tensor], Tensor] | None,
) -> Tensor:
    """One layer's output at the rows `read` [R, d], which attend to their texts in `x` [T, d]."""
    projections, merge, output = layer.attention.self, layer.attention.output, layer.output
    heads = (projections.num_attention_heads, -1)
    context = attention(
        _linear(projections.query, read).unflatten(1, heads),
        _linear(projections.key, x).unflatten(1, heads),
        _linear(projections.value, x).unflatten(1, heads),
    )
    a = merge.LayerNorm(read + merge.dropout(_linear(merge.dense, context.flatten(1))))

    inner = layer.intermediate.intermediate_act_fn(_linear(layer.intermediate.dense, a))
    residual = a + output.dropout(_linear(output.dense, inner))
    h = output.LayerNorm(residual)
    # Pfeiffer adapters read the layer's usual output, and share its LayerNorm.
    return h if knowledge is None else output.LayerNorm(residual + knowledge(h))


def _linear(module: torch.nn.Linear, x: Tensor) -> Tensor:
    """Skips the LoRA wrapper that the library puts around each of the backbone's matrices."""
    return F.linear(x, module.weight, module.bias)
