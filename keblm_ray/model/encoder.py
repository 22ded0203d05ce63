"""A model as a task sees it: texts in, and vectors or logits out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from keblm_ray.model.backbone import Pooling
from keblm_ray.model.batch import Batch, Forward
from keblm_ray.model.device import full_precision, to_device
from keblm_ray.model.tokenizer import Tokenizer

TOKENS_AT_ONCE = {"cuda": 16_384, "mps": 8192, "cpu": 2048}
"""On a CPU, malloc maps the pages of larger tensors afresh each time, which costs a sixth."""


class NotFiniteError(ArithmeticError):
    """Training has diverged. A ranking would make a plausible score of such outputs."""


@dataclass
class Encoder:
    forward: Forward
    head: nn.Module
    tokenizer: Tokenizer
    tokens_at_once: int
    _kept: dict[tuple[Pooling, int], dict[str, np.ndarray]] = field(default_factory=dict)

    def pooled(self, batch: Batch, pooling: Pooling) -> Tensor:
        """[N, d]: each text's first token, or the mean of all. `batch.rows` are all its tokens."""
        if pooling == "first":
            return full_precision(self.forward(batch.first_tokens(batch.lengths)))
        return mean_of_rows(full_precision(self.forward(batch)), batch)

    def vectors(self, texts: Sequence[str], pooling: Pooling, max_length: int) -> Tensor:
        """[N, d]. Texts of about one length go together, for the backbones that need padding."""
        order = np.argsort([len(text) for text in texts], kind="stable")
        parts = self.tokenizer([texts[i] for i in order], max_length).in_chunks(self.tokens_at_once)
        vectors = finite(torch.cat([self.pooled(part, pooling) for part in parts]))
        return vectors[to_device(np.argsort(order), vectors.device)]

    def embed(self, texts: Sequence[str], pooling: Pooling, max_length: int) -> Tensor:
        """Unit vectors, on the CPU. They are kept: a task's dictionaries share most names."""
        kept = self._kept.setdefault((pooling, max_length), {})
        if new := [text for text in dict.fromkeys(texts) if text not in kept]:
            vectors = normalize(self.vectors(new, pooling, max_length)).cpu()
            kept.update(zip(new, vectors.numpy(), strict=True))
        return torch.from_numpy(np.stack([kept[text] for text in texts]))

    def logits(self, batch: Batch) -> Tensor:
        """The head's, at each of `batch.rows`."""
        logits = [self.head(self.forward(part)) for part in batch.in_chunks(self.tokens_at_once)]
        return finite(torch.cat(logits))


def mean_of_rows(hidden: Tensor, batch: Batch) -> Tensor:
    """From [R, d] at the batch's `rows` to [N, d]."""
    counts = batch.rows_per_text
    text_of = to_device(np.repeat(np.arange(len(counts)), counts), hidden.device)
    sums = hidden.new_zeros(len(counts), hidden.shape[1]).index_add(0, text_of, hidden)
    return sums / to_device(counts, hidden.device)[:, None]


def finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise NotFiniteError("its outputs are not finite")
    return values
