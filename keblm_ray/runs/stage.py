"""Describes a stage to its data tasks and its workers, and defines what they store."""

import time
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel, Field

from keblm_ray.errors import DamageError
from keblm_ray.model.backbone import Backbone, Pooling
from keblm_ray.runs.examples import ExampleStore
from keblm_ray.store import Location, Record, in_folder
from keblm_ray.store.record import Checksums, checksums_of

if TYPE_CHECKING:
    from keblm_ray.objectives.base import Objective

Scores = dict[str, float]
RESULT, MIXTURE = "result.json", "mixture.json"


class StageSummary(BaseModel):
    """Holds what `summary.json` says about a finished stage."""

    started: float
    """The first training step, across restarts, was at this Unix time."""
    finished: float
    steps: int
    examples: int
    tokens: int
    tokens_per_second: float
    data_wait: float
    """A worker waited for its batches for this share of the training time."""
    before: Scores
    after: Scores


class StageResult(StageSummary, Record):
    """Holds the content of a finished stage's `result.json`."""

    checksums: Checksums = Field({})
    table_rows: dict[str, int] = Field({})
    """Keeps those of its `ExampleCounts`, since the examples may be deleted."""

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
    """Holds what a check has found out about a stage."""

    device: str
    tokens_per_second: float
    peak_bytes: int
    """A worker needed at most this memory: on its GPU, or else in its process."""
    notes: list[str]


class Mixture(Record):
    """Holds the mean weights that a consolidated fusion gives its adapters."""

    adapters: list[str]
    weights: dict[str, list[list[float]]]
    """They are measured on the held-out texts of each stage, by layer and adapter."""

    @property
    def is_plain_mean(self) -> bool:
        shares = [share for layers in self.weights.values() for layer in layers for share in layer]
        return len(self.adapters) > 1 and max(shares) - min(shares) < 1e-6


class Progress(Record):
    """Says how far a stage has come. A checkpoint holds one too."""

    started: float
    step: int = 0
    examples: int = 0
    tokens: int = 0
    seconds: float = 0
    """These steps took this long, without start-up or the time between restarts."""
    seconds_waited: float = 0
    """The average worker waited for its batches for this part of that time."""
    loss: float | None = None
    """The loss and the throughput are means since the last report."""
    tokens_per_second: float | None = None
    device: str | None = None
    is_int8: bool | None = None
    """The stage trains in 8 bits. It is None unless its keys have left that to the workers."""
    notes: list[str] = Field([])
    """These sentences tell the user how the workers have fitted the stage to their devices."""

    @property
    def data_wait(self) -> float:
        return self.seconds_waited / self.seconds if self.seconds else 0


@dataclass(frozen=True)
class StageDataset:
    """Pairs a set of examples with the objective that makes them into batches."""

    name: str
    """It is the stage's name, or a further dataset's recipe key, such as `joint.knowledge`."""
    objective: "Objective" = field(hash=False)
    store: ExampleStore
    earlier_rows: dict[str, int] = field(default_factory=dict, hash=False)
    """Holds the `table_rows` of the earlier stage whose weights this one starts from."""


@dataclass(frozen=True)
class StageStart:
    """Points to an earlier stage's weights, and to its head if that trained."""

    weights: Location
    head: Location | None
    fingerprint: str


@dataclass(frozen=True)
class Stage:
    """A stage trains an adapter, the fusion, or the whole backbone."""

    name: str
    datasets: tuple[StageDataset, ...]
    """Its batches are made of these datasets. The first is that of the stage's objective."""
    backbone: Backbone
    seed: int
    reduction_factor: int
    folder: Location
    """Its name is the fingerprint, so other settings never resume or replace what is in it."""
    adapters: tuple["Stage", ...] = ()
    """A consolidation fuses the adapters of these stages."""
    finder: "Stage | None" = None
    """Its model also has this stage's adapter, which finds mentions and is not fused."""
    start: StageStart | None = None
    """Without it, the stage starts from new weights."""
    is_check: bool = False
    """If so, its workers only time a few steps."""

    weights = in_folder("weights")
    """Holds the trained adapter, fusion or whole model, as its library saves it."""
    head_file = in_folder("head.safetensors")
    """This file exists only if the head trained."""
    checkpoint_file = in_folder("checkpoint.safetensors")
    progress_file = in_folder("progress.json")
    pause_file = in_folder("pause")
    """With this file, the driver asks the workers to stop at a checkpoint."""
    threads_file = in_folder("threads")
    """The driver writes a number there, once other stages have left cores to each worker."""
    timing_file = in_folder("timing.json")
    result_file = in_folder(RESULT)

    @property
    def objective(self) -> "Objective":
        return self.datasets[0].objective

    @property
    def fingerprint(self) -> str:
        return self.folder.name

    @property
    def store(self) -> ExampleStore:
        """Gives the examples that an epoch passes over."""
        return self.datasets[0].store

    @property
    def pooling(self) -> Pooling:
        """Gives the pooling of its vectors. The papers' heads all read the first token."""
        if self.objective.finds_mentions:  # Its model gives the backbone's own vectors.
            return self.backbone.stated_pooling or "first"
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
        checksums, rows = checksums_of(self.folder, trained), self.store.counts().table_rows
        result = result.model_copy(update={"checksums": checksums, "table_rows": rows})
        result.write(self.result_file)

    def metric_key(self, adapter: "Stage") -> str:
        """Returns consolidation's name for an adapter's metric. A shared one names the adapter."""
        metric = adapter.objective.metric
        shared = sum(other.objective.metric == metric for other in self.adapters) > 1
        return f"{metric}/{adapter.name}" if shared else metric


MEANINGS = {
    "description_loss": "The loss that it trained on, over descriptions that it never saw.",
    "document_loss": "The loss on masked words in documents that it never saw.",
    "mention_f1": "The F1 of the words in mentions, in unseen sentences with other names put in.",
    "pair_accuracy": "How often it knows whether two sentences belong together. Chance is 50%.",
    "relation_mrr": "The mean reciprocal rank of an unseen true triple among false ones.",
    "synonym_top1": "How often an unseen synonym is nearest to its concept's preferred name.",
    "triple_accuracy": "How often it knows whether an unseen triple is true. Chance is 50%.",
}


@dataclass(frozen=True)
class ScoreChange:
    """Holds one metric before and after a stage, formatted for a table."""

    metric: str
    before: str
    after: str
    change: str
    is_better: bool


def score_changes(summary: StageSummary) -> list[ScoreChange]:
    rows = []
    for metric, after in summary.after.items():
        before = summary.before[metric]
        change = f"{after - before:+.3f}" if is_loss(metric) else f"{100 * (after - before):+.1f}"
        is_better = after < before if is_loss(metric) else after > before
        shown = show(metric, before), show(metric, after)
        rows.append(ScoreChange(metric, *shown, change, is_better))
    return rows


def show(metric: str, value: float) -> str:
    return f"{value:.3f}" if is_loss(metric) else f"{value:.1%}"


def meaning(metric: str) -> str:
    return MEANINGS.get(metric.partition("/")[0], "")


def is_loss(metric: str) -> bool:
    return metric.partition("/")[0].endswith("_loss")
