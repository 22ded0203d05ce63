"""Where a run keeps what."""

from dataclasses import dataclass

import yaml

from keblm_ray.errors import InputError
from keblm_ray.recipe import Recipe
from keblm_ray.stage import Figures, Stage
from keblm_ray.storage import Location, Record

FOLDERS = ("model", "model.next", "parsed", "tables", "examples", "stages", "backbones", "drivers")
ENTRIES = ("recipe.yaml", "summary.json", "status.json", "run.log", *FOLDERS)


class Summary(Record):
    stages: dict[str, Figures]


@dataclass(frozen=True)
class RunFolder:
    root: Location

    @property
    def model(self) -> Location:
        return self.root / "model"

    @property
    def log(self) -> Location:
        return self.root / "run.log"

    @property
    def mark(self) -> Location:
        return self.root / "run.json"

    @property
    def is_run(self) -> bool:
        return self.mark.exists()

    def holds(self, file: Location) -> bool:
        return str(file).startswith(tuple(f"{self.root / folder}/" for folder in FOLDERS))

    def parsed(self, fingerprint: str) -> Location:
        return self.root / "parsed" / fingerprint

    def tables(self, fingerprint: str) -> Location:
        return self.root / "tables" / fingerprint

    def examples(self, fingerprint: str) -> Location:
        return self.root / "examples" / fingerprint

    def backbone(self, fingerprint: str) -> Location:
        return self.root / "backbones" / fingerprint

    def stage(self, name: str, fingerprint: str) -> Location:
        return self.root / "stages" / name / fingerprint

    def open(self) -> None:
        """Make the folder a run's, unless that would overwrite something of the user's."""
        try:
            if Record.find(self.mark):
                return
            if taken := [entry for entry in ENTRIES if (self.root / entry).exists()]:
                raise InputError(
                    f"{self.root} is not a run's folder, and a run would overwrite its "
                    f"{taken[0]}. Choose another --out."
                )
            Record().write(self.mark, patient=False)
        except OSError as error:
            raise InputError(f"--out: cannot write to {self.root}: {error}") from None

    def write_recipe(self, recipe: Recipe) -> None:
        text = yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        (self.root / "recipe.yaml").write_bytes(text.encode())

    def write_summary(self, stages: tuple[Stage, ...], patient: bool = True) -> Summary:
        summary = Summary(stages={stage.name: stage.result() for stage in stages if stage.is_done})
        summary.write(self.root / "summary.json", patient)
        return summary
