"""The interface of an objective, which is all that the rest of the package knows of one."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from keblm_ray.config.settings import Settings, Versioned
from keblm_ray.config.training import Execution, Training
from keblm_ray.model.backbone import Backbone, Pooling
from keblm_ray.model.batch import Batch, Forward, Integers
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.concepts import Concepts
from keblm_ray.objectives.losses import Loss
from keblm_ray.sources.tables import Tables, Tally
from keblm_ray.store.hashing import HASHES, hashes, row_hashes

HELD_OUT_TOKENS = 16_384
"""A held-out batch stays under this even if all its texts have `max_length` tokens."""


class Holdout(Settings):
    """The choice of held-out examples. A hash decides, so file order and cluster size cannot."""

    share: Annotated[float, Field(gt=0, le=0.5)] = 0.05
    """The share that is held out. Give all adapters the same `share` and `seed`."""
    limit: PositiveInt = 1000
    """The share is lowered until it gives about this many concepts, triples or documents."""
    seed: int = 0
    """Another value gives another split: tune on one, and report on another."""

    def choose(
        self, keys: pa.ChunkedArray, among: int, at_least_one: bool = False
    ) -> NDArray[np.bool_]:
        """Returns whether each key is held out, where there are `among` such keys in all.

        What is held out of many is also held out of fewer. No key depends on another, so any task
        can decide for its own.
        """
        draws = hashes(keys, salt=f"{self.seed}:") / HASHES
        held = draws < min(self.share, self.limit / max(among, 1))
        return held | (draws == draws.min(initial=1)) if at_least_one else held

    def may_choose(self, keys: pa.ChunkedArray) -> NDArray[np.bool_]:
        """Returns whether any stage with this share and seed could hold each key out."""
        return self.choose(keys, among=1)


@dataclass(frozen=True)
class Partition:
    """All that a stage's sources say about one range of their ids."""

    tables: Tables
    """The tables that the objective `reads`. Their ids start with their namespace."""
    concepts: Concepts
    """The concepts of all partitions."""
    sizes: dict[str, int]
    """The number of each table's rows in all partitions."""
    is_whole: bool
    """Whether this is the only partition."""


@dataclass(frozen=True)
class Examples:
    """One row for each example. The objective chooses the columns. Equal rows are kept once."""

    train: pa.Table
    held_out: pa.Table
    tally: Tally = field(default_factory=Tally)
    """The count of the sources' rows that gave no example, by reason."""


class Draw(NamedTuple):
    """The examples that a step reads."""

    batch_index: int
    """The number of batches of the stage's own examples that come before this step."""
    teacher: int | None = None
    """The index of the adapter whose examples the step replays instead, if any."""


class Update(NamedTuple):
    """The way in which a step changes the weights."""

    lr: float
    optimizer: Literal["adamw", "sgd"]
    number: int
    """The number of steps that this optimizer has made before."""


class Replay(NamedTuple):
    """The way in which consolidation trains the fusion on one adapter's examples."""

    examples: int
    """The most examples of the adapter to draw on."""
    batch_size: int
    distillation: Callable[[Tensor, Tensor], Tensor] | None
    """The loss between the hidden states of the fusion and of the adapter alone, on plain texts.
    Without it, the fusion trains on the adapter's own batches and loss."""


