"""Where a run keeps what."""

from dataclasses import dataclass

import yaml

from keblm_ray.claim import mark_as_ours
from keblm_ray.recipe import Recipe
from keblm_ray.record import Record
from keblm_ray.stage import Figures, Stage
from keblm_ray.storage import Location

FOLDERS = ("model", "model.next", "parsed", "tables", "examples", "stages", "backbones", "drivers")
FILES = ("recipe.yaml", "summary.json", "status.json", "overview.json", "report.html", "run.log")
ENTRIES = (*FILES, *FOLDERS, "downstream")


class Summary(Record):
    stages: dict[str, Figures]


@dataclass(frozen=True)
class RunFolder:
    root: Location
    prepared: Location | None = None
    """Another run, whose tables and examples this one reads."""

    @property
    def model(self) -> Location:
        return self.root / "model"

    @property
    def log(self) -> Location:
        return self.root / "run.log"

    @property
    def report(self) -> Location:
        return self.root / "report.html"

    @property
    def overview(self) -> Location:
        return self.root / "overview.json"

    @property
    def downstream(self) -> Location:
        return self.root / "downstream"

    @property
    def mark(self) -> Location:
        return self.root / "run.json"

    @property
    def is_run(self) -> bool:
        return self.mark.exists()

    def holds(self, file: Location) -> bool:
        return str(file).startswith(tuple(f"{self.root / folder}/" for folder in FOLDERS))

    def parsed(self, fingerprint: str) -> Location:
        return (self.prepared or self.root) / "parsed" / fingerprint

    def tables(self, fingerprint: str) -> Location:
        return (self.prepared or self.root) / "tables" / fingerprint

    def examples(self, fingerprint: str) -> Location:
        return (self.prepared or self.root) / "examples" / fingerprint

    def backbone(self, fingerprint: str) -> Location:
        return self.root / "backbones" / fingerprint

    def stage(self, name: str, fingerprint: str) -> Location:
        return self.root / "stages" / name / fingerprint

    def open(self) -> None:
        mark_as_ours(self.mark, ENTRIES, "a run")

    def write_recipe(self, recipe: Recipe) -> None:
        fields = recipe.model_dump(mode="json", exclude=recipe.other_keys)
        text = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)
        (self.root / "recipe.yaml").write_bytes(text.encode())

    def write_summary(self, stages: tuple[Stage, ...], patient: bool = True) -> None:
        summary = Summary(stages={stage.name: stage.result() for stage in stages if stage.is_done})
        summary.write(self.root / "summary.json", patient)
