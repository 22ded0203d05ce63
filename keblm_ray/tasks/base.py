"""Defines downstream tasks. An installed package subclasses `Task` or `TrainableTask`."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field, JsonValue, PositiveFloat, model_validator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from keblm_ray.config.registry import Registry
from keblm_ray.config.settings import PathOrUri, Settings, Sha256
from keblm_ray.config.training import Count, Optimization, Precision, Trackers
from keblm_ray.errors import InputError, blaming
from keblm_ray.linking.calibration import Calibration, Evidence
from keblm_ray.linking.saved_linker import discard_linker
from keblm_ray.linking.settings import LinkerSettings
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.batch import Batch
from keblm_ray.model.device import full_precision, to_device
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.loader import SavedModel
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.sources.base import Source
from keblm_ray.sources.reading.records import Encoding
from keblm_ray.store import Location, Record, fingerprint, hashes
from keblm_ray.tasks.examples import Example
from keblm_ray.tasks.formats import SplitFiles

E = TypeVar("E", bound=Example)
Floats = NDArray[np.float64]
Prediction = Any
"""A prediction is a model's output for one example. It is stored, so it must be JSON."""

SCORED = ("dev", "test")
DEV_SHARE = 0.1
"""This share of the training documents becomes dev if a task has no dev split."""


class Split(Settings):
    path: PathOrUri
    """A file, a folder or a glob, local or as a URI, or a file's web address. The path alone may
    stand for the split."""
    sha256: Sha256 | None = None
    """The checksum that the file or the archive must have."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_path(cls, fields: object) -> object:
        return {"path": fields} if isinstance(fields, str) else fields


@dataclass
class TaskData(Generic[E]):
    """Holds the labelled examples of a task, once its files have been read."""

    splits: dict[str, list[E]]
    """The keys are those of `train`, `dev` and `test` that the task has."""
    labels: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """These sentences are printed beside the scores."""
    split_files: list[Location] = field(default_factory=list, kw_only=True)
    sources: dict[str, Source] = field(default_factory=dict, kw_only=True)
    """A task with dictionaries keeps the source of each split's dictionary here."""

    @property
    def scored(self) -> list[str]:
        """Lists those of dev and test that the task has."""
        return [split for split in SCORED if split in self.splits]

    def content(self, split: str) -> object:
        """Returns all the data that the predictions on a split depend on, as JSON."""
        return [vars(example) for example in self.splits[split]]

    def final_fingerprint(self) -> str | None:
        """Returns a fingerprint of the data that `predict_final` reads, if it reads any."""
        return fingerprint(self.content("test")) if "test" in self.splits else None

    def input_files(self) -> Iterator[Location]:
        """Yields the files of the splits and of their sources."""
        yield from self.split_files
        for source in self.sources.values():
            yield from source.locations()

    def held_out_names(self) -> set[str]:
        """Returns the names in dev and test that count as unseen unless pretraining has them."""
        return set()

    def with_known_names(self, names: set[str]) -> Self:
        """Returns the data as scored for a model that met these names in pretraining."""
        return self


class FinalPredictions(Record):
    """Holds what a model predicts once its training and selection are over."""

    answers: list[Prediction] = Field([])
    """These are the predictions on test."""
    dev: list[Prediction] | None = None
    """A linker predicts dev again, to add its confidence."""
    evidence: dict[str, Evidence] = Field({})
    """A linker also has its coverage and the scores of TF-IDF, by split."""
    calibration: Calibration | None = None

    @property
    def by_split(self) -> dict[str, list[Prediction]]:
        splits = {"dev": self.dev, "test": self.answers}
        return {split: predictions for split, predictions in splits.items() if predictions}


