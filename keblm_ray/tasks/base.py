"""What a task provides for fine-tuning."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Annotated, Any, ClassVar, Generic, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from keblm_ray.config.training import Count, Optimization, Precision
from keblm_ray.linking.confidence import Calibration
from keblm_ray.linking.evidence import Evidence
from keblm_ray.model.batch import Batch
from keblm_ray.model.device import full_precision, to_device
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.saved import SavedModel
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.store import Record
from keblm_ray.tasks.labelled import Answer, Corpus, E, Floats, Labelled


class FinalAnswers(Record):
    """Those of a model whose training and selection are over."""

    answers: list[Answer] = Field([])
    """On test."""
    dev: list[Answer] | None = None
    """A linker answers dev again, now with its confidence."""
    evidence: dict[str, Evidence] = Field({})
    """A linker's, by split."""
    calibration: Calibration | None = None


class Task(Optimization, Labelled[E], Generic[E]):
    """A task's settings at one point of its grid. Methods are in the order in which they run."""

    data_keys: ClassVar[frozenset[str]] = frozenset(
        {"task", "format", "train", "dev", "test", "dev_share", "encoding"}
    )
    """They say what is read, so they form no grid."""
    answer_keys: ClassVar[frozenset[str]] = frozenset({"max_length"})
    """A model's answers depend on them, so a fine-tuned one keeps them."""

    tune: Literal["all", "fusion"] = "all"
    """`fusion` leaves the backbone and the adapters frozen."""
    head_lr: PositiveFloat = 1e-3
    """The upper rate, for the new head. `lr` is for the backbone, the adapters and the fusion."""
    seed: Annotated[int, Field(ge=0, lt=2**31, strict=True)] = 0
    workers: Count | None = None
    """The most trials at once. By default one for each GPU, or else for each core."""
    checkpoint_minutes: Annotated[float, Field(ge=0)] = 5
    """An epoch that ends this long after the last checkpoint stores a new one."""

    @classmethod
    def of_a_stored_model(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """An answer key that a model did not store was None, or is newer than the model."""
        return dict.fromkeys(cls.answer_keys) | cls.value_before_added | stored

    @property
    def answer_precision(self) -> Precision:
        """The arithmetic outside training."""
        return self.precision

    def for_model(self, saved: SavedModel) -> Self:
        """With the settings that are left to the model."""
        return self

    def notes(self, corpus: Corpus[E], tokenizer: Tokenizer) -> list[str]:
        return corpus.notes

    def head_rows(self, labels: Sequence[str]) -> list[str]:
        """The name of each."""
        return list(labels)

    def head(self, width: int, labels: Sequence[str]) -> nn.Module:
        head = nn.Linear(width, len(self.head_rows(labels)))
        nn.init.normal_(head.weight, std=0.02)
        nn.init.zeros_(head.bias)
        return head

    @abstractmethod
    def training_examples(self, corpus: Corpus[E], tokenizer: Tokenizer) -> Sized:
        """What an epoch passes over. A batch has `batch_size` of them."""

    def epoch(
        self, number: int, examples: Any, corpus: Any, encoder: Encoder, rng: np.random.Generator
    ) -> Iterator[Batch]:
        """The epoch's batches. `encoder` is as it was at the start, and only until this returns."""
        return (self.batch(group, encoder.tokenizer) for group in self._shuffled(examples, rng))

    def batch(self, examples: Any, tokenizer: Tokenizer) -> Batch:
        """Of some training examples, for a task that has no `epoch` of its own."""
        raise NotImplementedError

    def loss(self, encoder: Encoder, batch: Batch) -> Tensor:
        logits = full_precision(encoder.head(encoder.forward(batch)))
        return cross_entropy(logits, to_device(batch.labels, logits.device))

    @abstractmethod
    def predict(self, encoder: Encoder, corpus: Any, split: str) -> list[Answer]: ...

    def final_answers(self, encoder: Encoder, corpus: Any) -> FinalAnswers:
        has_test = "test" in corpus.splits
        return FinalAnswers(answers=self.predict(encoder, corpus, "test") if has_test else [])

    @abstractmethod
    def gold(self, example: E) -> Answer: ...

    @abstractmethod
    def count(self, example: E, answer: Answer, labels: Sequence[str]) -> Sequence[int]:
        """Its row of `counts`."""

    def counts(self, corpus: Corpus[E], split: str, answers: Sequence[Answer]) -> Floats:
        pairs = zip(corpus.splits[split], answers, strict=True)
        return np.array([self.count(*pair, corpus.labels) for pair in pairs], np.float64)

    def _shuffled(self, examples: Sequence[Any], rng: np.random.Generator) -> Iterator[list[Any]]:
        order = rng.permutation(len(examples))
        for start in range(0, len(order), self.batch_size):
            yield [examples[index] for index in order[start : start + self.batch_size]]


def spellings(labels: Iterable[str]) -> dict[str, str]:
    """One spelling of each label, by its folded case."""
    return {label.casefold(): label for label in sorted(set(labels))}


def f1(hits: Floats, gold: Floats, predicted: Floats) -> Floats:
    return 2 * hits / np.maximum(gold + predicted, 1)
