"""Two tasks as another package would write them. `test_extension.py` installs this module."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch

from keblm_ray.extend import Example, Task, TrainableTask


@dataclass(frozen=True)
class Valued(Example):
    text: str
    value: float


def read_values(files):
    for file in files.named(r".*\.tsv"):
        for number, line in enumerate(file.lines()):
            text, value = line.rstrip("\n").split("\t")
            yield Valued(f"{file.name}:{number}", f"{file.name}:{number}", text, float(value))


def errors(data, split, predictions):
    values = np.array([example.value for example in data.splits[split]])
    return np.stack([np.ones(len(values)), abs(values - predictions)], axis=1)


class Regression(TrainableTask[Valued]):
    """It has a head, but no labels."""

    metrics = ("closeness",)

    task: Literal["regression"] = "regression"
    format: Literal["values"] = "values"
    batch_size: int = 16
    max_length: int = 16

    def read_examples(self, split, files):
        return read_values(files)

    def head_rows(self, labels):
        return ["value"]

    def training_examples(self, data, tokenizer):
        return data.splits["train"]

    def batch(self, examples, tokenizer):
        batch = tokenizer([example.text for example in examples], self.max_length)
        values = np.array([example.value for example in examples], np.float32)
        return replace(batch, rows=batch.offsets[:-1], labels=values)

    def loss(self, encoder, batch):
        predicted = encoder.head(encoder.forward(batch))[:, 0]
        return (predicted - torch.from_numpy(batch.labels)).square().mean()

    def predict(self, encoder, data, split):
        return encoder.logits(self.batch(data.splits[split], encoder.tokenizer))[:, 0].tolist()

    def gold(self, example):
        return example.value

    def counts(self, data, split, predictions):
        return errors(data, split, predictions)

    def measure(self, totals):
        return {"closeness": 1 - totals[..., 1] / totals[..., 0]}


class Probe(Task[Valued]):
    """It is only scored, and takes one coordinate of a text's vector for its value."""

    metrics = ("closeness",)
    prediction_keys = frozenset({"pooling"})

    task: Literal["probe"] = "probe"
    format: Literal["values"] = "values"
    pooling: Literal["first", "mean"] | None = None

    def read_examples(self, split, files):
        return read_values(files)

    def predict(self, encoder, data, split):
        texts = [example.text for example in data.splits[split]]
        return encoder.vectors(texts, self.pooling, 16)[:, 0].tolist()

    def predict_tfidf(self, data, split):
        return [0.25] * len(data.splits[split])

    def counts(self, data, split, predictions):
        return errors(data, split, predictions)

    def measure(self, totals):
        return {"closeness": 1 - totals[..., 1] / totals[..., 0]}
