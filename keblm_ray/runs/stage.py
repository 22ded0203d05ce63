"""One stage of a run: all that its data tasks and its workers need to know, and what they store."""

import time
from dataclasses import dataclass, field, replace
from typing import Self

from pydantic import BaseModel, Field

from keblm_ray.errors import DamageError
from keblm_ray.model.backbone import Backbone, Pooling
from keblm_ray.objectives.base import Objective
from keblm_ray.runs.examples import ExampleStore
from keblm_ray.store import Location, Record, in_folder
from keblm_ray.store.record import Checksums, checksums_of

Scores = dict[str, float]
RESULT, MIXTURE = "result.json", "mixture.json"


class StageSummary(BaseModel):
    """What `summary.json` says about a finished stage."""

    started: float
    """The Unix time of the first training step, across restarts."""
    finished: float
    steps: int
    examples: int
    tokens: int
    tokens_per_second: float
    data_wait: float
    """The share of the training time in which a worker waited for its batch."""
    before: Scores
    after: Scores


class StageResult(StageSummary, Record):
    """The content of a finished stage's `result.json`."""

    checksums: Checksums = Field({})
    """The checksums of the files that the stage trained."""

    @classmethod
    def of(cls, progress: "Progress", before: Scores, after: Scores) -> Self:
        return cls(
            **progress.model_dump(include={"started", "examples", "tokens"}),
            finished=time.time(),
            steps=progress.step,
            tokens_per_second=progress.tokens / progress.seconds,
            data_wait=progress.data_wait,
            before=before,
            after=after,
        )


class Timing(Record):
    """What a check has found out about a stage."""

    device: str
    tokens_per_second: float
    peak_bytes: int
    """The most memory that a worker needed: on its GPU, or else in its process."""
    notes: list[str]


class Mixture(Record):
    """The mean weights that a consolidated fusion gives its adapters."""

    adapters: list[str]
    weights: dict[str, list[list[float]]]
    """The weights on the held-out texts of each stage, by layer and adapter."""

    @property
    def is_plain_mean(self) -> bool:
        shares = [x for layers in self.weights.values() for layer in layers for x in layer]
        return len(self.adapters) > 1 and max(shares) - min(shares) < 1e-6


class Progress(Record):
    """How far a stage has come. A checkpoint holds one too."""

    started: float
    step: int = 0
    examples: int = 0
    tokens: int = 0
    seconds: float = 0
    """The time spent on these steps, without start-up or the time between restarts."""
    seconds_waited: float = 0
    """The part of that time in which the average worker waited for its batches."""
    loss: float | None = None
    """The mean loss since the last report."""
    tokens_per_second: float | None = None
    """The throughput since the last report."""
    device: str | None = None
    notes: list[str] = Field([])
    """Sentences for the user on how the workers have fitted the stage to their devices."""

    @property
    def data_wait(self) -> float:
        return self.seconds_waited / self.seconds if self.seconds else 0


@dataclass(frozen=True)
class StageDataset:
    """A set of examples, and the objective that makes them into batches."""

    name: str
    """The stage's name, or for a further dataset its recipe key, such as `joint.knowledge`."""
    objective: Objective = field(hash=False)
    store: ExampleStore


@dataclass(frozen=True)
class Stage:
    """Something that trains: an adapter, the fusion, or the whole backbone."""

    name: str
    datasets: tuple[StageDataset, ...]
    """The datasets that its batches are made of. The first is that of the stage's objective."""
    backbone: Backbone
    seed: int
    reduction_factor: int
    folder: Location
    """Its name is the fingerprint, so other settings never resume or replace what is in it."""
    adapters: tuple["Stage", ...] = ()
    """The stages whose adapters a consolidation fuses."""
    is_check: bool = False
    """Whether its workers only time a few steps."""

    weights = in_folder("weights")
    """The trained adapter, fusion or whole model, as its library saves it."""
    head_file = in_folder("head.safetensors")
    """This file exists only if the head trained."""
    checkpoint_file = in_folder("checkpoint.safetensors")
    progress_file = in_folder("progress.json")
    pause_file = in_folder("pause")
    """The driver's request to stop at a checkpoint."""
    timing_file = in_folder("timing.json")
    result_file = in_folder(RESULT)

    @property
    def objective(self) -> Objective:
        return self.datasets[0].objective

    @property
    def fingerprint(self) -> str:
        return self.folder.name

    @property
    def store(self) -> ExampleStore:
        """The examples that an epoch passes over."""
        return self.datasets[0].store

    @property
    def pooling(self) -> Pooling:
        """The pooling of its vectors. The papers' heads all read the first token."""
        stated = (stage.objective.vector_pooling for stage in (self, *self.adapters))
        return next(filter(None, stated), "first")

    @property
    def is_done(self) -> bool:
        return self.result_file.exists()

    @property
    def has_begun(self) -> bool:
        return self.is_done or self.checkpoint_file.exists()

    def with_settings(self, **settings: object) -> "Stage":
        """Returns a copy in the same folder, so a run may change only the keys of `Execution`."""
        first, *further = self.datasets
        objective = first.objective.model_copy(update=settings)
        return replace(self, datasets=(replace(first, objective=objective), *further))

    def result(self) -> StageResult:
        if result := StageResult.find_whole(self.result_file):
            return result
        raise DamageError(self.result_file, "Put it back, or delete it to train that stage again.")

    def finish(self, result: StageResult) -> None:
        """Marks the stage as done. Call it once the weights are stored."""
        trained = [name for name in self.folder.files() if name.startswith(("weights/", "head."))]
        checksums = checksums_of(self.folder, trained)
        result.model_copy(update={"checksums": checksums}).write(self.result_file)

    def metric_key(self, adapter: "Stage") -> str:
        """Returns consolidation's name for an adapter's metric. A shared one names the adapter."""
        metric = adapter.objective.metric
        shared = sum(other.objective.metric == metric for other in self.adapters) > 1
        return f"{metric}/{adapter.name}" if shared else metric
