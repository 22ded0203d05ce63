"""Running a recipe from this process: its folder, the claim on it, the log and the terminal."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
from rich.console import Console

from keblm_ray.claim import claimed
from keblm_ray.plan import Plan, make_plan
from keblm_ray.recipe import Recipe, load_recipe
from keblm_ray.run_folder import RunFolder
from keblm_ray.storage import Location
from keblm_ray.terminal.console import quiet_console


@dataclass(frozen=True, kw_only=True)
class Run:
    """A finished run."""

    model: str
    """Its model folder, which `load` opens."""
    report: str
    before: dict[str, float]
    """The backbone's held-out scores, by metric."""
    after: dict[str, float]
    """The model's."""


def run(
    recipe: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, object] | None = None,
) -> Run:
    """What `keblm run` does. `overrides` are by dotted key: {"adapters.synonyms.steps": 50}.

    Until it returns, whatever the process prints goes to the run's log.
    """
    changes = [
        f"{key}={json.dumps(value, ensure_ascii=False, default=_plain)}"
        for key, value in (overrides or {}).items()
    ]
    plan = make_plan(*open_run(os.fspath(recipe), changes, os.fspath(out) if out else None))
    drive(plan)
    scores = plan.final.result()
    return Run(
        model=str(plan.run.model),
        report=str(plan.run.report),
        before=scores.before,
        after=scores.after,
    )


def open_run(path: str, overrides: Sequence[str], out: str | None) -> tuple[Recipe, RunFolder]:
    """A run's own `recipe.yaml` continues that run."""
    file = Location.of(path)
    recipe = load_recipe(file, overrides)
    if out is None and file.name == "recipe.yaml" and RunFolder(file.parent).is_run:
        return recipe, RunFolder(file.parent)
    return recipe, RunFolder(Location.of(out or f"runs/{PurePosixPath(file.name).stem}"))


@contextmanager
def driving(folder: RunFolder) -> Iterator[Console]:
    folder.open()
    with claimed(folder.root), quiet_console(folder.log) as console:
        yield console


def drive(plan: Plan) -> None:
    with driving(plan.run) as console:
        # Only now, so that what Ray prints as it is imported goes to the log.
        from keblm_ray import pipeline
        from keblm_ray.terminal.progress import watching

        with watching(console) as watch:
            pipeline.run(plan, watch)


def _plain(value: object) -> object:
    """A NumPy number, or a path."""
    return value.item() if isinstance(value, np.generic) else str(value)
