"""Defines the two forms of example that objectives share: pairs of texts, and masked text."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
from pydantic import Field, PositiveFloat
from torch import nn

from keblm_ray.config.training import Count, Int8, Length, Share
from keblm_ray.linking.normalization import normalize_name
from keblm_ray.model.backbone import Backbone, Pooling
from keblm_ray.model.batch import Batch, Forward, Integers
from keblm_ray.model.pooling import SentenceModules, modules_for
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.base import Objective
from keblm_ray.objectives.losses import InfoNCELoss, info_nce, unit_vectors
from keblm_ray.objectives.noise import with_noise
from keblm_ray.sources.tables import Tables, string_schema
from keblm_ray.store import hashes

PAIRS = string_schema("first", "second", "first_concept", "second_concept")
"""A pair has these columns. A concept goes by its preferred name, which merges those of several
sources. Merging them by cross-references too gained nothing."""
FEWEST_STEPS, MOST_EPOCHS = 300, 4
"""These bound a stage whose recipe gives no length. Stored runs depend on them."""
MASKED_LM_SCALE = 30.0
"""A masked LM's vectors lie close together. At a lower scale its adapters mostly learn to spread
them, and it then links the vocabularies that it has not seen worse than before."""


class PairObjective(Objective):
    """Has `PAIRS` of texts as its examples, and gives each pair close vectors by InfoNCE.

    All such objectives shape the one vector that linking and search use, and none needs a head. A
    subclass has only to write `examples`.
    """

    tiny_lr = 6e-3
    loss_keys = frozenset({"scale", "noise", "pooling"})
    fingerprint_extra: ClassVar = {"_method": "contrastive"}
    texts_per_example = 2
    starts_as_the_backbone = True
    uses_stated_pooling = True
    sentence_encoder_scale: ClassVar[float] = 10.0
    """At the usual 20 a sentence encoder learns an ontology's finest distinctions, which do not
    carry over to what people write."""

    epochs: PositiveFloat | None = None  # type: ignore[assignment]
    """The number of passes over the examples. By default one, or up to four if that makes under
    300 steps."""
    batch_size: Count = 128
    """The number of pairs of texts in a step."""
    max_length: Length = 32
    dropout: Share | None = 0
    int8: Int8 = "auto"
    scale: PositiveFloat | None = None
    """The factor on cosines in the loss, which is one over its temperature. A higher one attends
    more to the hardest negatives, and less to how related distant terms are. By default 30, but for
    a sentence encoder 10, or 14 for synonyms."""
    noise: Share = 0
    """The share of pairs in which one text gains a word or two that mean nothing, as the tag in
    "asthma (disorder)" does. Some texts also have their words reordered."""
    pooling: Pooling | None = None
    """The pooling, `first` or `mean`, which is the same for all adapters. By default the
    backbone's own, or else `mean`. That is `published` for a sentence encoder with a prompt, dense
    layers or another pooling, which then stay as they are."""
    _published: SentenceModules | None = None

    @property
    def modules(self) -> SentenceModules:
        return modules_for(self.pooling or "mean", self._published)

    @property
    def loss(self) -> InfoNCELoss:
        return InfoNCELoss(self.scale or MASKED_LM_SCALE, self.modules)

    @property
    def vector_pooling(self) -> Pooling | None:
        return self.pooling

    @property
    def fewest_examples(self) -> int:
        return 2  # A batch may repeat a pair, which is no negative of itself.

    def for_backbone(self, backbone: Backbone) -> Self:
        pooling = self.pooling or backbone.stated_pooling or "mean"
        scale = self.sentence_encoder_scale if backbone.stated_pooling else MASKED_LM_SCALE
        fitted = self.model_copy(update={"pooling": pooling, "scale": self.scale or scale})
        fitted._published = modules_for(pooling, backbone.modules)
        return fitted

    def total_steps(self, examples: int, adapters: Sequence[int] = ()) -> int:
        if self.steps or self.epochs:
            return super().total_steps(examples)
        epoch = examples / self.batch_size
        return math.ceil(max(epoch, min(FEWEST_STEPS, MOST_EPOCHS * epoch)))

    def texts(self, examples: pa.Table, lookup: Tables) -> list[str]:
        return interleave(examples, "first", "second")

    def encode(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Batch:
        concepts = hashes(pa.array(interleave(examples, "first_concept", "second_concept")))
        texts = self.texts(examples, lookup)
        if self.noise:
            texts = with_noise(texts, self.noise, tokenizer, rng)
        return self.vector_batch(texts, concepts, tokenizer)

    def encode_held_out(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer
    ) -> list[Batch]:
        clean = self.model_copy(update={"noise": 0})
        return super(PairObjective, clean).encode_held_out(examples, lookup, tokenizer)

    def vector_batch(self, texts: list[str], labels: Integers, tokenizer: Tokenizer) -> Batch:
        """Makes a batch whose rows are those that the pooling reads, each with its text's label."""
        batch = self.modules.tokenizer(tokenizer)(texts, self.max_length)
        labelled = replace(batch, labels=np.repeat(labels, batch.lengths))
        return self.modules.with_pooled_rows(labelled)

    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        """Returns the mean loss, where each held-out batch is compared within itself."""
        total, texts = 0.0, 0
        for batch in batches:
            vectors, concepts = unit_vectors(forward, [batch], self.modules)
            with torch.autocast(vectors.device.type, enabled=False):
                total += len(vectors) * info_nce(vectors, concepts, self.loss.scale).item()
            texts += len(vectors)
        return total / texts


