"""What an objective gives the pipeline."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from torch import Tensor, nn

from keblm_ray.config.settings import Versioned
from keblm_ray.config.training import Execution, Training
from keblm_ray.model.backbone import Backbone, Pooling, Shape
from keblm_ray.model.batch import Batch, Forward, Integers
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.concepts import Concepts
from keblm_ray.objectives.holdout import Holdout
from keblm_ray.sources.tables import Tables
from keblm_ray.sources.tally import Tally
from keblm_ray.store.hashing import row_hashes

Method = Literal["contrastive", "keblm"]

HELD_OUT_TOKENS = 16_384
"""A held-out batch stays under this even if all its texts have `max_length` tokens."""


@dataclass(frozen=True)
class Partition:
    """All that the stage's sources say about some of their ids."""

    tables: Tables
    """Those that the objective `reads`. Ids start with their namespace."""
    concepts: Concepts
    """Of all partitions."""
    sizes: dict[str, int]
    """Each table's rows in all partitions."""
    is_whole: bool


@dataclass(frozen=True)
class Examples:
    """One row for each example. The objective chooses the columns. Equal rows are kept once."""

    train: pa.Table
    held_out: pa.Table
    tally: Tally = field(default_factory=Tally)
    """Which rows of the sources gave no example."""


class Draw(NamedTuple):
    """What a step reads."""

    batch_index: int
    """How many batches of the stage's own examples come before it."""
    teacher: int | None = None
    """If it replays an adapter's texts instead, that adapter's index."""


class Update(NamedTuple):
    """How a step changes the weights."""

    lr: float
    optimizer: Literal["adamw", "sgd"]
    number: int
    """How many steps that optimizer has made before."""


class Objective(Training, Versioned):
    """A stage's settings, and what they mean. Methods are in the order in which they run."""

    table: ClassVar[str]
    """The table that it learns from."""
    metric: ClassVar[str]
    loss_keys: ClassVar[frozenset[str]] = frozenset()
    """Those of its own settings that `examples` and `lookup` never read."""
    trains_backbone: ClassVar[bool] = False
    method: ClassVar[Method] = "keblm"
    """An `objective` may have a class for each. One with only this class serves both."""
    starts_as_the_backbone: ClassVar[bool] = False
    """Whether its new adapter adds nothing at first, where the library's adds a little noise."""
    neighbours: ClassVar[int] = 1
    """How many examples that are stored in a row also go into a batch together."""

    sources: list[str] | None = None
    """The sources that the stage learns from. By default, all that have its table."""
    held_out: Holdout = Holdout()
    """What it is scored on."""

    @classmethod
    def example_keys(cls) -> set[str]:
        """The settings that `examples` may read. Changing another does not rebuild them."""
        return set(cls.model_fields) - {"sources", *Training.model_fields, *cls.loss_keys}

    def learning_keys(self) -> set[str]:
        """The settings that decide what is learned from those examples."""
        unused = {"sources", "knowledge", "epochs" if self.steps else "steps"}
        return set(type(self).model_fields) - unused - set(Execution.model_fields)

    @property
    def further_feeds(self) -> dict[str, "Objective"]:
        """Other kinds of example in its batches, each by the key that lists their sources."""
        return {}

    def check_backbone(self, backbone: Backbone) -> None:
        """Raises an `InputError` for one that it cannot train."""

    def for_backbone(self, backbone: Backbone) -> "Objective":
        """With the settings that are left to the backbone."""
        return self

    @property
    def accepts(self) -> tuple[str, ...]:
        """Each of its sources must have one of these tables."""
        return (self.table,)

    @property
    def reads(self) -> tuple[str, ...]:
        return self.accepts

    @property
    def reads_names(self) -> bool:
        return self.table != "documents"

    @property
    def vector_pooling(self) -> Pooling | None:
        """If its loss is on the texts' vectors, how those are made."""
        return None

    @property
    def examples_per_step(self) -> int:
        """Of its own. In joint pretraining, triples fill the rest of the batch."""
        return self.batch_size

    @property
    def fewest_examples(self) -> int:
        return self.examples_per_step

    @property
    def bytes_per_concept(self) -> int:
        """If its examples are much larger than what it reads. Partitions are then made smaller."""
        return 0

    @abstractmethod
    def examples(self, partition: Partition) -> Examples:
        """Runs in a Ray task for each partition."""

    def hold_out(self, keys: pa.ChunkedArray, partition: Partition, table: str) -> np.ndarray:
        """Which of `keys` are held out, where each row of `table` has such a key."""
        return self.held_out.choose(keys, partition.sizes[table], at_least_one=partition.is_whole)

    def order_keys(self, train: pa.Table, partition: Partition) -> Integers:
        """The examples are stored in the order of these. Only equal rows have equal keys."""
        return row_hashes(train)

    def lookup(self, concepts: Concepts, train: Iterator[pa.Table], held_out: pa.Table) -> Tables:
        """Tables that any batch may need, such as the names to draw negatives from. Runs once."""
        return {}

    def new_tokens(self, lookup: Tables) -> dict[str, str]:
        """As a further feed: the tokens that the backbone lacks, by their meaning in words."""
        return {}

    def draw_at(self, step: int, adapters: int) -> Draw:
        """With `update_at`, the schedule. Both follow from the step's number alone."""
        return Draw(step)

    def update_at(self, step: int, steps: int) -> Update:
        return Update(self.lr_at(step, steps), "adamw", step)

    @abstractmethod
    def texts(self, examples: pa.Table, lookup: Tables) -> list[str]:
        """What the examples say, with nothing masked or false. Replay reads these."""

    @abstractmethod
    def encode(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Batch:
        """A step's batch, with the same number of texts for each example. Runs in Ray Data."""

    def mix(self, *batches: Batch) -> Batch:
        """A step's batch, from that of each feed."""
        [own] = batches
        return own

    def encode_held_out(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer
    ) -> list[Batch]:
        """The batches for `score`. They are the same at every call, so that scores compare."""
        rng = np.random.default_rng(0)
        slices = self.held_out_slices(examples)
        return [self.encode(part, lookup, tokenizer, rng) for part in slices]

    def held_out_slices(self, examples: pa.Table, texts_each: int = 1) -> list[pa.Table]:
        """`examples` in slices that are small enough to be a held-out batch."""
        size = max(1, HELD_OUT_TOKENS // (self.max_length * texts_each))
        return [examples.slice(start, size) for start in range(0, len(examples), size)]

    def head(self, model: nn.Module, backbone: Backbone) -> nn.Module:
        """What reads the hidden states. Its parameters that require gradients train."""
        return nn.Identity()

    def has_new_head(self, backbone: Backbone) -> bool:
        """Whether `head` starts from random weights."""
        return False

    def saved_head(self, head: nn.Module) -> nn.Module:
        """The part of it that is not saved with the model."""
        return head

    def head_products(self, shape: Shape, batch: Batch) -> int:
        """The head's multiply-adds on a batch, if they are enough to count."""
        return 0

    @abstractmethod
    def loss(self, forward: Forward, head: nn.Module, batch: Batch) -> Tensor:
        """The mean loss of a micro-batch. The engine weighs micro-batches by their `rows`."""

    @abstractmethod
    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        """The held-out `metric`."""

    def scores(self, forward: Forward, head: nn.Module, *feeds: list[Batch]) -> dict[str, float]:
        """All of its held-out metrics, from the batches of each feed."""
        return {self.metric: self.score(forward, head, feeds[0])}
