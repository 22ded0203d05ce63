"""Runs the forward pass of a backbone with its adapters and their fusion.

`adapters` defines the parameters and their saved form. For the architectures that have a layout,
our own layers share those parameters, and give the library's outputs and gradients with three
savings:

1. no token is padding;
2. past its keys and values, the last layer runs only on the rows that the loss reads;
3. the fusion is folded (`fusion.py`).

Any other architecture goes through the library's padded forward pass. Only that needs `adapters`,
which is slow to import, and so is imported where it is used.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from keblm_ray.model.attention import attention_for_batch, packed_for
from keblm_ray.model.backbone import Backbone, BertLayout, Layout
from keblm_ray.model.batch import Batch, Integers
from keblm_ray.model.device import autocast_to, full_precision, to_device
from keblm_ray.model.encoder import TOKENS_AT_ONCE, Encoder
from keblm_ray.model.fusion import FoldedFusion, Fusion
from keblm_ray.model.layer import (
    BertEmbeddings,
    BertLayer,
    Hidden,
    Knowledge,
    Layer,
    ModernEmbeddings,
    ModernLayer,
    Products,
    hidden,
)
from keblm_ray.model.products import Int8Matrix, Matrix, Product, centred_cosine, int8_pays

BACKBONE, FUSION = "(backbone)", "(fusion)"
"""A route through the model is one of these, or else the name of one adapter."""
ADAPTER_WEIGHTS, FUSION_WEIGHTS = ".adapters.", ".adapter_fusion_layer."
"""`adapters` puts these in the names of an adapter's and the fusion's parameters."""
TYPICAL_TEXTS = (
    "hereditary nonpolyposis colorectal cancer, type 2",
    "Short stature",
    "N-acetyl-L-cysteine (NAC) 600 mg",
    "can't sleep and feel dizzy all the time",
    "The patient is a 64-year-old woman with COPD. She denies chest pain, fever or weight loss.",
    "Mutations in BRCA1 impair the repair of DNA; carriers had more tumours (p < 0.01, n = 312).",
    "A disorder of the kidney that is characterized by protein in the urine and by swelling.",
)
"""They show which channels of a backbone are large, which depends little on the text."""

USABLE_COSINE = 0.9
"""A backbone that 8 bits change by more stays exact, whatever was asked. ALBERT has 0.96."""

LayerProducts = Mapping[Layer, Products]
"""It replaces the exact products of these layers."""


class FusedModel(nn.Module):
    """Joins a backbone, any adapters with their fusion, and a head.

    It has dropout only in training mode, and only while gradients are recorded.
    """

    def __init__(
        self, model: Any, head: nn.Module, backbone: Backbone, adapters: Sequence[str], route: str
    ) -> None:
        super().__init__()
        # These two come first, so that each parameter has the name that checkpoints know it by.
        self.model, self.head = model, head
        self.backbone, self.adapters, self.route = backbone, tuple(adapters), route
        self.compile_layers = False
        self.recompute_layers = False
        """If set, a layer keeps only its input, and the backward pass computes the rest again."""
        self.layers: list[Layer] = []
        """It has the layer at each depth, and is empty on the padded path."""
        self.training_products: LayerProducts = {}
        """They serve only in training mode, so that every score is the exact model's."""
        if layout := backbone.architecture.layout:
            self._share_parameters(layout)

    def _share_parameters(self, layout: Layout) -> None:
        base, config, adapters = self.model.base_model, self.model.config, self.adapters
        sources, layer_of = layout.layers(base), dict[nn.Module, Layer]()
        self.embeddings: BertEmbeddings | ModernEmbeddings
        if isinstance(layout, BertLayout):
            self.embeddings, self.final_norm = BertEmbeddings(base, layout), nn.Identity()
            last, heads = self.backbone.architecture.last_module, config.num_attention_heads
            for source in dict.fromkeys(sources):
                layer_of[source] = BertLayer(source, layout, last, heads, adapters)
        else:
            self.embeddings, self.final_norm = ModernEmbeddings(base), base.final_norm
            for depth, source in enumerate(sources):
                layer_of[source] = ModernLayer(source, layout, config, depth, adapters)
        # One rate serves all hidden states, though ModernBERT's configuration has three.
        self.dropout = self.embeddings.dropout
        self.distinct_layers = nn.ModuleList(layer_of.values())
        self.layers = [layer_of[source] for source in sources]
        by_layer: list[Any] = [list(layer.adapters.values()) for layer in layer_of.values()]
        self.fusion = Fusion([layer.fusion for layer in layer_of.values()], by_layer)

    @property
    def device(self) -> torch.device:
        return self.model.device

    def forward(
        self, batch: Batch, route: str | None = None, products: LayerProducts | None = None
    ) -> Tensor:
        """Returns the last hidden states at the batch's `rows`, as [R, d]."""
        route = route or self.route
        is_learning = self.training and torch.is_grad_enabled()
        if not self.layers:
            return padded_forward(self.model, batch, self.library_setup(route), is_learning)
        products = products or (self.training_products if self.training else {})
        knowledge = self.knowledge(route, is_learning)
        batch, places = packed_for(batch, self.device) or (batch, None)
        states = self._through_layers(batch, products, knowledge, is_learning)
        return states if places is None else states.index_select(0, to_device(places, self.device))

    @torch.no_grad()
    def int8_products(
        self,
        dtype: torch.dtype | None = None,
        trains: bool = False,
        least_cosine: float = USABLE_COSINE,
        is_timed: bool = True,
    ) -> LayerProducts:
        """Rounds the backbone's matrices, as they now are, to 8 bits.

        It returns none where the backbone's outputs would have under `least_cosine` to the exact
        ones. If `is_timed`, they must also be faster than exact products in `dtype`.
        """
        if not (self.layers and int8_pays(self.device, dtype, self.backbone.shape.width, is_timed)):
            return {}
        matrices = {layer: layer.matrices() for layer in dict.fromkeys(self.layers)}
        ranges: dict[Matrix, Tensor] = {}

        def recording(matrix: Matrix, x: Tensor) -> Tensor:
            found = x.abs().amax(0).float()  # ALBERT comes here at each depth.
            ranges[matrix] = found.maximum(ranges.get(matrix, found))
            return matrix(x)

        def products(make: Callable[[Matrix], Product]) -> LayerProducts:
            return {layer: Products(*map(make, exact)) for layer, exact in matrices.items()}

        tokenizer = self.backbone.tokenizer
        batch = tokenizer(list(TYPICAL_TEXTS), tokenizer.max_length)
        with autocast_to(self.device, dtype):
            exact = self._through_layers(
                batch, products(lambda m: partial(recording, m)), {}, False
            )
            rounded = products(lambda matrix: Int8Matrix(matrix, ranges[matrix], trains))
            found = self._through_layers(batch, rounded, {}, False)
        return {} if centred_cosine(exact, found) < least_cosine else rounded

    def _through_layers(
        self,
        batch: Batch,
        products: LayerProducts,
        knowledge: Mapping[Layer, Knowledge],
        is_learning: bool,
    ) -> Tensor:
        dropout = self.dropout.p if is_learning else 0.0
        compiled = is_learning and self.compile_layers
        recomputed = is_learning and self.recompute_layers
        states = hidden(self.embeddings(batch, dropout))
        device, head_size = states.exact.device, states.exact.shape[1] // self.layers[0].heads
        planned = cache(partial(attention_for_batch, batch, head_size=head_size, device=device))
        rows = None
        for depth, layer in enumerate(self.layers, start=1):
            if depth == len(self.layers) and len(batch.rows) < len(batch.ids):
                rows = to_device(batch.rows, device)
            attention = planned(layer.attention_config, only_rows=rows is not None)
            matrices = products.get(layer) or Products(*layer.matrices())
            inputs = rows, attention, matrices, knowledge.get(layer), dropout, compiled
            if recomputed:  # Only one of the two precisions is then kept.
                exact = Hidden(states.exact, states.exact)
                states = checkpoint(layer, exact, *inputs, use_reentrant=False)
            else:
                states = layer(states, *inputs)
        return self.final_norm(states.exact)

    def in_parts(self, batch: Batch, texts: int) -> Tensor:
        """Runs `forward` on so many texts at a time, and recomputes each part for its gradient."""
        bounds = np.append(np.arange(0, len(batch.lengths), texts), len(batch.lengths))
        # By this tensor, `checkpoint` finds the device whose random state it has to restore.
        here = torch.empty(0, device=self.device)
        recomputed = partial(checkpoint, lambda part, _: self(part), use_reentrant=False)
        return torch.cat([recomputed(part, here) for part in batch.split(bounds)])

    def knowledge(self, route: str, is_learning: bool) -> dict[Layer, Knowledge]:
        """Returns the adapter or the fusion that the route puts in each layer."""
        layers = dict.fromkeys(self.layers)
        if route == FUSION:
            return dict(zip(layers, self.fusion.folded(is_learning), strict=True))
        return {} if route == BACKBONE else {layer: layer.adapters[route] for layer in layers}

    @torch.no_grad()
    def fusion_weights(self, batch: Batch) -> Tensor:
        """Returns the p of `fusion.py`, as [layers, T, adapters]. `batch.rows` are all tokens."""
        if not self.layers:
            return padded_fusion_weights(self.model, self.adapters, batch)
        found = []

        def recording(fusion: FoldedFusion, h: Tensor) -> Tensor:
            found.append(fusion.units_and_weights(h)[1])
            return fusion(h)

        folded = zip(self.distinct_layers, self.fusion.folded(is_learning=False), strict=True)
        knowledge: Any = {layer: partial(recording, fusion) for layer, fusion in folded}
        self._through_layers(batch, {}, knowledge, is_learning=False)
        return full_precision(torch.cat(found).cpu()).unflatten(0, (len(self.layers), -1))

    def library_setup(self, route: str) -> Any:
        """Returns the route as `adapters` names it."""
        from adapters.composition import Fuse

        if route == FUSION:
            return Fuse(*self.adapters)
        return None if route == BACKBONE else route

    def unfreeze(self, part: str = "") -> None:
        """Lets the encoder train, or only the weights that have `part` in their names."""
        for name, weight in self.model.base_model.named_parameters():
            weight.requires_grad_(part in name)

    def set_dropout(self, rate: float | None) -> None:
        """Replaces every rate, unless it is None."""
        if rate is None:
            return
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = rate
            elif hasattr(module, "dropout_prob"):  # Where SDPA's attention keeps its rate.
                module.dropout_prob = rate  # type: ignore[assignment]

    def encoder(self, int8: bool = False) -> Encoder:
        """Returns a new `Encoder`. One caches vectors, so it is stale once the weights change."""
        backbone, tokens = self.backbone, TOKENS_AT_ONCE[self.device.type]
        width, modules = backbone.shape.width, backbone.modules
        products = self.int8_products() if int8 else {}
        forward = partial(self, products=products) if products else self
        parts = self.head, backbone.tokenizer, tokens, width, modules
        return Encoder(forward, *parts, self.device, is_int8=bool(products))


