"""Where a run keeps what."""

import yaml

from keblm_ray.runs.origin import Origin
from keblm_ray.runs.recipe import Recipe
from keblm_ray.runs.stage import Stage, StageSummary
from keblm_ray.store import Location, Record
from keblm_ray.store.claim import take_folder

FOLDERS = (
    *("model", "model.next", "parsed", "tables", "examples"),
    *("stages", "backbones", "drivers", ".check"),
)
FILES = ("recipe.yaml", "summary.json", "status.json", "overview.json", "report.html", "run.log")
ENTRIES = (*FILES, *FOLDERS, "downstream", "task-scores")


class Summary(Record):
    stages: dict[str, StageSummary]


class RunFolder:
    def __init__(self, root: Location, prepared: Location | None = None) -> None:
        """`prepared` is another run, whose tables and examples this one reads."""
        self.root = root
        self.mark = root / "run.json"
        self.model = root / "model"
        self.log = root / "run.log"
        self.report = root / "report.html"
        self.overview = root / "overview.json"
        self.checks = root / ".check"
        self.downstream = root / "downstream"
        self.task_scores = root / "task-scores/comparison.json"
        self.answers = root / "task-scores/answers"
        # Each of these has a folder for each fingerprint.
        self.parsed = (prepared or root) / "parsed"
        self.tables = (prepared or root) / "tables"
        self.examples = (prepared or root) / "examples"
        self.backbones = root / "backbones"

    @property
    def is_run(self) -> bool:
        return self.mark.exists()

    def holds(self, file: Location) -> bool:
        return str(file).startswith(tuple(f"{self.root / folder}/" for folder in FOLDERS))

    def stage(self, name: str, fingerprint: str) -> Location:
        return self.root / "stages" / name / fingerprint

    def excluded_names(self, model: str) -> Location:
        return self.root / f"task-scores/excluded/{model}.json"

    def origin(self) -> Origin:
        return Origin.at(self.mark)

    def open(self, origin: Origin) -> None:
        take_folder(self.mark, origin, ENTRIES, "a run")

    def write_recipe(self, recipe: Recipe) -> None:
        fields = recipe.model_dump(mode="json", exclude=recipe.other_keys)
        text = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)
        (self.root / "recipe.yaml").write_bytes(text.encode())

    def write_summary(self, stages: tuple[Stage, ...]) -> None:
        summary = Summary(stages={stage.name: stage.result() for stage in stages if stage.is_done})
        summary.write(self.root / "summary.json")
