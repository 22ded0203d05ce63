"""Defines `Objective`, which is all that the rest of the package knows of one, and its inputs."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from keblm_ray.config.settings import Settings, Versioned
from keblm_ray.config.training import Execution, Training
from keblm_ray.model.backbone import Backbone, Pooling
from keblm_ray.model.batch import Batch, Forward, Integers
from keblm_ray.model.pooling import BARE, SentenceModules
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.losses import Loss
from keblm_ray.sources.dictionaries import Names
from keblm_ray.sources.tables import Tables, Tally
from keblm_ray.store.hashing import HASHES, hashes, row_hashes

HELD_OUT_TOKENS = 16_384
"""A held-out batch stays under this even if all its texts have `max_length` tokens."""
FEWEST_TEXTS = 32
"""Fewer would not fill a batch of consolidation."""


class Holdout(Settings):
    """Chooses the held-out examples by a hash, so that file order and cluster size play no part."""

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
class Concepts:
    """Holds all of a stage's concepts, in Arrow tables that the tasks on a machine can share.

    Concepts with the same types and name are one node, since the model sees only the words. OMIM
    and Orphanet list many diseases twice, and one's true triple is no negative for the other.
    """

    ids: pa.Table
    """A row has an id's hash in `key`, ascending, and its concept's `name`, `types` and `node`."""
    nodes: pa.Table
    """A row has a `name`, and the range `start`, `stop` of the nodes with the same types."""
    index: Tables = field(default_factory=dict)
    """Holds what the objective's `index_names` has made."""

    @classmethod
    def of(cls, concepts: pa.Table) -> "Concepts":
        """Indexes a `concepts` table. Where an id is listed twice, its first row counts."""
        keys, first = np.unique(hashes(concepts["concept_id"]), return_index=True)
        concepts = concepts.take(first).combine_chunks()
        types = pc.binary_join(concepts["types"], "|")
        namespace = pc.list_element(pc.split_pattern(concepts["concept_id"], "/", max_splits=1), 0)
        kinds = pc.if_else(pc.equal(types, ""), namespace, types)
        kind = pc.rank(kinds, tiebreaker="dense").to_numpy().astype(np.int64)
        name = pc.rank(pc.utf8_lower(concepts["name"]), tiebreaker="dense").to_numpy()

        kind_and_name = kind << 32 | name.astype(np.int64)
        _, first, node = np.unique(kind_and_name, return_index=True, return_inverse=True)
        nodes = {
            "name": concepts["name"].take(first),
            "start": np.searchsorted(kind[first], kind[first], "left"),
            "stop": np.searchsorted(kind[first], kind[first], "right"),
        }
        ids = {"key": keys, "name": concepts["name"], "types": concepts["types"], "node": node}
        return cls(pa.table(ids), pa.table(nodes))

    def find(self, ids: pa.ChunkedArray) -> pa.Table:
        """Returns a row for each of `ids`, which is all nulls where there is no such concept."""
        keys, wanted = self.ids["key"].to_numpy(), hashes(ids)
        rows = np.searchsorted(keys, wanted)
        is_there = rows < len(keys)
        is_there[is_there] = keys[rows[is_there]] == wanted[is_there]
        return self.ids.take(pa.array(rows, mask=~is_there))


@dataclass(frozen=True)
class Partition:
    """Holds all that a stage's sources say about one range of their ids."""

    tables: Tables
    """These are the tables that the objective `reads`. Their ids start with their namespace."""
    concepts: Concepts
    """It covers all partitions, as `sizes` does, which counts each table's rows."""
    sizes: dict[str, int]
    is_whole: bool
    """It is true if there is no other partition."""


@dataclass(frozen=True)
class Examples:
    """Has a row for each example, with any columns. Equal rows are kept once."""

    train: pa.Table
    held_out: pa.Table
    tally: Tally = field(default_factory=Tally)
    """It counts the sources' rows that gave no example, by reason."""