def padded_forward(model: Any, batch: Batch, setup: Any, dropout: bool) -> Tensor:
    """Does `FusedModel.forward` by the library's own forward pass, which pads each text."""
    from adapters import AdapterSetup

    real = np.arange(batch.lengths.max()) < batch.lengths[:, None]

    def padded(values: Integers, filler: int) -> Tensor:
        slots = np.full(real.shape, filler)
        slots[real] = values
        return to_device(slots, model.device)

    ids = padded(batch.ids, model.config.pad_token_id or 0)
    inputs = {"input_ids": ids, "attention_mask": to_device(real, model.device)}
    # DistilBERT has no token types, though its tokenizer gives them.
    if batch.segments is not None and getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = padded(batch.segments, 0)
    with AdapterSetup(setup) if setup is not None else nullcontext():
        output = model.base_model.train(dropout)(**inputs)
    slots = to_device(np.flatnonzero(real)[batch.rows], model.device)
    return output.last_hidden_state.flatten(0, 1).index_select(0, slots)


@torch.no_grad()
def padded_fusion_weights(model: Any, adapters: Sequence[str], batch: Batch) -> Tensor:
    """Does `FusedModel.fusion_weights` on the padded path.

    The scores are read where the library hands them to dropout. Its own record of the weights has
    one entry for each module, so it loses all but the last of ALBERT's shared depths.
    """
    from adapters.composition import Fuse
    from adapters.methods.modeling import BertFusion

    scores: list[Tensor] = []
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, BertFusion):
                hook = module.dropout.register_forward_hook(lambda _, __, out: scores.append(out))
                hooks.enter_context(hook)
        padded_forward(model, batch, Fuse(*adapters), dropout=False)
    real = torch.arange(batch.lengths.max()) < torch.tensor(batch.lengths)[:, None]
    return full_precision(torch.stack(scores).cpu()[:, real]).softmax(-1)