class Objective(Training, Versioned):
    """A stage's recipe keys, its examples and batches, its `loss`, and its held-out metric.

    The methods are in the order in which they run. The abstract ones are all that a new objective
    has to write.
    """

    table: ClassVar[str]
    """The sources' table that it learns from."""
    metric: ClassVar[str]
    """The name of its held-out score: a loss if it ends in `_loss`, and otherwise a fraction."""
    loss_keys: ClassVar[frozenset[str]] = frozenset()
    """The keys, among those that it adds, that `examples` and `lookup` never read."""
    fingerprint_extra: ClassVar[dict[str, str]] = {}
    """What its fingerprints hold beside its keys, where another objective may have the same."""
    texts_per_example: ClassVar[int] = 1
    neighbours: ClassVar[int] = 1
    """The number of examples that are stored in a row and also go into a batch together."""
    trains_backbone: ClassVar[bool] = False
    starts_as_the_backbone: ClassVar[bool] = False
    """Whether its new adapter adds nothing at first, where the library's adds a little noise."""
    uses_stated_pooling: ClassVar[bool] = False
    """Whether `for_backbone` reads the backbone's pooling, which may take a request to the hub."""

    sources: list[str] | None = None
    """The sources that the stage learns from. By default, all that have its table."""
    held_out: Holdout = Holdout()
    """The examples that the stage is scored on."""

    # Planning, in the driver.

    @classmethod
    def example_keys(cls) -> set[str]:
        """Returns the keys that `examples` may read. Changing another does not rebuild them."""
        return set(cls.model_fields) - {"sources", *Training.model_fields, *cls.loss_keys}

    def learning_keys(self) -> set[str]:
        """Returns the keys that decide what is learned from those examples."""
        unused = {"sources", "knowledge", "epochs" if self.steps else "steps"}
        return set(type(self).model_fields) - unused - set(Execution.model_fields)

    @property
    def extra_datasets(self) -> dict[str, "Objective"]:
        """The other kinds of example in its batches, each by the key that lists their sources."""
        return {}

    def check_backbone(self, backbone: Backbone) -> None:
        """Raises an `InputError` for a backbone that it cannot train."""

    def for_backbone(self, backbone: Backbone) -> Self:
        """Returns a copy with the keys filled in whose defaults depend on the backbone."""
        return self

    @property
    def sources_key(self) -> str:
        """The recipe key that lists its sources."""
        return type(self).model_fields["sources"].alias or "sources"

    @property
    def accepts(self) -> tuple[str, ...]:
        """The tables of which each of its sources must have one."""
        return (self.table,)

    @property
    def reads(self) -> tuple[str, ...]:
        """The tables that a `Partition` holds."""
        return self.accepts

    @property
    def reads_names(self) -> bool:
        return self.table != "documents"

    @property
    def vector_pooling(self) -> Pooling | None:
        """The pooling that it trains, if it states one."""
        return None

    @property
    def examples_per_step(self) -> int:
        """The number of its own examples in a batch. Further datasets fill the rest."""
        return self.batch_size

    @property
    def fewest_examples(self) -> int:
        """The smallest training set that it can learn from."""
        return self.examples_per_step

    @property
    def bytes_per_concept(self) -> int:
        """The size of a concept's examples, if they outgrow its rows. Partitions shrink by it."""
        return 0

    # Building the examples, in Ray tasks.

    @abstractmethod
    def examples(self, partition: Partition) -> Examples:
        """Makes the examples of one partition."""

    def hold_out(self, keys: pa.ChunkedArray, partition: Partition, table: str) -> np.ndarray:
        """Returns which of `keys` are held out, where each row of `table` has such a key."""
        return self.held_out.choose(keys, partition.sizes[table], at_least_one=partition.is_whole)

    def order_keys(self, train: pa.Table, partition: Partition) -> Integers:
        """Returns the keys in whose order the examples are stored. Only equal rows share one."""
        return row_hashes(train)

    def lookup(self, concepts: Concepts, train: Iterator[pa.Table], held_out: pa.Table) -> Tables:
        """Builds, once, the tables that any batch may need, such as names for negatives."""
        return {}

    def new_tokens(self, lookup: Tables) -> dict[str, str]:
        """Returns the tokens that a further dataset adds to the backbone, by their words."""
        return {}

    # Making the batches, in Ray Data.

    def draw_at(self, step: int, adapters: int) -> Draw:
        """Returns what a step reads. Like `update_at`, it follows from the step's number alone."""
        return Draw(step)

    def replay_of(self, adapter: "Objective") -> Replay:
        """Returns how it replays an adapter. Only a stage whose draws name a teacher needs it."""
        raise NotImplementedError

    @abstractmethod
    def texts(self, examples: pa.Table, lookup: Tables) -> list[str]:
        """Returns what the examples say, with nothing masked or false. Distillation reads these."""

    @abstractmethod
    def encode(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Batch:
        """Makes a step's batch, with equally many texts for each example. Only `rng` is random."""

    def mix(self, *batches: Batch) -> Batch:
        """Makes a step's batch from that of each dataset."""
        [batch] = batches
        return batch

    def encode_held_out(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer
    ) -> list[Batch]:
        """Makes the batches for `score`. They are the same at each call, so that scores compare."""
        rng = np.random.default_rng(0)
        slices = self.held_out_slices(examples, self.texts_per_example)
        return [self.encode(part, lookup, tokenizer, rng) for part in slices]

    def held_out_slices(self, examples: pa.Table, texts_per_example: int) -> list[pa.Table]:
        """Cuts the examples into slices that are small enough to be a held-out batch."""
        size = max(1, HELD_OUT_TOKENS // (self.max_length * texts_per_example))
        return [examples.slice(start, size) for start in range(0, len(examples), size)]

    # Training, in the workers.

    @property
    @abstractmethod
    def loss(self) -> Loss:
        """Its loss, made from its keys."""

    @property
    def accumulates(self) -> bool:
        return not self.loss.in_batch_negatives

    @property
    def learns_fusion(self) -> bool:
        """Whether the stage trains the fusion's weights."""
        return False

    def update_at(self, step: int, steps: int) -> Update:
        return Update(self.lr_at(step, steps), "adamw", step)

    @abstractmethod
    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        """Returns the held-out `metric`."""

    def scores(self, forward: Forward, head: nn.Module, *datasets: list[Batch]) -> dict[str, float]:
        """Returns all of its held-out metrics, from the batches of each dataset."""
        return {self.metric: self.score(forward, head, datasets[0])}