class Draw(NamedTuple):
    """Says which examples a step reads."""

    batch_index: int
    """So many batches of the stage's own examples come before this step."""
    teacher: int | None = None
    """A replay step reads the examples of the adapter with this index instead."""


class Update(NamedTuple):
    """Says how a step changes the weights."""

    lr: float
    optimizer: Literal["adamw", "sgd"]
    number: int
    """This optimizer has made so many steps before."""


class Replay(NamedTuple):
    """Says how consolidation trains the fusion on up to so many `examples` of one adapter."""

    examples: int
    batch_size: int
    distillation: Callable[[Tensor, Tensor], Tensor] | None
    """This loss compares the hidden states of the fusion and of the adapter alone, on plain texts.
    Without it, the fusion trains on the adapter's own batches and loss."""


class Objective(Training, Versioned):
    """Defines a stage: its recipe keys, its examples and batches, its loss and its held-out metric.

    A new objective writes only the first part: `table`, `metric` and five methods.
    """

    sources: list[str] | None = None
    """The sources that the stage learns from. By default, all that have its table."""
    held_out: Holdout = Holdout()
    """The examples that the stage is scored on."""

    # 1. Every objective defines these. The methods run in this order.

    table: ClassVar[str]
    """It learns from this table of the sources."""
    metric: ClassVar[str]
    """Its held-out score has this name. That is a loss if it ends in `_loss`, else a fraction."""

    @abstractmethod
    def examples(self, partition: Partition) -> Examples:
        """Makes the examples of one partition, in a Ray task."""

    @abstractmethod
    def texts(self, examples: pa.Table, lookup: Tables) -> list[str]:
        """Returns what the examples say, with nothing masked or false. Distillation reads these."""

    @abstractmethod
    def encode(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Batch:
        """Makes a step's batch, with equally many texts for each example. Only `rng` is random."""

    @property
    @abstractmethod
    def loss(self) -> Loss:
        """Returns the loss that the workers train on."""

    @abstractmethod
    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        """Returns the held-out `metric`."""

    # 2. An objective may change these.

    loss_keys: ClassVar[frozenset[str]] = frozenset()
    """Changing one of these keys trains the stage again, but does not rebuild its examples."""
    fingerprint_extra: ClassVar[dict[str, str]] = {}
    """This sets its fingerprints apart from those of another objective with the same keys."""
    stand_ins: ClassVar[tuple[str, ...]] = ()
    """It reads these tables too, if its own `table` has under `FEWEST_TEXTS` distinct texts."""
    texts_per_example: ClassVar[int] = 1
    neighbours: ClassVar[int] = 1
    """So many examples that are stored in a row also go into a batch together."""
    starts_as_the_backbone: ClassVar[bool] = False
    """If set, its new adapter adds nothing at first, where the library's adds a little noise."""
    uses_stated_pooling: ClassVar[bool] = False
    """If set, `for_backbone` gets a sentence encoder's pooling, in a run of any format."""

    def for_backbone(self, backbone: Backbone) -> Self:
        """Fills in the defaults that depend on the backbone, or refuses it with an `InputError`."""
        return self

    @property
    def accepts(self) -> tuple[str, ...]:
        """Returns the tables of which each of its sources must have one."""
        return (self.table,)

    @property
    def reads(self) -> tuple[str, ...]:
        """Returns the tables that a `Partition` holds, beside any `stand_ins`."""
        return self.accepts

    @property
    def modules(self) -> SentenceModules:
        """Returns what makes one vector of each text's rows in a batch."""
        return BARE["mean"]

    @property
    def vector_pooling(self) -> Pooling | None:
        """Returns the pooling that it trains, if it states one."""
        return None

    @property
    def fewest_examples(self) -> int:
        """Returns how many examples it needs. A batch that is larger repeats some of them."""
        is_raised = self.batch_size > self.default_batch_size
        return self.examples_per_step if is_raised else 1

    @property
    def bytes_per_concept(self) -> int:
        """Sizes a concept's examples, if they outgrow its rows. Partitions shrink accordingly."""
        return 0

    def order_keys(self, train: pa.Table, partition: Partition) -> Integers:
        """Returns the keys in whose order the examples are stored. Only equal rows share one."""
        return row_hashes(train)

    def lookup(self, concepts: Concepts, train: Iterator[pa.Table], held_out: pa.Table) -> Tables:
        """Builds, once, the tables that any batch may need, such as names for negatives."""
        return {}

    def encode_held_out(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer
    ) -> list[Batch]:
        """Makes the batches for `score`. They are the same at each call, so that scores compare."""
        rng = np.random.default_rng(0)
        slices = self.held_out_slices(examples, self.texts_per_example)
        return [self.encode(part, lookup, tokenizer, rng) for part in slices]

    # 3. Only joint pretraining changes these, as it trains the backbone on two datasets.

    trains_backbone: ClassVar[bool] = False

    @property
    def extra_datasets(self) -> dict[str, "Objective"]:
        """Returns the other kinds of example in its batches, by the key that lists the sources."""
        return {}

    @property
    def examples_per_step(self) -> int:
        """Counts its own examples in a batch. The extra datasets fill the rest."""
        return self.batch_size

    def new_tokens(self, lookup: Tables) -> dict[str, str]:
        """Returns the tokens that an extra dataset adds to the backbone, by their words."""
        return {}

    def mix(self, *batches: Batch) -> Batch:
        """Makes a step's batch from that of each dataset."""
        [batch] = batches
        return batch

    def update_at(self, step: int, steps: int) -> Update:
        return Update(self.lr_at(step, steps), "adamw", step)

    def scores(self, forward: Forward, head: nn.Module, *datasets: list[Batch]) -> dict[str, float]:
        """Returns all of its held-out metrics, from the batches of each dataset."""
        return {self.metric: self.score(forward, head, datasets[0])}

    # 4. Only consolidation changes these, as it replays the adapters.

    @property
    def learns_fusion(self) -> bool:
        return False

    def draw_at(self, step: int, adapters: int) -> Draw:
        """Returns what a step reads. Like `update_at`, it follows from the step's number alone."""
        return Draw(step)

    def replay_of(self, adapter: "Objective") -> Replay:
        raise NotImplementedError

    # 5. Only the objective that finds mentions changes these.

    finds_mentions: ClassVar[bool] = False
    """If set, its sources give both names and documents, and its adapter and head tag texts.
    That adapter is not fused."""

    def index_names(self, names: Names) -> Tables:
        """Builds, once and from all its sources' names, the tables that every partition needs."""
        raise NotImplementedError

    # 6. These follow from the rest.

    def hold_out(self, keys: pa.ChunkedArray, partition: Partition, table: str) -> np.ndarray:
        """Returns which of `keys` are held out, where each row of `table` has such a key."""
        return self.held_out.choose(keys, partition.sizes[table], at_least_one=partition.is_whole)

    def held_out_slices(self, examples: pa.Table, texts_per_example: int) -> list[pa.Table]:
        """Cuts the examples into slices that are small enough to be a held-out batch."""
        size = max(1, HELD_OUT_TOKENS // (self.max_length * texts_per_example))
        return [examples.slice(start, size) for start in range(0, len(examples), size)]

    @classmethod
    def example_keys(cls) -> set[str]:
        """Returns the keys that `examples` may read. Changing another does not rebuild them."""
        return set(cls.model_fields) - {"sources", *Training.model_fields, *cls.loss_keys}

    def learning_keys(self) -> set[str]:
        """Returns the keys that decide what is learned from those examples."""
        unused = {"sources", "knowledge", "epochs" if self.steps else "steps"}
        return set(type(self).model_fields) - unused - set(Execution.model_fields)

    @property
    def sources_key(self) -> str:
        """Returns the recipe key that lists its sources."""
        return type(self).model_fields["sources"].alias or "sources"

    @property
    def reads_names(self) -> bool:
        return self.table != "documents" or self.finds_mentions

    @property
    def accumulates(self) -> bool:
        return not self.loss.in_batch_negatives
