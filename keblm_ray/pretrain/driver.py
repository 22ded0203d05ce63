"""Opens a run, and drives it from this process, with its lease and its log.

This stays apart from `pipeline.py`, which imports Ray. So a wrong recipe is reported without
waiting for Ray, and whatever Ray prints as it is imported goes to the log.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import PurePosixPath

from keblm_ray.config.settings import KeysFile, override, read_yaml
from keblm_ray.pretrain.plan import Plan
from keblm_ray.pretrain.start import require_other_folder
from keblm_ray.pretrain.tracking import tracker_record
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.metadata import RunMetadata
from keblm_ray.runs.recipe import DEFAULT_METHOD, JOINT, Recipe, load_recipe
from keblm_ray.runs.status import Terminal, Watcher
from keblm_ray.store import Location
from keblm_ray.store.lease import hold_lease
from keblm_ray.trackers.processes import tracking

log = logging.getLogger(__name__)


def open_run(path: str, overrides: Sequence[str], out: str | None) -> tuple[Recipe, RunFolder]:
    """Reads a recipe, and finds its run's folder."""
    run = run_folder(file := Location.of(path), out)
    recipe = load_run_recipe(file, overrides, run)
    require_other_folder(recipe.start_from, run)
    return recipe, run


def run_folder(file: Location, out: str | None) -> RunFolder:
    """Returns the folder of a recipe's run. A run's own `recipe.yaml` continues that run."""
    if out is None and file.name == "recipe.yaml" and RunFolder(file.parent).is_run:
        return RunFolder(file.parent)
    return RunFolder(Location.of(out or f"runs/{PurePosixPath(file.name).stem}"))


def load_run_recipe(file: KeysFile, overrides: Sequence[str], run: RunFolder) -> Recipe:
    """Reads a recipe, with the run's method if it names none."""
    fields = override(read_yaml(file), overrides)
    method = run.metadata().method_for(fields)
    is_open = fields.get("method") is None and fields.get(JOINT) is None
    if is_open and method != DEFAULT_METHOD:
        overrides = [*overrides, f"method={method}"]
    return load_recipe(file, overrides)


def drive(plan: Plan, terminal: Terminal) -> None:
    """Does what `keblm run` does, once there is a plan."""
    for name, tables in plan.tables.items():
        plan.metadata.inputs[name] = [input.folder.name for input in tables.inputs]
    with (
        driving(plan.recipe, plan.run, plan.metadata, terminal, trains=True) as watch,
        tracking(plan.recipe.trackers, plan.run.root, partial(tracker_record, plan)),
    ):
        from keblm_ray.pretrain import pipeline

        pipeline.run(plan, watch)


@contextmanager
def driving(
    recipe: Recipe, run: RunFolder, metadata: RunMetadata, terminal: Terminal, trains: bool = False
) -> Iterator[Watcher]:
    """Holds the run's folder for this process, opens its log, and stores its metadata."""
    run.open(metadata)
    with hold_lease(run.root), terminal(run.log) as watch:
        if not recipe.joint:
            if metadata.method not in (None, recipe.method):
                log.warning(
                    f"method: it was {metadata.method}, and the recipe now means {recipe.method}, "
                    "which shares no stage with that. To keep the adapters, set method: "
                    f"{metadata.method}."
                )
            if trains:
                metadata.method = recipe.method
        metadata.write(run.mark)
        yield watch
