"""Trains the whole model on text and triples at once, as Clinical KB-BERT does.

    L = 4·masked LM + sentence pairs + triple classification

Documents are cut into passages once, and a passage becomes a sentence pair afresh at each visit.
The triples are an extra dataset, that of `RelationTokens`, and `mix` makes one batch of the two.
"""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from itertools import accumulate, chain, islice
from typing import Annotated, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sentencex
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
from keblm_ray.model.tokenizer import Tokenizer, fit
from keblm_ray.objectives.base import Concepts, Examples, Objective, Partition, Update
from keblm_ray.objectives.losses import ClassificationLoss, Loss
from keblm_ray.objectives.texts import MaskedTextObjective, mask_tokens
from keblm_ray.objectives.triples import Triples
from keblm_ray.sources.tables import Tables, Tally, string_schema
from keblm_ray.store import hashes

CHARACTERS_PER_TOKEN = 4
"""Passages are made before any tokenizer is known. Most then fit `max_length`."""
MAX_RELATIONS = 10_000
"""At most so many relations may become tokens. UMLS has about a thousand."""
TRUE, FALSE = 0, 1
"""BERT's published sentence-pair head numbers its classes so, and ALBERT's does too."""
DONORS = 8
"""A false pair's second part is chosen among the endings of so many passages."""

PairTask = Literal["next", "order"]
"""The second part of a false pair is from another document, or is the true first part."""
Sentences = list[list[int]]


class Kind(IntEnum):
    """Says which loss reads a row. Its lower-case name is that of its head, and of its weight."""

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


@dataclass(frozen=True)
class JointLoss(Loss):
    """Weighs and adds three cross-entropies, each on the rows of its `Kind`."""

    masked_share: float = 0.15
    has_triples: bool = True

    def __call__(self, forward: Forward, head: nn.Module, batch: Batch) -> Tensor:
        assert batch.weights is not None
        hidden, sums = forward(batch), []
        for kind in Kind:  # A head runs even on no rows: ZeRO needs all gradients of each worker.
            logits, labels = _logits_and_labels(kind, hidden, head, batch)
            weights = to_device(batch.weights[batch.kinds == kind], hidden.device, logits.dtype)
            sums.append((cross_entropy(logits, labels, reduction="none") * weights).sum())
        return torch.stack(sums).sum() / len(batch.rows)

    def head(self, model: nn.Module, backbone: Backbone) -> nn.Module:
        """Returns the backbone's own two heads, which train in place, and a new one for triples."""
        names = backbone.architecture.pretraining_heads
        assert names is not None
        words, pooler, classifier = map(model.get_submodule, names)
        pairs = nn.Sequential(pooler, nn.Tanh(), classifier)
        triples = ClassificationLoss(classes=2).head(model, backbone)
        return nn.ModuleDict({"words": words, "pairs": pairs, "triples": triples})

    def saved_head(self, head: nn.Module) -> nn.Module:
        return head.get_submodule("triples") if self.has_triples else nn.Identity()

    def head_products(self, shape: Shape, batch: Batch) -> int:
        words = int(np.sum(batch.kinds == Kind.WORDS))
        return words * shape.width * (shape.width + shape.vocabulary)


def _logits_and_labels(
    kind: Kind, hidden: Tensor, head: nn.Module, batch: Batch
) -> tuple[Tensor, Tensor]:
    rows = np.flatnonzero(batch.kinds == kind)
    states = hidden.index_select(0, to_device(rows, hidden.device))
    logits = full_precision(head.get_submodule(kind.name.lower())(states))
    return logits, to_device(batch.labels[rows], hidden.device)


class RelationTokens(Triples):
    """Gives triples to a model that trains whole, as `[CLS] head [relation] tail [SEP]`."""

    relation: Literal["token"] = "token"
    """This key sets its examples apart from a `triples` adapter's, which list no tokens."""

    def lookup(self, concepts: Concepts, train: Iterator[pa.Table], held_out: pa.Table) -> Tables:
        """Adds `relations`, in the order of their tokens."""
        relations: set[str] = set()

        def record(triples: pa.Table) -> pa.Table:
            relations.update(pc.unique(triples["relation"]).to_pylist())
            if len(relations) > MAX_RELATIONS:
                raise InputError(
                    f"joint.knowledge: it has over {MAX_RELATIONS:,} different relations, and each "
                    "would be a new token. A `triples` adapter reads relations as words."
                )
            return triples

        tables = super().lookup(concepts, map(record, train), record(held_out))
        return tables | {"relations": pa.table({"relation": sorted(relations)})}

    def new_tokens(self, lookup: Tables) -> dict[str, str]:
        # The prefix keeps a relation called MASK from being that token.
        return {name: f"[relation: {name}]" for name in lookup["relations"]["relation"].to_pylist()}

    def tokenize(self, triples: pa.Table, lookup: Tables, tokenizer: Tokenizer) -> Batch:
        """Inserts the relation by its id. The tokenizer never sees it, so no text can spell it."""
        tokens = self.new_tokens(lookup)
        id_of = dict(zip(tokens, tokenizer.ids_once_added(tuple(tokens.values())), strict=True))
        names = (lookup["nodes"]["name"].take(triples[end]) for end in ("head", "tail"))
        heads, tails = (tokenizer.pieces(column.to_pylist()) for column in names)
        room, texts = tokenizer.free_tokens(self.max_length, parts=1) - 1, []
        for head, relation, tail in zip(heads, triples["relation"].to_pylist(), tails, strict=True):
            kept = fit(len(head), len(tail), room)
            texts.append([[*head[: kept[0]], id_of[relation], *tail[: kept[1]]]])
        return tokenizer.frame(texts)


