"""Turns a text into one vector, by the modules that a sentence encoder puts around its backbone.

The modules are named as in sentence-transformers. They never train here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import sha256
from typing import Literal

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional as F

from keblm_ray.errors import InputError
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.batch import Batch
from keblm_ray.model.device import full_precision, to_device
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.store import fingerprint

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": torch.clone,
    "Tanh": torch.tanh,
    "ReLU": F.relu,
    "GELU": F.gelu,
    "SiLU": F.silu,
    "Sigmoid": torch.sigmoid,
}
"""A dense layer may end in these classes of `torch.nn`."""


@dataclass(frozen=True)
class VectorLayer:
    """Is one of the modules that follow the pooling."""

    kind: Literal["Dense", "LayerNorm", "Normalize"]
    weights: bytes = field(default=b"", repr=False)
    """They are in the format of safetensors, so that they travel to workers with the backbone."""
    activation: str = "Identity"
    has_residual: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        if self.kind == "Normalize":
            return F.normalize(x)
        weights = _tensors(self.weights, x.device)
        if self.kind == "LayerNorm":
            scale = weights["norm.weight"]
            return F.layer_norm(x, scale.shape, scale, weights["norm.bias"])
        y = F.linear(x, weights["linear.weight"], weights.get("linear.bias"))
        y = ACTIVATIONS[self.activation](y)
        if not self.has_residual:
            return y
        return y + (F.linear(x, weights["residual.weight"]) if "residual.weight" in weights else x)


@dataclass(frozen=True)
class SentenceModules:
    """Says how a text is prepared for the backbone, and how its hidden states become a vector."""

    modes: tuple[Mode, ...]
    """The vectors of these poolings are joined end to end."""
    layers: tuple[VectorLayer, ...] = ()
    kept_width: int | None = None
    """If set, only so many of the vector's values are kept."""
    max_length: int | None = None
    """It is None unless it is below the backbone's own limit."""
    lower_case: bool = False
    prompts: tuple[tuple[str, str], ...] = ()
    """Each has a name and a text. Only the default one is used here, but an export has them all."""
    default_prompt: str | None = None
    pools_prompt: bool = True
    skipped: int = 0
    """So many tokens at the start of a text belong to a prompt that is not pooled."""
    similarity: str | None = None
    """It is kept only for an export."""

    @property
    def prompt(self) -> str:
        return "" if self.default_prompt is None else dict(self.prompts)[self.default_prompt]

    @property
    def pooling(self) -> Pooling:
        """Returns "first" or "mean" if that alone gives the same cosines, and else "published"."""
        is_linear = all(layer.kind == "Normalize" for layer in self.layers)
        if is_linear and not (self.prompt or self.lower_case or self.kept_width):
            for name, bare in BARE.items():
                if self.modes == bare.modes:
                    return name
        return "published"

    @property
    def fingerprint(self) -> str:
        """Returns a hash of all that decides the vectors."""
        layers = [
            (layer.kind, sha256(layer.weights).hexdigest(), layer.activation, layer.has_residual)
            for layer in self.layers
        ]
        text = self.max_length, self.lower_case, self.prompt, self.skipped
        return fingerprint(self.modes, layers, self.kept_width, text)

    def width(self, backbone_width: int) -> int:
        """Returns the length of a vector."""
        return self.finish(torch.ones(1, len(self.modes) * backbone_width)).shape[1]

    def tokenizer(self, bare: Tokenizer) -> Tokenizer:
        """Returns the backbone's tokenizer, with the encoder's prompt, letter case and limit."""
        limit = self.max_length or bare.max_length
        return replace(bare, max_length=limit, prompt=self.prompt, lower_case=self.lower_case)

    def with_pooled_rows(self, batch: Batch) -> Batch:
        """Keeps the rows that the pooling reads, with their labels. All tokens must be rows."""
        starts = np.minimum(self.skipped, batch.lengths - 1)
        if self.modes == ("cls",):
            rows = batch.offsets[:-1] + starts
        elif self.skipped:
            rows = np.flatnonzero(batch.positions >= np.repeat(starts, batch.lengths))
        else:
            return batch
        return replace(batch, rows=rows, labels=batch.labels[rows])

    def vectors(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Turns the states [R, d] at the rows that `with_pooled_rows` kept into vectors [N, d']."""
        hidden = full_precision(hidden)
        if self.modes == ("cls",):
            return self.finish(hidden)
        if self.modes == ("mean",):
            return self.finish(mean_of_rows(hidden, batch))
        is_read = np.zeros((len(batch.lengths), batch.lengths.max()), bool)
        texts = np.repeat(np.arange(len(batch.lengths)), batch.rows_per_text)
        is_read[texts, batch.positions[batch.rows]] = True
        slots = to_device(np.flatnonzero(is_read), hidden.device)
        padded = hidden.new_zeros(is_read.size, hidden.shape[1]).index_copy(0, slots, hidden)
        mask = to_device(is_read, hidden.device, hidden.dtype)
        return self.of_padded(padded.unflatten(0, is_read.shape), mask)

    def of_padded(self, hidden: Tensor, mask: Tensor) -> Tensor:
        """Pools `hidden` [N, L, d] over the run of tokens at which `mask` [N, L] is 1."""
        return self.finish(torch.cat([_pool(mode, hidden, mask) for mode in self.modes], 1))

    def finish(self, pooled: Tensor) -> Tensor:
        """Applies the modules that follow the pooling, in float32."""
        with torch.autocast(pooled.device.type, enabled=False):
            for layer in self.layers:
                pooled = layer(pooled)
        return pooled[:, : self.kept_width] if self.kept_width else pooled


BARE: dict[Pooling, SentenceModules] = {
    "first": SentenceModules(("cls",)),
    "mean": SentenceModules(("mean",)),
}
"""These poolings need nothing but a backbone."""


def modules_for(pooling: Pooling, own: SentenceModules | None) -> SentenceModules:
    """Returns a model's `own` modules if `pooling` names them, and otherwise the bare pooling."""
    if own and pooling in (own.pooling, "published"):
        return own
    if pooling == "published":
        raise InputError("pooling: only a sentence encoder has a published one. Use first or mean.")
    return BARE[pooling]


def mean_of_rows(hidden: Tensor, batch: Batch) -> Tensor:
    """Averages the states at the batch's `rows` within each text, from [R, d] to [N, d]."""
    counts = batch.rows_per_text
    text_of = to_device(np.repeat(np.arange(len(counts)), counts), hidden.device)
    sums = hidden.new_zeros(len(counts), hidden.shape[1]).index_add(0, text_of, hidden)
    return sums / to_device(counts, hidden.device)[:, None]


def _pool(mode: Mode, hidden: Tensor, mask: Tensor) -> Tensor:
    """Computes every mode but `max` as a weighted sum, which ONNX can express for any length."""
    if mode == "max":
        return hidden.masked_fill(mask[:, :, None] == 0, -torch.inf).amax(1)
    count = mask.sum(1, keepdim=True)
    if mode == "mean":
        weights = mask / count
    elif mode == "mean_sqrt_len_tokens":
        weights = mask / count.sqrt()
    elif mode == "weightedmean":
        places = mask * torch.ones_like(mask).cumsum(1)
        weights = places / places.sum(1, keepdim=True)
    else:
        weights = mask * (mask.cumsum(1) == (1 if mode == "cls" else count))
    return (hidden * weights[:, :, None]).sum(1)


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # Training may read them later.
def _tensors(weights: bytes, device: torch.device) -> dict[str, Tensor]:
    return {name: tensor.to(device) for name, tensor in safetensors.torch.load(weights).items()}
