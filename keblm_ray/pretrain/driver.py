"""Driving a run from this process: its folder, the claim on it, its origin and its log.

The pipeline is imported only once the log is open, so that what Ray then prints goes there.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath

from keblm_ray.config.settings import Context, Versioned
from keblm_ray.pretrain.plan import Plan
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.origin import Origin
from keblm_ray.runs.recipe import Recipe, key_of, load_recipe
from keblm_ray.runs.status import Terminal, Watcher
from keblm_ray.store import Location
from keblm_ray.store.claim import claimed

log = logging.getLogger(__name__)


def open_run(path: str, overrides: Sequence[str], out: str | None) -> tuple[Recipe, RunFolder]:
    """The recipe, with the defaults of its run. A run's own `recipe.yaml` continues that run."""
    file = Location.of(path)
    if out is None and file.name == "recipe.yaml" and RunFolder(file.parent).is_run:
        run = RunFolder(file.parent)
    else:
        run = RunFolder(Location.of(out or f"runs/{PurePosixPath(file.name).stem}"))
    return load_recipe(file, overrides, Context.of(file, run.origin().defaults)), run


def drive(plan: Plan, terminal: Terminal) -> None:
    inputs = {name: [x.folder.name for x in each.inputs] for name, each in plan.tables.items()}
    plan.origin.inputs = inputs
    with driving(plan.recipe, plan.run, plan.origin, terminal, trains=True) as watch:
        from keblm_ray.pretrain import pipeline

        pipeline.run(plan, watch)


@contextmanager
def driving(
    recipe: Recipe, run: RunFolder, origin: Origin, terminal: Terminal, trains: bool = False
) -> Iterator[Watcher]:
    run.open(origin)
    with claimed(run.root), terminal(run.log) as watch:
        if origin.method not in (None, recipe.method) and not recipe.joint:
            log.warning(
                f"method: it was {origin.method}, and the recipe now means {recipe.method}, which "
                f"shares no stage with that. To keep the adapters, set method: {origin.method}."
            )
        if trains and not recipe.joint:
            origin.method = recipe.method
        if trains or not recipe.take_corrections:  # `plan` only shows what taking them would redo.
            origin.write(run.mark)
        used: dict[str, Versioned] = {f"sources.{k}": each for k, each in recipe.sources.items()}
        used |= {key_of(name): objective for name, objective in recipe.feeds.items()}
        for note in origin.corrections(used):
            log.warning(note)
        yield watch
