"""Lays out a run's folder, and defines the records that describe the run as a whole."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import yaml
from pydantic import BaseModel, Field

from keblm_ray.errors import GIVEN_COPY
from keblm_ray.runs.stage import Stage, StageSummary
from keblm_ray.sources.reading.locating import pinned
from keblm_ray.store import Location, Record
from keblm_ray.store.lease import reserve_folder

if TYPE_CHECKING:
    from keblm_ray.runs.metadata import RunMetadata
    from keblm_ray.runs.recipe import Recipe

FOLDERS = (
    *("model", "model.next", "earlier-models", "parsed", "tables", "examples"),
    *("stages", "backbones", "starts", "trackers", "drivers", ".check"),
)
FILES = ("recipe.yaml", "summary.json", "status.json", "overview.json", "report.html", "run.log")
ENTRIES = (*FILES, *FOLDERS, "downstream", "task-scores", "marked.html")


class Summary(Record):
    """Holds the content of `summary.json`."""

    stages: dict[str, StageSummary]


class SourceOverview(BaseModel):
    format: str
    file: str
    """It is only the last part of the source's path."""
    files: int
    records: int
    rows: dict[str, int]
    dropped: dict[str, int]
    suspicious: list[str] = Field([])
    """Sound sources, read with the right keys, would not give these reasons for dropping rows."""
    doubts: dict[str, int] = Field({})
    """Counts the entries that were kept though they may be misread, for each reason."""
    skipped_files: int


class ExamplesOverview(BaseModel):
    sources: list[str]
    train: int
    held_out: int
    dropped: dict[str, int]
    suspicious: list[str] = Field([])


class Overview(Record):
    """Says what a run is made of, for a reader who has neither its sources nor Ray."""

    backbone: str
    start: str = ""
    """Says which stages start from an earlier model's weights, if any do."""
    stages: dict[str, str]
    """Holds the fingerprint of each stage, in order. The last stage makes the model."""
    sources: dict[str, SourceOverview] = Field({})
    """Only the sources that have been read so far are here."""
    examples: dict[str, ExamplesOverview] = Field({})
    tasks: list[str] = Field([])
    source_changes: list[str] = Field([])
    """Says which sources had other files at the run's end than those that it trained on."""


class Marked(Record):
    """Counts what is on the page of marked documents, and names the model that marked them."""

    model: str
    documents: int
    spans: int


class RunFolder:
    """Says where a run stores each of its results."""

    def __init__(self, root: Location, prepared: Location | None = None) -> None:
        """`prepared` is another run, whose tables and examples this one reads."""
        self.root, self._prepared = root, prepared
        self.mark = root / "run.json"
        self.recipe = root / "recipe.yaml"
        self.model = root / "model"
        self.log = root / "run.log"
        self.report = root / "report.html"
        self.overview = root / "overview.json"
        self.checks = root / ".check"
        self.downstream = root / "downstream"
        self.task_scores = root / "task-scores/comparison.json"
        self.answers = root / "task-scores/answers"
        self.marked, self.marked_page = root / "task-scores/marked.json", root / "marked.html"
        # Each of these has a folder for each fingerprint.
        self.parsed = (prepared or root) / "parsed"
        self.tables = (prepared or root) / "tables"
        self.examples = (prepared or root) / "examples"
        self.stages = root / "stages"
        self.backbones = root / "backbones"
        self.starts = root / "starts"
        self.earlier_models = root / "earlier-models"

    @property
    def is_run(self) -> bool:
        return self.mark.exists()

    def as_private_as(self, originals: Iterable[Location]) -> "RunFolder":
        """Returns this run, where new files are no more readable than any of `originals`."""
        return RunFolder(self.root.as_private_as(originals), self._prepared)

    def holds(self, file: Location) -> bool:
        """Returns whether the file lies in a folder that the run writes to, and is no input."""
        if GIVEN_COPY.search(file.path):
            return False
        return str(file).startswith(tuple(f"{self.root / folder}/" for folder in FOLDERS))

    def stage(self, name: str, fingerprint: str) -> Location:
        return self.stages / name / fingerprint

    def excluded_names(self, model: str) -> Location:
        return self.root / f"task-scores/excluded/{model}.json"

    def metadata(self) -> "RunMetadata":
        from keblm_ray.runs.metadata import RunMetadata  # It imports the objectives, and so torch.

        return RunMetadata.at(self.mark)

    def open(self, metadata: "RunMetadata") -> None:
        """Marks the folder as a run's, unless the run would overwrite a file of the user's."""
        reserve_folder(self.mark, metadata, ENTRIES, "a run")

    def write_recipe(self, recipe: "Recipe") -> None:
        """Writes no address's secrets. A checksum then finds its file in the cache."""
        sources = {name: pinned(source) for name, source in recipe.sources.items()}
        recipe = recipe.model_copy(update={"sources": sources})
        fields = recipe.model_dump(mode="json", exclude=recipe.other_keys)
        text = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)
        self.recipe.write_bytes(text.encode())

    def write_summary(self, stages: tuple[Stage, ...]) -> None:
        summary = Summary(stages={stage.name: stage.result() for stage in stages if stage.is_done})
        summary.write(self.root / "summary.json")