def normalize_names(names: pa.ChunkedArray) -> pa.ChunkedArray:
    """Spells names as the linker will be given them. A null stays null."""
    normalized = (None if name is None else normalize_name(name) for name in names.to_pylist())
    return pa.chunked_array([pa.array(normalized, pa.string())], pa.string())


def interleave(examples: pa.Table, first: str, second: str) -> list[str]:
    """Returns the values of two columns, row by row."""
    pairs = zip(examples[first].to_pylist(), examples[second].to_pylist(), strict=True)
    return [text for pair in pairs for text in pair]


class MaskedTextObjective(Objective):
    """Has examples with a column `text`, and predicts some of its tokens."""

    mask_share: Annotated[float, Field(gt=0, le=1)] = 0.15
    """The share of each text's tokens to predict."""

    def texts(self, examples: pa.Table, lookup: Tables) -> list[str]:
        return examples["text"].to_pylist()

    def encode(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Batch:
        batch = tokenizer(self.texts(examples, lookup), self.max_length)
        return mask_tokens(batch, self.mask_share, tokenizer, rng)

    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        losses = [self.loss(forward, head, batch).item() for batch in batches]
        return float(np.average(losses, weights=[len(batch.rows) for batch in batches]))


def mask_tokens(
    batch: Batch, share: float, tokenizer: Tokenizer, rng: np.random.Generator
) -> Batch:
    """Chooses `share` of each text's ordinary tokens, and at least one token, to be predicted.

    Of those, 80% become the mask token, 10% a random ordinary token, and 10% stay as they are.
    """
    is_special = np.zeros(tokenizer.size, bool)
    is_special[list(tokenizer.special_ids)] = True
    special = is_special[batch.ids]
    text = np.repeat(np.arange(len(batch.lengths)), batch.lengths)

    # One sort shuffles the tokens within every text, and puts its special tokens last.
    shuffled = np.argsort(2 * text + special + rng.random(len(text)))
    ordinary = np.bincount(text, weights=~special)
    wanted = np.maximum(1, np.floor(share * ordinary + rng.random(len(ordinary))))
    rows = np.sort(shuffled[batch.positions < wanted[text]])

    labels, fate = batch.ids[rows], rng.random(len(rows))
    random_tokens = rng.choice(np.flatnonzero(~is_special), len(rows))
    ids = batch.ids.copy()
    ids[rows] = np.select([fate < 0.8, fate < 0.9], [tokenizer.mask_id, random_tokens], labels)
    return replace(batch, ids=ids, rows=rows, labels=labels)