class Joint(MaskedTextObjective):
    """Trains the whole backbone. Its own examples are the passages."""

    model_config = ConfigDict(serialize_by_alias=True)

    table = "documents"
    metric = "document_loss"
    tiny_lr = 7e-4
    trains_backbone = True

    sources: list[str] | None = Field(None, alias="text")
    """The sources of text, in place of `sources`. By default, all that have `documents`."""
    knowledge: list[str] | None = None
    """The sources of triples, by default all that have any. Without one, or with `[]`, it trains on
    text alone. They may have 10,000 different relations."""
    batch_size: Count = 32
    """The number of sentence pairs and triples in a step, together."""
    max_length: Annotated[int, Field(ge=8, strict=True)] = 150
    ratio: Ratio = Ratio()
    """The ratio of sentence pairs to triples, true and false, in each batch."""
    weights: Weights = Weights()
    """The weights of the three losses."""
    pairs: PairTask = "next"
    """With `order`, as in ALBERT's pretraining, a false pair is a true one swapped round."""
    sgd_steps: Whole = 0
    """The number of steps of plain SGD, at a constant rate, that come first. Adam then warms up
    and decays over the steps that are left."""
    sgd_lr: PositiveFloat | None = None
    """The rate of those steps. By default it is `lr`."""

    @model_validator(mode="after")
    def _batch_has_both(self) -> Self:
        if self.examples_per_step < 2 or (self.knowledge != [] and not self._true_triples):
            raise ValueError("batch_size and ratio must leave two sentence pairs and two triples")
        return self

    @model_validator(mode="after")
    def _has_nothing_frozen(self) -> Self:
        if self.int8:
            raise ValueError("int8 is for a frozen backbone, and joint pretraining trains it")
        return self

    @classmethod
    def example_keys(cls) -> set[str]:
        return {"held_out", "max_length"}

    @property
    def loss(self) -> Loss:
        return JointLoss(self.mask_share, has_triples=self.knowledge != [])

    @property
    def extra_datasets(self) -> dict[str, Objective]:
        return {"knowledge": self.triples} if self.triples else {}

    def for_backbone(self, backbone: Backbone) -> Self:
        if not backbone.architecture.pretraining_heads:
            raise InputError(
                f"backbone: joint pretraining needs the sentence-pair head of BERT or ALBERT, and "
                f"{backbone.name} is a {backbone.model_type} model."
            )
        return self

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
        """Keeps only the middle passage of a held-out document, so that long ones cost no more."""
        texts, tally = partition.tables["documents"]["text"], Tally()
        is_held = self.hold_out(texts, partition, "documents")
        train, held_out = list[dict[str, str]](), list[dict[str, str]]()
        for text, key, held in zip(texts, hashes(texts), is_held, strict=True):
            passages = split_passages(text.as_py(), CHARACTERS_PER_TOKEN * self.max_length)
            tally.drop("a document of one word", not passages)
            rows = [{"document": str(key), "text": passage} for passage in passages]
            if held:
                held_out += rows[len(rows) // 2 :][:1]
            else:
                train += rows
        as_table = partial(pa.Table.from_pylist, schema=string_schema("document", "text"))
        return Examples(as_table(train), as_table(held_out), tally)

    def encode(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Batch:
        passages, documents = self.texts(examples, lookup), hashes(examples["document"])
        pairs, classes = make_pairs(
            passages, documents, self.pairs, tokenizer, self.max_length, rng
        )
        return with_pair_rows(mask_tokens(pairs, self.mask_share, tokenizer, rng), classes)

    def mix(self, *batches: Batch) -> Batch:
        """Spreads any triples evenly among the pairs, so that workers get equal loads.

        Each loss is a mean over its own rows in the whole batch, however that is split later.
        """
        pairs, *triples = batches
        triples = [replace(part, kinds=np.full(len(part.rows), Kind.TRIPLES)) for part in triples]
        groups = [part.split(np.arange(len(part.lengths) + 1)) for part in (pairs, *triples)]
        places = np.concatenate([(np.arange(len(texts)) + 0.5) / len(texts) for texts in groups])
        flat = [text for texts in groups for text in texts]
        batch = Batch.join([flat[index] for index in np.argsort(places, kind="stable")])

        assert batch.kinds is not None
        factors = np.array([getattr(self.weights, kind.name.lower()) for kind in Kind])
        weights = factors[batch.kinds] * len(batch.rows) / np.bincount(batch.kinds)[batch.kinds]
        return replace(batch, weights=weights)

    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        return self.scores(forward, head, batches)[self.metric]

    def scores(self, forward: Forward, head: nn.Module, *datasets: list[Batch]) -> dict[str, float]:
        losses, hits = [], []
        for batch in datasets[0]:
            hidden = forward(batch)
            logits, labels = _logits_and_labels(Kind.WORDS, hidden, head, batch)
            losses.append(cross_entropy(logits, labels, reduction="none"))
            logits, labels = _logits_and_labels(Kind.PAIRS, hidden, head, batch)
            hits.append(logits.argmax(1) == labels)
        means = (torch.cat(values).double().mean().item() for values in (losses, hits))
        scores = dict(zip((self.metric, "pair_accuracy"), means, strict=True))
        if self.triples and datasets[1:]:
            scores |= self.triples.scores(forward, head.get_submodule("triples"), *datasets[1:])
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


def split_passages(document: str, size: int) -> list[str]:
    """Cuts a document into runs of about `size` characters at most, with a sentence on each line.

    A note may list results for pages without a full stop, so a long sentence is wrapped. A last
    word alone makes no pair, and joins the passage before it.
    """
    # sentencex 1.0.32 panics on a space outside ASCII between a capital and a full stop.
    segments = sentencex.segment("en", re.sub(r"[^\S\n ]", " ", document))
    sentences = filter(None, (" ".join(segment.split()) for segment in segments))
    passages: list[str] = []
    for line in chain.from_iterable(_wrapped(text, (size - 1) // 2) for text in sentences):
        if passages and len(passages[-1]) + len(line) < size:
            passages[-1] += f"\n{line}"
        else:
            passages.append(line)
    if passages and len(passages[-1].split()) == 1:  # Any other passage has two lines or more.
        word = passages.pop()
        passages[-1:] = [f"{last}\n{word}" for last in passages[-1:]]
    return passages


def make_pairs(
    passages: Sequence[str],
    documents: Integers,
    task: PairTask,
    tokenizer: Tokenizer,
    max_length: int,
    rng: np.random.Generator,
) -> tuple[Batch, Integers]:
    """Returns a sentence pair for each passage, and its class. Half are false."""
    tokenized = _tokenized(passages, tokenizer)
    pairs, labels = [], rng.integers(2, size=len(passages))
    for place, sentences in enumerate(tokenized):
        cut = rng.integers(1, len(sentences))
        first, second = _joined(sentences[:cut]), _joined(sentences[cut:])
        if labels[place] == FALSE:
            if task == "order":
                first, second = second, first
            elif len(others := np.flatnonzero(documents != documents[place])):
                donors = [tokenized[other] for other in rng.permutation(others)[:DONORS]]
                second = _nearest_ending(donors, len(second))
            else:
                labels[place] = TRUE
        # What is cut is far from where the two parts meet.
        kept = fit(len(first), len(second), tokenizer.free_tokens(max_length, parts=2))
        pairs.append((first[len(first) - kept[0] :], second[: kept[1]]))
    return tokenizer.frame(pairs), labels


def _wrapped(sentence: str, width: int) -> list[str]:
    if len(sentence) <= width:  # textwrap is slow, even when it has nothing to do.
        return [sentence]
    return textwrap.wrap(sentence, width, break_on_hyphens=False)


def _tokenized(passages: Sequence[str], tokenizer: Tokenizer) -> list[Sentences]:
    """Tokenizes each sentence. In a passage of one sentence, each word counts as one."""
    lines = [passage.split("\n" if "\n" in passage else " ") for passage in passages]
    pieces = iter(tokenizer.pieces(list(chain.from_iterable(lines))))
    return [list(islice(pieces, len(parts))) for parts in lines]


def _nearest_ending(passages: list[Sentences], tokens: int) -> list[int]:
    """Returns the ending nearest in length to `tokens`, so that length says little of the class."""
    misses = (
        (abs(length - tokens), place, count)
        for place, sentences in enumerate(passages)
        for count, length in enumerate(accumulate(map(len, sentences[:0:-1])), start=1)
    )
    _, place, count = min(misses)
    return _joined(passages[place][-count:])


def _joined(sentences: Sentences) -> list[int]:
    return list(chain.from_iterable(sentences))
