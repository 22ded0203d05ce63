"""One stage of a run: all that its data tasks and its workers need to know, and what they store."""

from dataclasses import dataclass

from pydantic import BaseModel

from keblm_ray.model.backbone import Backbone
from keblm_ray.objectives.base import Objective
from keblm_ray.record import Record
from keblm_ray.storage import Location

Scores = dict[str, float]


class Figures(BaseModel):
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


class StageResult(Figures, Record):
    @staticmethod
    def file(folder: Location) -> Location:
        return folder / "result.json"


class Mixture(Record):
    """The mean weights that a consolidated fusion gives its adapters."""

    adapters: list[str]
    weights: dict[str, list[list[float]]]
    """On the held-out texts of each stage, by layer and adapter."""

    @staticmethod
    def file(folder: Location) -> Location:
        return folder / "mixture.json"


class Progress(Record):
    """How far a stage has come. A checkpoint holds one too."""

    started: float
    step: int = 0
    examples: int = 0
    tokens: int = 0
    seconds: float = 0
    """Spent on these steps, without start-up or the time between restarts."""
    seconds_waited: float = 0
    """Of those, how many the average worker waited for its batches."""
    loss: float | None = None
    """The mean since the last report."""
    tokens_per_second: float | None = None
    """Since the last report."""
    device: str | None = None

    @property
    def data_wait(self) -> float:
        return self.seconds_waited / self.seconds if self.seconds else 0


@dataclass(frozen=True)
class Stage:
    name: str
    objective: Objective
    backbone: Backbone
    seed: int
    reduction_factor: int
    fingerprint: str
    examples: Location
    """The folder of its prepared examples."""
    folder: Location
    """Named by the fingerprint, so that other settings never resume or replace what is in it."""
    adapters: tuple["Stage", ...] = ()
    """For consolidation, the stages whose adapters it fuses."""
    knowledge: "Stage | None" = None
    """For joint pretraining, what gives each batch its triples. It never trains by itself."""

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    @property
    def feeds(self) -> tuple["Stage", ...]:
        """Those whose examples make up its batches."""
        return (self, self.knowledge) if self.knowledge else (self,)

    @property
    def weights(self) -> Location:
        """The trained adapter, fusion or whole model, as its library saves it."""
        return self.folder / "weights"

    @property
    def head_file(self) -> Location:
        """There only if the head trained."""
        return self.folder / "head.safetensors"

    @property
    def checkpoint_file(self) -> Location:
        return self.folder / "checkpoint.safetensors"

    @property
    def progress_file(self) -> Location:
        return self.folder / "progress.json"

    @property
    def pause_file(self) -> Location:
        """The driver's request to stop at a checkpoint."""
        return self.folder / "pause"

    @property
    def result_file(self) -> Location:
        return StageResult.file(self.folder)

    @property
    def is_done(self) -> bool:
        return self.result_file.exists()

    def result(self) -> StageResult:
        return StageResult.read(self.result_file)

    def metric_key(self, adapter: "Stage") -> str:
        """What consolidation calls an adapter's metric. A shared one gets the adapter's name."""
        metric = adapter.objective.metric
        shared = sum(other.objective.metric == metric for other in self.adapters) > 1
        return f"{metric}/{adapter.name}" if shared else metric
