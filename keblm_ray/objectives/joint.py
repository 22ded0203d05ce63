"""Joint pretraining, as in Clinical KB-BERT: the whole model trains on text and triples at once.

    L = 4·masked LM + sentence pairs + triple classification

This objective's own examples are the passages. The triples are those of `RelationTokens`, and `mix`
makes one batch of the two.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from functools import partial
from typing import Annotated, Self

import numpy as np
import pyarrow as pa
import torch
from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from keblm_ray.config.settings import Settings
from keblm_ray.config.training import Count, Whole
from keblm_ray.errors import InputError
from keblm_ray.model.backbone import Backbone, Shape
from keblm_ray.model.batch import Batch, Forward, Integers
from keblm_ray.model.device import full_precision, to_device
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.base import Examples, Objective, Partition, Update
from keblm_ray.objectives.masked_lm import MaskedLM, mask
from keblm_ray.objectives.relation_tokens import RelationTokens
from keblm_ray.objectives.sentence_pairs import PairTask, make_pairs, passages_of
from keblm_ray.objectives.triples import Triples
from keblm_ray.sources.tables import Tables, strings
from keblm_ray.sources.tally import Tally
from keblm_ray.store import hashes

CHARACTERS_PER_TOKEN = 4
"""Passages are made before any tokenizer is known. Most then fit `max_length`."""


class Kind(IntEnum):
    """Which loss reads a row. Its lower-case name is that of its head, and of its weight."""

    WORDS, PAIRS, TRIPLES = range(3)


class Weights(Settings):
    words: NonNegativeFloat = 4
    """The factor on the masked-LM loss."""
    pairs: NonNegativeFloat = 1
    """The factor on the sentence pairs' loss."""
    triples: NonNegativeFloat = 1
    """The factor on the triples' loss."""

    @model_validator(mode="after")
    def _something_trains(self) -> Self:
        if not (self.words or self.pairs or self.triples):
            raise ValueError("at least one must be above 0")
        return self


class Ratio(Settings):
    text: PositiveFloat = 4
    """The sentence pairs' share of a batch."""
    triples: PositiveFloat = 3
    """The triples' share, to the nearest even number: 32 is 18 pairs and 14 triples."""


