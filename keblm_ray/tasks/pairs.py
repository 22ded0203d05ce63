"""Classifies two texts that are read together, as in inference or yes/no questions."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import Field, PositiveFloat
from torch import Tensor

from keblm_ray.config.training import Count
from keblm_ray.errors import InputError
from keblm_ray.model.batch import Batch
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.tokenizer import Tokenizer, fit
from keblm_ray.sources.reading.records import Column, TableKeys
from keblm_ray.tasks.base import Floats, TaskData, TrainableTask, f1, spellings
from keblm_ray.tasks.examples import Pair
from keblm_ray.tasks.formats import SplitFiles, records

MAX_LABELS = 1000
"""A column with more distinct values surely holds something other than labels."""
Tokens = tuple[list[int], list[int]]


class Pairs(TableKeys, TrainableTask[Pair]):
    """Predicts one label for a pair of texts, from the first token."""

    metrics = ("accuracy", "macro_f1")
    data_keys = TrainableTask.data_keys | {"columns", *TableKeys.model_fields}
    tiny_lr = 3e-4  # This rate has not been tuned.
    min_steps = 100

    task: Literal["pairs"] = "pairs"
    format: Literal["mednli", "pubmedqa", "table"]
    columns: dict[Literal["id", "doc_id", "sentence1", "sentence2", "label"], Column] = Field({})
    """Maps our columns to their names in the files, or to their positions from 1."""
    epochs: PositiveFloat | None = None
    batch_size: Count = 16
    max_length: int = Field(512, ge=8, strict=True)

    def read_examples(self, split: str, files: SplitFiles) -> Iterable[Pair]:
        if self.format == "pubmedqa":
            return records.read_pubmedqa(files, is_test=split == "test")
        preset = records.MEDNLI if self.format == "mednli" else {}
        return records.read_pairs(files, preset | self.columns, self)

    def read(self, labels: list[str] | None = None) -> TaskData[Pair]:
        data = super().read()
        if labels is None:
            found = (pair.label for pair in data.splits["train"] + data.splits["dev"])
            labels = sorted(spellings(found).values())
            if not 2 <= len(labels) <= MAX_LABELS:
                problem = f"it needs 2 to {MAX_LABELS:,} labels, not {len(labels):,}."
                raise InputError(f"train: {problem}")
        data.labels, known = labels, spellings(labels)
        for name, pairs in data.splits.items():
            if odd := next((pair for pair in pairs if pair.label.casefold() not in known), None):
                raise InputError(f"{name}: the label of {odd.id} is none that the model learns.")
            pairs[:] = [replace(pair, label=known[pair.label.casefold()]) for pair in pairs]
        return data

    def notes(self, data: TaskData[Pair], tokenizer: Tokenizer) -> list[str]:
        notes, limit = list(data.notes), min(self.max_length, tokenizer.max_length)
        room = tokenizer.free_tokens(self.max_length, parts=2)
        for name, pairs in data.splits.items():
            if cut := sum(len(a) + len(b) > room for a, b in _tokenize(_texts(pairs), tokenizer)):
                notes.append(f"{name}: {cut:,} of {len(pairs):,} pairs are cut to {limit} tokens.")
        return notes

    def training_examples(self, data: TaskData, tokenizer: Tokenizer) -> list[tuple[Tokens, int]]:
        pairs = data.splits["train"]
        labels = (data.labels.index(pair.label) for pair in pairs)
        return list(zip(_tokenize(_texts(pairs), tokenizer), labels, strict=True))

    def batch(self, examples: Sequence[tuple[Tokens, int]], tokenizer: Tokenizer) -> Batch:
        room = tokenizer.free_tokens(self.max_length, parts=2)
        batch = tokenizer.frame([truncate(*tokens, room) for tokens, _ in examples])
        return batch.first_tokens(np.array([label for _, label in examples]))

    def predict(self, encoder: Encoder, data: TaskData[Pair], split: str) -> list[str]:
        logits = self.logits(_texts(data.splits[split]), encoder)
        return [data.labels[index] for index in logits.argmax(1).tolist()]

    def logits(self, pairs: Sequence[tuple[str, str]], encoder: Encoder) -> Tensor:
        """Returns the head's logits, with the shape [pairs, labels]."""
        unlabelled = [(tokens, 0) for tokens in _tokenize(pairs, encoder.tokenizer)]
        return encoder.logits(self.batch(unlabelled, encoder.tokenizer))

    def failure(self, examples: list[Pair], predictions: Sequence[str]) -> str | None:
        if len(set(predictions)) > 1 or len({pair.label for pair in examples}) == 1:
            return None
        return "The model tells no pairs apart: it gives every pair in dev the same label."

    def gold(self, example: Pair) -> str:
        return example.label

    def counts(self, data: TaskData[Pair], split: str, predictions: Sequence[str]) -> Floats:
        """Returns three one-hot blocks over the labels: hits, gold labels and predictions."""
        labels = np.array(data.labels, object)
        gold = np.array([pair.label for pair in data.splits[split]], object)[:, None] == labels
        predicted = np.array(predictions, object)[:, None] == labels
        return np.hstack([gold & predicted, gold, predicted], dtype=np.float64)

    def measure(self, totals: Floats) -> dict[str, Floats]:
        """Macro-F1 is the mean over the labels that are right or predicted at least once."""
        hits, gold, predicted = np.split(totals, 3, axis=-1)
        return {
            "accuracy": hits.sum(-1) / gold.sum(-1),
            "macro_f1": f1(hits, gold, predicted).sum(-1) / (gold + predicted > 0).sum(-1),
        }


def _texts(pairs: list[Pair]) -> list[tuple[str, str]]:
    return [(pair.first, pair.second) for pair in pairs]


def _tokenize(pairs: Sequence[tuple[str, str]], tokenizer: Tokenizer) -> Iterable[Tokens]:
    firsts, seconds = (tokenizer.pieces(list(texts)) for texts in zip(*pairs, strict=True))
    return zip(firsts, seconds, strict=True)


def truncate(first: list[int], second: list[int], room: int) -> Tokens:
    """Takes tokens off the end of whichever text is longer, until both fit."""
    kept = fit(len(first), len(second), room)
    return first[: kept[0]], second[: kept[1]]
