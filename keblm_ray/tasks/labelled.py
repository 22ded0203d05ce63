"""Labelled data: its splits, and how a model's answers on them are scored."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field, JsonValue, model_validator

from keblm_ray.config.settings import PathOrUri, Settings
from keblm_ray.errors import InputError
from keblm_ray.reading.keys import Encoding
from keblm_ray.sources.base import Source
from keblm_ray.store import fingerprint, hashes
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


class Labelled(Settings, Generic[E]):
    """What every task file says, whether or not a model can be fine-tuned on it."""

    metrics: ClassVar[tuple[str, ...]]
    """The first selects the epoch and the grid point."""
    value_before_added: ClassVar[dict[str, JsonValue]] = {"encoding": "utf-8", "dev_share": None}

    task: str
    format: str
    train: Split | None = None
    dev: Split | None = None
    """By default a tenth of the training documents, which then do not train."""
    test: Split | None = None
    dev_share: Annotated[float, Field(gt=0, le=0.5)] | None = None
    """In place of `dev`: that share of train's documents, or without train, of test's."""
    encoding: Encoding = "utf-8"
    """Of the splits' files."""

    @model_validator(mode="after")
    def _has_one_dev(self) -> Self:
        if self.dev and self.dev_share:
            raise ValueError("dev_share: it makes a dev split, so leave out this key or dev")
        return self

    @abstractmethod
    def read(self, labels: list[str] | None = None) -> Corpus[E]:
        """`labels` are those of a fine-tuned model. By default, the training split's."""

    @abstractmethod
    def counts(self, corpus: Corpus[E], split: str, answers: Sequence[Answer]) -> Floats:
        """For each example, numbers from whose totals the metrics follow."""

    @abstractmethod
    def measure(self, totals: Floats) -> dict[str, Floats]:
        """The last axis is that of the numbers. Any others are kept."""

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
        if takes_dev or self.dev_share:
            name, share = "train" if self.train else "test", self.dev_share or DEV_SHARE
            splits = corpus.splits | _take_dev(corpus.splits[name], name, share)
            corpus.splits = {each: splits[each] for each in ("train", *SCORED) if each in splits}
            corpus.notes.append(
                f"dev is {share:.0%} of the {'training' if self.train else 'test'} documents."
            )
        return corpus


def _take_dev(examples: list[E], split: str, share: float) -> dict[str, list[E]]:
    """By a hash, so that it is the same for every seed and model."""
    documents = list(dict.fromkeys(example.document for example in examples))
    if len(documents) < 2:
        raise InputError(f"dev: this key is required, since {split} has only one document.")
    order = np.argsort(hashes(pa.array(documents)))
    dev = {documents[index] for index in order[: math.ceil(share * len(documents))]}
    return {
        split: [example for example in examples if example.document not in dev],
        "dev": [example for example in examples if example.document in dev],
    }
