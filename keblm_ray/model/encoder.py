"""From a batch to hidden states, through no adapter, one adapter or the fusion.

`adapters` owns the parameters. For BERT, RoBERTa and ALBERT we read them in a forward pass of our
own, which gives the library's outputs and gradients with three savings:

1. no token is padding;
2. past its keys and values, the last layer runs only on the rows that the loss reads;
3. the fusion is folded (`fusion.py`).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from adapters import AdapterSetup
from adapters.composition import Fuse
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from keblm_ray.model.attention import plan_attention
from keblm_ray.model.backbone import Backbone
from keblm_ray.model.batch import Batch, Forward, Integers
from keblm_ray.model.device import to_device
from keblm_ray.model.fusion import FoldedFusion
from keblm_ray.model.layer import Bottleneck, Knowledge, Layer
from keblm_ray.model.loading import first_position

Route: TypeAlias = str | Fuse | None
"""An adapter's name, a fusion, or the bare backbone."""
T = TypeVar("T")


class Encoder(ABC):
    """A backbone, on its device. Each forward pass gives the states at a batch's `rows`."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.device = model.base_model, model.device

    @abstractmethod
    def training(self, route: Route) -> Forward:
        """With dropout and gradients."""

    @abstractmethod
    def inference(self, route: Route) -> Forward:
        """With neither, for as long as the weights do not change."""

    def _segments(self, batch: Batch) -> Integers | None:
        """DistilBERT has no token types, though its tokenizer gives them."""
        return batch.segments if getattr(self.model.config, "type_vocab_size", 0) > 1 else None


class PaddedEncoder(Encoder):
    """The library's own forward pass, for any architecture."""

    def training(self, route: Route) -> Forward:
        return partial(self._forward, route, True)

    def inference(self, route: Route) -> Forward:
        return torch.no_grad()(partial(self._forward, route, False))

    def _forward(self, route: Route, training: bool, batch: Batch) -> Tensor:
        self.model.train(training)
        real = np.arange(batch.lengths.max()) < batch.lengths[:, None]

        def padded(values: Integers, filler: int) -> Tensor:
            slots = np.full(real.shape, filler)
            slots[real] = values
            return to_device(slots, self.device)

        inputs = {
            "input_ids": padded(batch.ids, self.model.config.pad_token_id or 0),
            "attention_mask": to_device(real, self.device),
        }
        if (segments := self._segments(batch)) is not None:
            inputs["token_type_ids"] = padded(segments, 0)
        with AdapterSetup(route) if route is not None else nullcontext():
            output = self.model(**inputs)
        slots = to_device(np.flatnonzero(real)[batch.rows], self.device)
        return output.last_hidden_state.flatten(0, 1).index_select(0, slots)


class PackedEncoder(Encoder):
    """The padding-free forward pass of BERT and RoBERTa.

    `compile` and `recompute` apply to training. The second keeps only each layer's input, and
    computes the rest again in the backward pass.
    """

    def __init__(
        self, model: PreTrainedModel, compile: bool = False, recompute: bool = False
    ) -> None:
        super().__init__(model)
        self.compile, self.recompute = compile, recompute
        self._layers: list[Layer] = []

    @property
    def layers(self) -> list[Layer]:
        """A backbone that trains has its fused matrices made again for each pass."""
        if not self._layers or self._layers[0].merge.weight.requires_grad:
            self._layers = self._at_each_depth(self._layer)
        return self._layers

    def training(self, route: Route) -> Forward:
        return lambda batch: self._forward(self._knowledge(route, True), True, batch)

    @torch.no_grad()
    def inference(self, route: Route) -> Forward:
        return torch.no_grad()(partial(self._forward, self._knowledge(route, False), False))

    def _forward(
        self, knowledge: Sequence[Knowledge | None], training: bool, batch: Batch
    ) -> Tensor:
        # BERT has one rate for all of its hidden states.
        dropout = self.model.embeddings.dropout.p if training else 0.0
        run = partial(Layer.__call__, dropout=dropout, compiled=training and self.compile)
        if training and self.recompute:
            run = partial(checkpoint, run, use_reentrant=False)

        x, layers = self._widen(F.dropout(self._embed(batch), dropout)), self.layers
        head_size = x.shape[1] // layers[0].heads
        attention = plan_attention(batch.lengths, batch.lengths, head_size, self.device)
        for layer, known in zip(layers[:-1], knowledge[:-1], strict=True):
            x = run(layer, x, None, attention, known)

        rows = None
        if len(batch.rows) < len(batch.ids):
            rows = to_device(batch.rows, self.device)
            attention = plan_attention(batch.rows_per_text, batch.lengths, head_size, self.device)
        return run(layers[-1], x, rows, attention, knowledge[-1])

    def _embed(self, batch: Batch) -> Tensor:
        embeddings = self.model.embeddings
        positions = batch.positions + first_position(self.model.config)
        segments, types = self._segments(batch), embeddings.token_type_embeddings
        return embeddings.LayerNorm(
            embeddings.word_embeddings(to_device(batch.ids, self.device))
            + (types.weight[0] if segments is None else types(to_device(segments, self.device)))
            + embeddings.position_embeddings(to_device(positions, self.device))
        )

    def _knowledge(self, route: Route, training: bool) -> Sequence[Knowledge | None]:
        """What the route adds to each layer's output."""

        def of(layer: Any) -> Knowledge | None:
            if route is None:
                return None
            slot = self._adapter_slot(layer)
            if isinstance(route, str):
                return Bottleneck.of(slot.adapters[route])
            adapters = [Bottleneck.of(slot.adapters[name]) for name in route]
            return FoldedFusion.of(slot.adapter_fusion_layer[route.name], adapters, training)

        return self._at_each_depth(of)

    def _at_each_depth(self, read: Callable[[Any], T]) -> list[T]:
        return [read(layer) for layer in self.model.encoder.layer]

    def _layer(self, layer: Any) -> Layer:
        return Layer.of_bert(layer)

    def _adapter_slot(self, layer: Any) -> Any:
        return layer.output

    def _widen(self, embedded: Tensor) -> Tensor:
        return embedded


class PackedAlbert(PackedEncoder):
    """ALBERT's embeddings are narrow, and its depths share layers, with their adapters."""

    def _at_each_depth(self, read: Callable[[Any], T]) -> list[T]:
        depth, groups = self.model.config.num_hidden_layers, self.model.encoder.albert_layer_groups
        shared = [[read(layer) for layer in group.albert_layers] for group in groups]
        return [each for level in range(depth) for each in shared[level * len(groups) // depth]]

    def _layer(self, layer: Any) -> Layer:
        return Layer.of_albert(layer)

    def _adapter_slot(self, layer: Any) -> Any:
        return layer.output_adapters

    def _widen(self, embedded: Tensor) -> Tensor:
        # The sums that skip each block keep the embeddings' precision, as they do in BERT.
        return self.model.encoder.embedding_hidden_mapping_in(embedded).to(embedded.dtype)


def fastest_encoder(
    model: PreTrainedModel, backbone: Backbone, compile: bool = False, recompute: bool = False
) -> Encoder:
    if not backbone.padding_free:
        return PaddedEncoder(model)
    kind = PackedAlbert if backbone.architecture == "albert" else PackedEncoder
    return kind(model, compile, recompute)