class Task(Settings, Generic[E]):
    """Defines a task that can be scored. Its fields are the keys of a task file.

    A subclass implements `read_examples`, `predict`, `counts` and `measure`, which an `Evaluator`
    calls. Metrics follow from sums over examples, so that the bootstrap can resample them.
    """

    metrics: ClassVar[tuple[str, ...]]
    """The first of these metrics selects the epoch and the grid point."""
    unseen_metric: ClassVar[str | None] = None
    """This metric, if any, counts only examples whose text the model has never met."""
    also_compared: ClassVar[tuple[str, ...]] = ()
    """A comparison shows these metrics too, beside the first and the unseen one."""
    needs_finetuning: ClassVar[bool] = False
    """If false, any encoder can be scored as it is, by `evaluate`, `compare` and a recipe."""
    prediction_keys: ClassVar[frozenset[str]] = frozenset()
    """Predictions depend on these keys. A fine-tuned model stores their values."""

    task: str
    format: str | None
    train: Split | None = None
    dev: Split | None = None
    """By default dev is a tenth of the training documents, which then do not train."""
    test: Split | None = None
    dev_share: Annotated[float, Field(gt=0, le=0.5)] | None = None
    """In place of `dev`, take this share of train's documents, or without train, of test's."""
    encoding: Encoding = "utf-8"
    """The text encoding of the splits' files."""

    @model_validator(mode="after")
    def _has_one_dev(self) -> Self:
        if self.dev and self.dev_share:
            raise ValueError("dev_share: it makes a dev split, so leave out this key or dev")
        return self

    @property
    def prediction_precision(self) -> Precision:
        """Returns the precision of the forward pass outside training."""
        return "fp32"

    def with_pooling(self, pooling: Pooling) -> Self:
        """Returns the task with the model's pooling, if it has that key and leaves it open."""
        is_open = getattr(self, "pooling", pooling) is None
        return self.model_copy(update={"pooling": pooling}) if is_open else self

    @abstractmethod
    def read_examples(self, split: str, files: SplitFiles) -> Iterable[E]:
        """Parses the files of one split."""

    def read(self, labels: list[str] | None = None) -> TaskData[E]:
        """Reads all splits. `labels` are a fine-tuned model's, and replace those of train."""
        given = {"train": self.train, "dev": self.dev, "test": self.test}
        takes_dev = self.train and (not self.dev or self.dev.path == self.train.path)
        if takes_dev:
            del given["dev"]
        data = TaskData[E]({})
        for name, split in given.items():
            if split:
                files = SplitFiles(split.path, self.encoding, sha256=split.sha256)
                data.splits[name], left_out = self._read_split(name, files)
                data.split_files += files.found
                data.notes += [f"{name}: {sentence}" for sentence in left_out]
        train = set(data.splits.get("train", ()))
        for name, examples in data.splits.items():
            # A few shared examples are allowed: files of one name may have an equal row by chance.
            if name != "train" and 2 * len(train.intersection(examples)) > len(examples):
                raise InputError(f"train.path: it also gives the {name} examples. Narrow it.")
        if takes_dev or self.dev_share:
            whole, share = "train" if self.train else "test", self.dev_share or DEV_SHARE
            examples, unit = _divisible(data.splits[whole], whole)
            splits = data.splits | _split_off_dev(examples, whole, share)
            data.splits = {name: splits[name] for name in ("train", *SCORED) if name in splits}
            data.notes.append(
                f"dev is {share:.0%} of the {'training' if self.train else 'test'} {unit}."
            )
        return data

    def notes(self, data: TaskData[E], tokenizer: Tokenizer) -> list[str]:
        """Returns what a reader of one model's scores should know."""
        return data.notes

    def texts(self, data: Any, split: str) -> Iterable[str]:
        """Returns the texts that `predict` encodes. Training estimates its cost from them."""
        values = (value for example in data.splits[split] for value in vars(example).values())
        return (value for value in values if isinstance(value, str))

    @abstractmethod
    def predict(self, encoder: Encoder, data: Any, split: str) -> list[Prediction]:
        """Returns a prediction for each example of the split."""

    def predict_tfidf(self, data: Any, split: str) -> list[Prediction]:
        """Returns the predictions of spelling alone, which every comparison shows as a floor."""
        raise InputError(f"task: {self.task} has no TF-IDF baseline, so it cannot be compared.")

    def dev_predictor(
        self, data: Any, rough: Callable[[], Encoder]
    ) -> Callable[[Encoder], list[Prediction]]:
        """Returns what predicts dev after each epoch. `rough` gives the model in 8 bits."""
        return lambda encoder: self.predict(encoder, data, "dev")

    def predict_final(self, encoder: Encoder, data: Any) -> FinalPredictions:
        """Returns whatever must be predicted at once. Other splits are left to `predict`."""
        return FinalPredictions()

    @abstractmethod
    def counts(self, data: TaskData[E], split: str, predictions: Sequence[Prediction]) -> Floats:
        """Returns [examples, K] numbers, such as hits, from whose totals the metrics follow."""

    @abstractmethod
    def measure(self, totals: Floats) -> dict[str, Floats]:
        """Computes each metric from totals of shape [..., K], keeping the leading axes."""

    def sample_sizes(self, data: TaskData[E], split: str) -> dict[str, int]:
        """Returns how many examples each metric counts. A metric of none is not reported."""
        return dict.fromkeys(self.metrics, len(data.splits[split]))

    def summarize(
        self, data: TaskData[E], split: str, scores: dict[str, float], final: FinalPredictions
    ) -> Mapping[str, object]:
        """Returns a split's scores as `evaluate` prints them and `scores.json` stores them."""
        return scores

    def _read_split(self, name: str, files: SplitFiles) -> tuple[list[E], list[str]]:
        """Returns the examples, and sentences on what the reader left out."""
        with blaming(f"{name}.path"):
            examples = list(self.read_examples(name, files))
        left_out = [*files.tally.warnings(), *files.tally.expected()]
        if not examples:
            raise InputError(" ".join([f"{name}.path: {files.path} gives no examples.", *left_out]))
        return examples, left_out


