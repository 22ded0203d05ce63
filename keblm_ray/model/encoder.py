"""Turns a model's hidden states into vectors and logits, by pooling them or through a head."""

from collections import OrderedDict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize, pad

from keblm_ray.model.backbone import Backbone, Pooling
from keblm_ray.model.batch import Batch, Forward
from keblm_ray.model.device import to_device
from keblm_ray.model.pooling import SentenceModules, modules_for
from keblm_ray.model.products import Linear
from keblm_ray.model.tokenizer import Tokenizer

TOKENS_AT_ONCE = {"cuda": 16_384, "mps": 8192, "cpu": 2048}
"""On a CPU, malloc maps the pages of larger tensors afresh each time, which costs a sixth."""


class NotFiniteError(ArithmeticError):
    """Training has diverged. A ranking would make a plausible score of such outputs."""


@dataclass
class Encoder:
    """Gives a task all that it sees of a model: texts go in, and vectors or logits come out."""

    forward: Forward
    head: nn.Module
    tokenizer: Tokenizer
    tokens_at_once: int
    hidden_width: int
    modules: SentenceModules | None = None
    """A sentence encoder has these. They apply to its own pooling, and to no other."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    is_int8: bool = False
    _cache: dict[tuple[Pooling, int], dict[str, np.ndarray]] = field(default_factory=dict)

    def tokenizer_for(self, pooling: Pooling) -> Tokenizer:
        """Returns the tokenizer whose batches `pooled` takes, with any prompt and shorter limit."""
        return modules_for(pooling, self.modules).tokenizer(self.tokenizer)

    def limit(self, pooling: Pooling) -> int:
        """Returns the most tokens of a text that its vector can reflect."""
        return self.tokenizer_for(pooling).max_length

    def is_cut(self, texts: Sequence[str], pooling: Pooling, max_length: int) -> list[bool]:
        """Says which texts `vectors` cuts."""
        return self.tokenizer_for(pooling).is_cut(texts, max_length)

    def width(self, pooling: Pooling) -> int:
        """Returns the length of a vector."""
        return modules_for(pooling, self.modules).width(self.hidden_width)

    def pooled(self, batch: Batch, pooling: Pooling) -> Tensor:
        """Returns each text's vector, as [N, d]. `batch.rows` must be all its tokens."""
        modules = modules_for(pooling, self.modules)
        batch = modules.with_pooled_rows(batch)
        return modules.vectors(self.forward(batch), batch)

    def vectors(self, texts: Sequence[str], pooling: Pooling, max_length: int) -> Tensor:
        """Returns [N, d]. Texts of about one length go together, for the backbones that pad."""
        order = np.argsort([len(text) for text in texts], kind="stable")
        batch = self.tokenizer_for(pooling)([texts[i] for i in order], max_length)
        parts = batch.in_chunks(self.tokens_at_once)
        vectors = finite(torch.cat([self.pooled(part, pooling) for part in parts]))
        return vectors[to_device(np.argsort(order), vectors.device)]

    def embed(self, texts: Sequence[str], pooling: Pooling, max_length: int) -> Tensor:
        """Returns unit vectors on the CPU, and caches them: dictionaries share most names."""
        cached = self._cache.setdefault((pooling, max_length), {})
        if new := [text for text in dict.fromkeys(texts) if text not in cached]:
            vectors = normalize(self.vectors(new, pooling, max_length)).cpu()
            cached.update(zip(new, vectors.numpy(), strict=True))
        return torch.from_numpy(np.stack([cached[text] for text in texts]))

    def logits(self, batch: Batch) -> Tensor:
        """Returns the head's output at each of `batch.rows`."""
        logits = [self.head(self.forward(part)) for part in batch.in_chunks(self.tokens_at_once)]
        return finite(torch.cat(logits))


def finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise NotFiniteError("its outputs are not finite")
    return values


def copy_masked_lm_head(model: Any, backbone: Backbone, trainable: bool) -> nn.Module:
    """Returns a copy of the model's head, whose decoder is still the model's frozen matrix.

    Its parameters have the names that they have in `model`, so a saved head loads into a stock
    masked-LM model.
    """
    names = backbone.architecture.masked_lm_head
    head = nn.Sequential(OrderedDict((name, getattr(model, name)) for name in names))
    decoder = model.get_output_embeddings().weight
    head = deepcopy(head, memo={id(decoder): decoder})
    for name, module in list(head.named_modules()):
        if type(module) is nn.Linear:
            head.set_submodule(name, Linear(module))
    for parameter in head.parameters():
        parameter.requires_grad_(trainable and parameter is not decoder)
    return head


def hold_decoder_in_half(head: nn.Module, model: Any, dtype: torch.dtype) -> None:
    """Gives a head that reads the model's frozen decoder a copy that is quicker to multiply."""
    for name, module in list(head.named_modules()):
        if isinstance(module, nn.Linear) and module.weight is model.get_output_embeddings().weight:
            head.set_submodule(name, _AlignedDecoder(module, dtype))


class _AlignedDecoder(nn.Module):
    """Tensor cores are slower on 30,522 outputs than on a multiple of 64. The extra ones are −∞."""

    weight: Tensor

    def __init__(self, decoder: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.size, self.bias = decoder.out_features, decoder.bias
        self.extra = -self.size % 64
        self.register_buffer("weight", pad(decoder.weight.to(dtype), (0, 0, 0, self.extra)))

    def forward(self, hidden: Tensor) -> Tensor:
        bias = hidden.new_zeros(self.size) if self.bias is None else self.bias
        return linear(hidden, self.weight, pad(bias, (0, self.extra), value=-torch.inf))
