"""Pairs: one label for two texts, read together. Inference, and questions with fixed answers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field, PositiveFloat
from torch import Tensor

from keblm_ray.config.training import Count
from keblm_ray.errors import InputError
from keblm_ray.model.batch import Batch
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.tokenizer import Tokenizer, fit
from keblm_ray.reading.keys import Column, TableKeys
from keblm_ray.tasks.base import Task, f1, spellings
from keblm_ray.tasks.examples import Pair
from keblm_ray.tasks.formats import pubmedqa, table
from keblm_ray.tasks.formats.splits import SplitFiles
from keblm_ray.tasks.labelled import Corpus, Floats

MAX_LABELS = 1000
"""More, and the column surely holds something else."""


class Encoded(NamedTuple):
    parts: tuple[list[int], list[int]]
    label: int
    is_cut: bool


class Pairs(TableKeys, Task[Pair]):
    metrics = ("accuracy", "macro_f1")
    data_keys = Task.data_keys | {"columns", *TableKeys.model_fields}
    value_before_added = Task.value_before_added | TableKeys.value_before_added
    tiny_lr = 3e-4

    task: Literal["pairs"] = "pairs"
    format: Literal["mednli", "pubmedqa", "table"]
    columns: dict[Literal["id", "doc_id", "sentence1", "sentence2", "label"], Column] = Field({})
    """What the files call our columns, or their positions from 1."""
    epochs: PositiveFloat = 5
    batch_size: Count = 16
    max_length: int = Field(512, ge=8, strict=True)

    def read(self, labels: list[str] | None = None) -> Corpus[Pair]:
        corpus = self._read_splits()
        if labels is None:
            own = (pair.label for pair in corpus.splits["train"] + corpus.splits["dev"])
            labels = sorted(spellings(own).values())
            if not 2 <= len(labels) <= MAX_LABELS:
                problem = f"it needs 2 to {MAX_LABELS:,} labels, not {len(labels):,}."
                raise InputError(f"train: {problem}")
        corpus.labels, known = labels, spellings(labels)
        for name, pairs in corpus.splits.items():
            if odd := next((pair for pair in pairs if pair.label.casefold() not in known), None):
                raise InputError(f"{name}: the label of {odd.id} is none that the model learns.")
            pairs[:] = [replace(pair, label=known[pair.label.casefold()]) for pair in pairs]
        return corpus

    def notes(self, corpus: Corpus[Pair], tokenizer: Tokenizer) -> list[str]:
        notes, limit = list(corpus.notes), min(self.max_length, tokenizer.max_length)
        for name, pairs in corpus.splits.items():
            cut = sum(each.is_cut for each in self._encode(corpus, name, tokenizer))
            notes.append(f"{name}: {cut:,} of {len(pairs):,} pairs are cut to {limit} tokens.")
        return notes

    def training_examples(self, corpus: Corpus[Pair], tokenizer: Tokenizer) -> list[Encoded]:
        return self._encode(corpus, "train", tokenizer)

    def batch(self, examples: Sequence[Encoded], tokenizer: Tokenizer) -> Batch:
        labels = np.array([pair.label for pair in examples])
        return tokenizer.frame([pair.parts for pair in examples]).first_tokens(labels)

    def predict(self, encoder: Encoder, corpus: Corpus[Pair], split: str) -> list[str]:
        logits = self.logits([(pair.first, pair.second) for pair in corpus.splits[split]], encoder)
        return [corpus.labels[index] for index in logits.argmax(1).tolist()]

    def logits(self, pairs: Sequence[tuple[str, str]], encoder: Encoder) -> Tensor:
        """[pairs, labels]."""
        encoded = self._fit(pairs, repeat(0), encoder.tokenizer)
        return encoder.logits(self.batch(encoded, encoder.tokenizer))

    def gold(self, example: Pair) -> str:
        return example.label

    def count(self, example: Pair, answer: str, labels: Sequence[str]) -> list[int]:
        gold = [label == example.label for label in labels]
        predicted = [label == answer for label in labels]
        return [*map(min, gold, predicted), *gold, *predicted]

    def measure(self, totals: Floats) -> dict[str, Floats]:
        """Macro-F1 is over the labels that are right or predicted at least once."""
        hits, gold, predicted = np.split(totals, 3, axis=-1)
        return {
            "accuracy": hits.sum(-1) / gold.sum(-1),
            "macro_f1": f1(hits, gold, predicted).sum(-1) / (gold + predicted > 0).sum(-1),
        }

    def _examples(self, split: str, files: SplitFiles) -> Iterable[Pair]:
        if self.format == "pubmedqa":
            return pubmedqa.read_questions(files, is_test=split == "test")
        own = table.MEDNLI if self.format == "mednli" else {}
        return table.read_pairs(files, own | self.columns, self)

    def _encode(self, corpus: Corpus[Pair], split: str, tokenizer: Tokenizer) -> list[Encoded]:
        pairs = corpus.splits[split]
        labels = (corpus.labels.index(pair.label) for pair in pairs)
        return self._fit([(pair.first, pair.second) for pair in pairs], labels, tokenizer)

    def _fit(
        self, pairs: Sequence[tuple[str, str]], labels: Iterable[int], tokenizer: Tokenizer
    ) -> list[Encoded]:
        room = tokenizer.free_tokens(self.max_length, parts=2)
        firsts, seconds = (tokenizer.pieces(list(texts)) for texts in zip(*pairs, strict=True))
        return [
            Encoded(cut(a, b, room), label, len(a) + len(b) > room)
            for a, b, label in zip(firsts, seconds, labels, strict=False)
        ]


def cut(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    """Take tokens off the end of whichever is longer, until both fit."""
    kept = fit(len(first), len(second), room)
    return first[: kept[0]], second[: kept[1]]