TASKS = Registry[Task]("keblm_ray.tasks", "task", Task)


class TrainableTask(Optimization, Task[E], Generic[E]):
    """Defines a task that can also be fine-tuned on, at one point of its grid.

    By default it trains a linear head with cross-entropy. A subclass adds `training_examples`,
    `batch` and `gold`.
    """

    needs_finetuning = True
    prediction_keys = frozenset({"max_length"})
    data_keys: ClassVar[frozenset[str]] = frozenset(Task.model_fields)
    """These keys say what is read. A list is no grid for them."""
    has_head: ClassVar[bool] = True
    """If true, fine-tuning adds layers on top of the encoder."""

    default_epochs: ClassVar[int] = 5
    min_steps: ClassVar[int] = 0
    """With `epochs: null`, each of the default epochs passes over a small set so often that
    training has this many steps."""

    epochs: PositiveFloat | None = 1  # type: ignore[assignment]
    tune: Literal["all", "fusion"] = "all"
    """`fusion` leaves the backbone and the adapters frozen."""
    head_lr: PositiveFloat = 1e-3
    """The peak rate of the new head. `lr` is that of the backbone, the adapters and the fusion."""
    seed: Annotated[int, Field(ge=0, lt=2**31, strict=True)] = 0
    workers: Count | None = None
    """The most trials at once. By default there is one for each GPU, or else for each core."""
    checkpoint_minutes: Annotated[float, Field(ge=0)] = 5
    """An epoch that ends this long after the last checkpoint stores a new one."""
    trackers: Trackers = Field([])
    """The trackers that also get the settings and scores: `mlflow` and `wandb`."""

    @model_validator(mode="after")
    def _head_lr_has_a_head(self) -> Self:
        if not self.has_head and "head_lr" in self.model_fields_set:
            raise ValueError(f"head_lr: {self.task} adds no layers, so it has only lr")
        return self

    @property
    def prediction_precision(self) -> Precision:
        return self.precision

    @property
    def linker_settings(self) -> LinkerSettings | None:
        """Returns the settings with which a model links, if this task teaches it to."""
        return None

    def passes_per_epoch(self, examples: int) -> int:
        """Returns how often training passes over the examples before each score on dev."""
        if self.steps or self.epochs is not None:
            return 1
        steps = self.default_epochs * math.ceil(examples / self.batch_size)
        return max(1, math.ceil(self.min_steps / max(steps, 1)))

    def total_steps(self, examples: int, adapters: Sequence[int] = ()) -> int:
        epochs = self.default_epochs if self.epochs is None else self.epochs
        steps_per_epoch = self.passes_per_epoch(examples) * math.ceil(examples / self.batch_size)
        return (self.steps or math.ceil(epochs * steps_per_epoch)) if examples else 0

    def head_rows(self, labels: Sequence[str]) -> list[str]:
        """Returns the name of each of the head's outputs."""
        return list(labels)

    def head(self, width: int, labels: Sequence[str]) -> nn.Module:
        """Returns a newly initialized head for an encoder of this width."""
        if not self.has_head:
            return nn.Identity()
        head = nn.Linear(width, len(self.head_rows(labels)))
        nn.init.normal_(head.weight, std=0.02)
        nn.init.zeros_(head.bias)
        return head

    def start_from(self, saved: SavedModel) -> SavedModel:
        """Returns the part of a model that is fine-tuned."""
        return saved

    def first_head(self, saved: SavedModel, labels: Sequence[str]) -> nn.Module:
        """Returns the head that fine-tuning starts with."""
        return self.head(saved.backbone.shape.width, labels)

    def for_prediction(self, saved: SavedModel, data: Any) -> Self:
        """Fills in the keys of prediction that depend on what was fine-tuned, and on what data."""
        return self

    @abstractmethod
    def training_examples(self, data: Any, tokenizer: Tokenizer) -> Sized:
        """Returns the items that an epoch passes over. A batch has `batch_size` of them."""

    def epoch(
        self, number: int, examples: Any, data: Any, encoder: Encoder, rng: np.random.Generator
    ) -> Iterator[Batch]:
        """Returns an epoch's batches. Use `encoder` only before returning: it trains afterwards."""
        return (self.batch(group, encoder.tokenizer) for group in self._shuffled(examples, rng))

    def batch(self, examples: Any, tokenizer: Tokenizer) -> Batch:
        """Collates training examples. A task that overrides `epoch` can do without this."""
        raise NotImplementedError

    def loss(self, encoder: Encoder, batch: Batch) -> Tensor:
        logits = full_precision(encoder.head(encoder.forward(batch)))
        return cross_entropy(logits, to_device(batch.labels, logits.device))

    def predict_final(self, encoder: Encoder, data: Any) -> FinalPredictions:
        has_test = "test" in data.splits
        return FinalPredictions(answers=self.predict(encoder, data, "test") if has_test else [])

    def failure(self, examples: list[E], predictions: Sequence[Prediction]) -> str | None:
        """Returns a sentence if these predictions on dev show that nothing was learnt."""
        return None

    @abstractmethod
    def gold(self, example: E) -> object:
        """Returns an example's label, as JSON. It is stored beside the prediction."""

    def save_extras(self, out: Location, model: str, data: Any, final: FinalPredictions) -> None:
        """Stores what inference needs beside the model whose fingerprint is `model`."""
        discard_linker(out)  # An earlier fine-tuning in this folder may have left one.

    def ablations(self) -> dict[str, dict[str, JsonValue]]:
        """Returns the changes of keys that `ablate` also tries on a joint model, by row name."""
        return {}

    def _shuffled(self, examples: Sequence[Any], rng: np.random.Generator) -> Iterator[list[Any]]:
        order = rng.permutation(len(examples))
        for start in range(0, len(order), self.batch_size):
            yield [examples[index] for index in order[start : start + self.batch_size]]


