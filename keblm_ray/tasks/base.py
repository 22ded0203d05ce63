"""What every downstream task provides."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field, JsonValue, PositiveFloat, model_validator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from keblm_ray.config.settings import PathOrUri, Settings
from keblm_ray.config.training import Count, Optimization, Precision
from keblm_ray.errors import InputError
from keblm_ray.linking.confidence import Calibration
from keblm_ray.linking.evidence import Evidence
from keblm_ray.model.batch import Batch
from keblm_ray.model.device import full_precision, to_device
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.saved import SavedModel
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.reading.keys import Encoding
from keblm_ray.sources.base import Source
from keblm_ray.store import Record, fingerprint, hashes
from keblm_ray.tasks.examples import Example
from keblm_ray.tasks.formats.splits import SplitFiles

E = TypeVar("E", bound=Example)
Floats = NDArray[np.float64]
Answer = Any
"""What a model says about one example, as JSON."""

SCORED = ("dev", "test")
DEV_SHARE = 0.1
"""Of the training documents, where a task has no dev split of its own."""


class Split(Settings):
    path: PathOrUri
    """A file, a folder or a glob, local or as a URI. The path alone may stand for the split."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_path(cls, fields: object) -> object:
        return {"path": fields} if isinstance(fields, str) else fields


@dataclass
class Corpus(Generic[E]):
    splits: dict[str, list[E]]
    """Those of `train`, `dev` and `test` that the task has."""
    labels: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What a reader of the scores should know."""
    sources: dict[str, Source] = field(default_factory=dict, kw_only=True)
    """That of each split's dictionary, if the task has one."""

    def content(self, split: str) -> object:
        """All that the answers on a split depend on, as JSON."""
        return [vars(example) for example in self.splits[split]]

    def final_fingerprint(self) -> str | None:
        """Of the data that the `FinalAnswers` depend on. None if there are none to give."""
        return fingerprint(self.content("test")) if "test" in self.splits else None


class FinalAnswers(Record):
    """Those of a model whose training and selection are over."""

    answers: list[Answer] = Field([])
    """On test."""
    dev: list[Answer] | None = None
    """A linker answers dev again, now with its confidence."""
    evidence: dict[str, Evidence] = Field({})
    """A linker's, by split."""
    calibration: Calibration | None = None


class Task(Optimization, Generic[E]):
    """A task's settings at one point of its grid. Methods are in the order in which they run."""

    metrics: ClassVar[tuple[str, ...]]
    """The first selects the epoch and the grid point."""
    data_keys: ClassVar[frozenset[str]] = frozenset(
        {"task", "format", "train", "dev", "test", "encoding"}
    )
    """They say what is read, so they form no grid."""
    answer_keys: ClassVar[frozenset[str]] = frozenset({"max_length"})
    """A model's answers depend on them, so a fine-tuned one keeps them."""

    value_before_added: ClassVar[dict[str, JsonValue]] = {"encoding": "utf-8"}

    task: str
    format: str
    train: Split | None = None
    dev: Split | None = None
    """By default a tenth of the training documents, which then do not train."""
    test: Split | None = None
    encoding: Encoding = "utf-8"
    """Of the splits' files."""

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

    @abstractmethod
    def read(self, labels: list[str] | None = None) -> Corpus[E]:
        """`labels` are those of a fine-tuned model. By default, the training split's."""

    def notes(self, corpus: Corpus[E], tokenizer: Tokenizer) -> list[str]:
        return corpus.notes

    def classes(self, labels: Sequence[str]) -> int:
        return len(labels)

    def head(self, width: int, labels: Sequence[str]) -> nn.Module:
        head = nn.Linear(width, self.classes(labels))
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
        """Numbers that add up over examples, and from whose totals the metrics follow."""

    @abstractmethod
    def measure(self, totals: Floats) -> dict[str, Floats]:
        """The last axis is that of `count`. Any others are kept."""

    def counts(self, corpus: Corpus[E], split: str, answers: Sequence[Answer]) -> Floats:
        pairs = zip(corpus.splits[split], answers, strict=True)
        return np.array([self.count(*pair, corpus.labels) for pair in pairs], np.float64)

    def score(self, corpus: Corpus[E], split: str, answers: Sequence[Answer]) -> dict[str, float]:
        totals = self.counts(corpus, split, answers).sum(0)
        return {metric: float(value) for metric, value in self.measure(totals).items()}

    @abstractmethod
    def _examples(self, split: str, files: SplitFiles) -> Iterable[E]: ...

    def _read_splits(self) -> Corpus[E]:
        given = {"train": self.train, "dev": self.dev, "test": self.test}
        takes_dev = self.train and (not self.dev or self.dev.path == self.train.path)
        if takes_dev:
            del given["dev"]
        corpus = Corpus[E]({})
        for name, split in given.items():
            if split:
                files = SplitFiles(split.path, self.encoding, self.format)
                try:
                    corpus.splits[name] = list(self._examples(name, files))
                except (InputError, OSError) as error:
                    raise InputError(f"{name}.path: {error}") from None
                left_out = [*files.tally.warnings(), *files.tally.expected()]
                corpus.notes += [f"{name}: {sentence}" for sentence in left_out]
                if not corpus.splits[name]:
                    raise InputError(
                        " ".join([f"{name}.path: {split.path} gives no examples.", *left_out])
                    )
        seen = set(corpus.splits.get("train", ()))
        for name, examples in corpus.splits.items():
            # Not just any: files of one name may have an equal row by chance.
            if name != "train" and 2 * len(seen.intersection(examples)) > len(examples):
                raise InputError(f"train.path: it also gives the {name} examples. Narrow it.")
        if takes_dev:
            corpus.splits = _take_dev(corpus.splits.pop("train")) | corpus.splits
            corpus.notes.append(f"dev is {DEV_SHARE:.0%} of the training documents.")
        return corpus

    def _shuffled(self, examples: Sequence[Any], rng: np.random.Generator) -> Iterator[list[Any]]:
        order = rng.permutation(len(examples))
        for start in range(0, len(order), self.batch_size):
            yield [examples[index] for index in order[start : start + self.batch_size]]


def spellings(labels: Iterable[str]) -> dict[str, str]:
    """One spelling of each label, by its folded case."""
    return {label.casefold(): label for label in sorted(set(labels))}


def f1(hits: Floats, gold: Floats, predicted: Floats) -> Floats:
    return 2 * hits / np.maximum(gold + predicted, 1)


def _take_dev(train: list[E]) -> dict[str, list[E]]:
    """By a hash, so that it is the same for every seed and model."""
    documents = list(dict.fromkeys(example.document for example in train))
    if len(documents) < 2:
        raise InputError("dev: this key is required, since train has only one document.")
    order = np.argsort(hashes(pa.array(documents)))
    dev = {documents[index] for index in order[: math.ceil(DEV_SHARE * len(documents))]}
    return {
        "train": [example for example in train if example.document not in dev],
        "dev": [example for example in train if example.document in dev],
    }