class Joint(MaskedLM):
    model_config = ConfigDict(serialize_by_alias=True)

    table = "documents"
    metric = "document_loss"
    tiny_lr = 7e-4
    trains_backbone = True

    sources: list[str] | None = Field(None, alias="text")
    """The sources of text, in place of `sources`. By default, all that have `documents`."""
    knowledge: list[str] | None = None
    """The sources of triples, by default all that have any. `[]` trains on text alone. They may
    have 10,000 different relations."""
    batch_size: Count = 32
    """The sentence pairs and triples in a step, together."""
    max_length: Annotated[int, Field(ge=8, strict=True)] = 150
    ratio: Ratio = Ratio()
    """Of sentence pairs to triples, true and false, in each batch."""
    weights: Weights = Weights()
    """Of the three losses."""
    pairs: PairTask = "next"
    """With `order`, as in ALBERT's pretraining, a false pair is a true one swapped round."""
    sgd_steps: Whole = 0
    """How many steps of plain SGD, at a constant rate, come first. Adam then warms up and decays
    over the steps that are left."""
    sgd_lr: PositiveFloat | None = None
    """The rate of those steps. By default it is `lr`."""

    @model_validator(mode="after")
    def _batch_has_both(self) -> Self:
        if self.examples_per_step < 2 or (self.knowledge != [] and not self._true_triples):
            raise ValueError("batch_size and ratio must leave two sentence pairs and two triples")
        return self

    @classmethod
    def example_keys(cls) -> set[str]:
        return {"held_out", "max_length"}

    @property
    def further_feeds(self) -> dict[str, Objective]:
        return {"knowledge": self.triples} if self.triples else {}

    def check_backbone(self, backbone: Backbone) -> None:
        if not backbone.architecture.pretraining_heads:
            raise InputError(
                f"backbone: joint pretraining needs the sentence-pair head of BERT or ALBERT, and "
                f"{backbone.name} is a {backbone.model_type} model."
            )

    @property
    def examples_per_step(self) -> int:
        return self.batch_size - 2 * self._true_triples

    @property
    def triples(self) -> RelationTokens | None:
        if self.knowledge == []:
            return None
        return RelationTokens(
            sources=self.knowledge,
            held_out=self.held_out,
            batch_size=self._true_triples,
            max_length=self.max_length,
        )

    def examples(self, partition: Partition) -> Examples:
        """A held-out document is scored on its middle passage, so long ones cost no more."""
        texts, tally = partition.tables["documents"]["text"], Tally()
        is_held = self.hold_out(texts, partition, "documents")
        train, held_out = list[dict[str, str]](), list[dict[str, str]]()
        for text, key, held in zip(texts, hashes(texts), is_held, strict=True):
            own = passages_of(text.as_py(), CHARACTERS_PER_TOKEN * self.max_length)
            tally.drop("a document of one word", not own)
            rows = [{"document": str(key), "text": passage} for passage in own]
            if held:
                held_out += rows[len(rows) // 2 :][:1]
            else:
                train += rows
        as_table = partial(pa.Table.from_pylist, schema=strings("document", "text"))
        return Examples(as_table(train), as_table(held_out), tally)

    def encode(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Batch:
        passages, documents = self.texts(examples, lookup), hashes(examples["document"])
        pairs, classes = make_pairs(
            passages, documents, self.pairs, tokenizer, self.max_length, rng
        )
        return with_pair_rows(mask(pairs, self.mask_share, tokenizer, rng), classes)

    def mix(self, *batches: Batch) -> Batch:
        """The pairs, and any triples spread evenly among them, so that workers get equal loads.

        Each loss is a mean over its own rows in the whole batch, however that is split later.
        """
        pairs, *triples = batches
        triples = [replace(each, kinds=np.full(len(each.rows), Kind.TRIPLES)) for each in triples]
        texts = [each.split(np.arange(len(each.lengths) + 1)) for each in (pairs, *triples)]
        places = np.concatenate([(np.arange(len(own)) + 0.5) / len(own) for own in texts])
        flat = [text for own in texts for text in own]
        batch = Batch.join([flat[index] for index in np.argsort(places, kind="stable")])

        assert batch.kinds is not None
        factors = np.array([getattr(self.weights, kind.name.lower()) for kind in Kind])
        weights = factors[batch.kinds] * len(batch.rows) / np.bincount(batch.kinds)[batch.kinds]
        return replace(batch, weights=weights)

    def head(self, model: nn.Module, backbone: Backbone) -> nn.Module:
        """The backbone's own two heads, which train in place, and a new one for triples."""
        names = backbone.architecture.pretraining_heads
        assert names is not None
        words, pooler, classifier = map(model.get_submodule, names)
        pairs = nn.Sequential(pooler, nn.Tanh(), classifier)
        triples = Triples().head(model, backbone)
        return nn.ModuleDict({"words": words, "pairs": pairs, "triples": triples})

    def saved_head(self, head: nn.Module) -> nn.Module:
        return head.get_submodule("triples") if self.triples else nn.Identity()

    def head_products(self, shape: Shape, batch: Batch) -> int:
        words = int(np.sum(batch.kinds == Kind.WORDS))
        return words * shape.width * (shape.width + shape.vocabulary)

    def loss(self, forward: Forward, head: nn.Module, batch: Batch) -> Tensor:
        """Every head runs, if only on no rows: ZeRO needs the same gradients from each worker."""
        assert batch.weights is not None
        hidden, sums = forward(batch), []
        for kind in Kind:
            logits, labels = _answers(kind, hidden, head, batch)
            weights = to_device(batch.weights[batch.kinds == kind], hidden.device, logits.dtype)
            sums.append((cross_entropy(logits, labels, reduction="none") * weights).sum())
        return torch.stack(sums).sum() / len(batch.rows)

    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        return self.scores(forward, head, batches)[self.metric]

    def scores(self, forward: Forward, head: nn.Module, *feeds: list[Batch]) -> dict[str, float]:
        losses, hits = [], []
        for batch in feeds[0]:
            hidden = forward(batch)
            logits, labels = _answers(Kind.WORDS, hidden, head, batch)
            losses.append(cross_entropy(logits, labels, reduction="none"))
            logits, labels = _answers(Kind.PAIRS, hidden, head, batch)
            hits.append(logits.argmax(1) == labels)
        means = (torch.cat(each).double().mean().item() for each in (losses, hits))
        scores = dict(zip((self.metric, "pair_accuracy"), means, strict=True))
        if self.triples and feeds[1:]:
            scores |= self.triples.scores(forward, head.get_submodule("triples"), *feeds[1:])
        return scores

    def total_steps(self, examples: int, adapters: Sequence[int] = ()) -> int:
        steps = self.steps or math.ceil(self.epochs * examples / self.examples_per_step)
        if steps <= self.sgd_steps:
            raise InputError(f"joint.sgd_steps: they leave Adam none of the {steps:,} steps.")
        return steps

    def update_at(self, step: int, steps: int) -> Update:
        if step < self.sgd_steps:
            assert self.lr is not None
            return Update(self.sgd_lr or self.lr, "sgd", step)
        return super().update_at(step - self.sgd_steps, steps - self.sgd_steps)

    @property
    def _true_triples(self) -> int:
        share = self.ratio.triples / (self.ratio.text + self.ratio.triples)
        return 0 if self.knowledge == [] else round(self.batch_size * share / 2)


def with_pair_rows(masked: Batch, classes: Integers) -> Batch:
    """Adds each pair's first token to the rows. It replaces a mask there, in a wordless pair."""
    candidates = np.concatenate([masked.offsets[:-1], masked.rows])
    rows, chosen = np.unique(candidates, return_index=True)
    labels = np.concatenate([classes, masked.labels])[chosen]
    kinds = np.where(chosen < len(classes), Kind.PAIRS, Kind.WORDS)
    return replace(masked, rows=rows, labels=labels, kinds=kinds)


def _answers(kind: Kind, hidden: Tensor, head: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """The logits at the rows of one kind, and their labels."""
    own = np.flatnonzero(batch.kinds == kind)
    states = hidden.index_select(0, to_device(own, hidden.device))
    logits = full_precision(head.get_submodule(kind.name.lower())(states))
    return logits, to_device(batch.labels[own], hidden.device)