def spellings(labels: Iterable[str]) -> dict[str, str]:
    """Maps the case-folded form of each label to one of its spellings."""
    return {label.casefold(): label for label in sorted(set(labels))}


def f1(hits: Floats, gold: Floats, predicted: Floats) -> Floats:
    return 2 * hits / np.maximum(gold + predicted, 1)


def _divisible(examples: list[E], split: str) -> tuple[list[E], str]:
    """Returns the examples as two documents or more, and a word for what those are.

    Annotation tools may export all texts as one document, and a user may put them in one file.
    """
    if len({example.document for example in examples}) > 1:
        return examples, "documents"
    if len(examples) > 1:
        parts = [replace(example, document=example.id) for example in examples]
    else:
        parts = examples[0].parts_as_documents()
    if len({part.document for part in parts}) < 2:
        raise InputError(f"{split}.path: it has only one example, and dev needs another.")
    return parts, "examples, since they are all of one document"


def _split_off_dev(examples: list[E], split: str, share: float) -> dict[str, list[E]]:
    """Chooses dev's documents by a hash, so that they are the same for every seed and model."""
    documents = list(dict.fromkeys(example.document for example in examples))
    order = np.argsort(hashes(pa.array(documents)))
    dev = {documents[index] for index in order[: math.ceil(share * len(documents))]}
    return {
        split: [example for example in examples if example.document not in dev],
        "dev": [example for example in examples if example.document in dev],
    }
