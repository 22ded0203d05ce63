"""The contrastive method: every kind of knowledge is pairs of texts, whose vectors should be close.

So all kinds shape the one vector that linking and search use, and no adapter needs a head.
"""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from keblm_ray.config.training import Count, Length, Share
from keblm_ray.linking.mentions import plain
from keblm_ray.model.backbone import Backbone, Pooling
from keblm_ray.model.batch import Batch, Forward, Integers
from keblm_ray.model.device import full_precision, to_device
from keblm_ray.model.encoder import mean_of_rows
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.base import Objective
from keblm_ray.objectives.gathering import gather
from keblm_ray.sources.tables import Tables, strings
from keblm_ray.store import hashes

PAIRS = strings("first", "second", "first_concept", "second_concept")
"""A concept is known by its preferred name, so those of several sources count as one."""
FEWEST_STEPS, MOST_EPOCHS = 300, 4
"""Of a stage whose length is left to us. Stored runs depend on them."""


class Contrastive(Objective):
    method = "contrastive"
    tiny_lr = 6e-3
    loss_keys = frozenset({"scale", "pooling"})
    accumulates = False
    starts_as_the_backbone = True

    epochs: PositiveFloat | None = None  # type: ignore[assignment]
    """Passes over the examples. By default one, or up to four if that makes under 300 steps."""
    batch_size: Count = 128
    """The pairs of texts in a step."""
    max_length: Length = 32
    dropout: Share | None = 0
    scale: PositiveFloat = 10
    """The factor on cosines in the loss, which is one over its temperature. A higher one attends
    more to the nearest rivals, and less to how related distant terms are."""
    pooling: Pooling | None = None
    """`first` or `mean`, the same for all adapters. By default the backbone's own, or else
    `mean`."""

    @property
    def vector_pooling(self) -> Pooling | None:
        return self.pooling

    @property
    def fewest_examples(self) -> int:
        """A batch may repeat a pair, which is no rival of itself."""
        return 2

    def for_backbone(self, backbone: Backbone) -> "Contrastive":
        pooling = self.pooling or backbone.stated_pooling or "mean"
        return self.model_copy(update={"pooling": pooling})

    def total_steps(self, examples: int, adapters: Sequence[int] = ()) -> int:
        if self.steps or self.epochs:
            return super().total_steps(examples)
        epoch = examples / self.batch_size
        return math.ceil(max(epoch, min(FEWEST_STEPS, MOST_EPOCHS * epoch)))

    def texts(self, examples: pa.Table, lookup: Tables) -> list[str]:
        return _in_turn(examples, "first", "second")

    def encode(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Batch:
        """Each pair's two texts, labelled with their concepts."""
        concepts = hashes(pa.array(_in_turn(examples, "first_concept", "second_concept")))
        return self.vector_batch(self.texts(examples, lookup), concepts, tokenizer)

    def vector_batch(self, texts: list[str], labels: Integers, tokenizer: Tokenizer) -> Batch:
        """Its rows are those that the pooling reads, each with its text's label."""
        batch = tokenizer(texts, self.max_length)
        if self.pooling == "first":
            return batch.first_tokens(labels)
        return Batch(batch.ids, batch.lengths, batch.rows, np.repeat(labels, batch.lengths))

    def held_out_slices(self, examples: pa.Table, texts_each: int = 2) -> list[pa.Table]:
        return super().held_out_slices(examples, texts_each)

    def loss(self, forward: Forward, head: nn.Module, batch: Batch) -> Tensor:
        vectors, concepts = vectors_of(forward, [batch])
        with torch.autocast(vectors.device.type, enabled=False):
            return info_nce(gather(vectors), gather(concepts), self.scale)


def info_nce(vectors: Tensor, concepts: Tensor, scale: float) -> Tensor:
    """vectors: [2n, d], of unit length, with each pair's two in turn. concepts: [2n].

    With S_ij the cosine of pair i's first text and pair j's second, the loss of that first text is
    −log(exp(scale·S_ii) / Σⱼ exp(scale·S_ij)), where j is i or any pair that shares no concept with
    it. A second text searches the first ones likewise. The loss is the mean over all texts.

    Texts of one side are no rivals. A drug is more like other drugs than like the disease that it
    treats, and the quickest way to hide that would be to make all vectors alike.
    """
    pairs = torch.arange(len(vectors) // 2, device=vectors.device)
    counts = are_unrelated(concepts) | (pairs == pairs[:, None])
    logits = (scale * vectors[::2] @ vectors[1::2].T).where(counts, -torch.inf)
    return (cross_entropy(logits, pairs) + cross_entropy(logits.T, pairs)) / 2


def are_unrelated(concepts: Tensor) -> Tensor:
    """[n, n]: whether two pairs share no concept. concepts: [2n], each pair's two in turn."""
    ends = concepts.view(-1, 2)
    return (ends[:, None, :, None] != ends[None, :, None, :]).flatten(2).all(2)


def vectors_of(forward: Forward, batches: Sequence[Batch]) -> tuple[Tensor, Tensor]:
    """Each text's unit vector, and its label."""
    vectors = torch.cat([mean_of_rows(full_precision(forward(each)), each) for each in batches])
    labels = [each.labels[np.searchsorted(each.rows, each.offsets[:-1])] for each in batches]
    return normalize(vectors), to_device(np.concatenate(labels), vectors.device)


def spelt(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """As the linker will be given them. A null stays one."""
    plain_texts = (None if text is None else plain(text) for text in texts.to_pylist())
    return pa.chunked_array([pa.array(plain_texts, pa.string())], pa.string())


def _in_turn(examples: pa.Table, first: str, second: str) -> list[str]:
    pairs = zip(examples[first].to_pylist(), examples[second].to_pylist(), strict=True)
    return [text for pair in pairs for text in pair]
