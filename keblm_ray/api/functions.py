"""Defines `run`, `finetune`, `evaluate` and `compare`, which show the progress of their commands.

Each imports its own part of the package, so that scoring a model does not wait for Ray.
"""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePosixPath

import torch

from keblm_ray.api.arguments import (
    Copies,
    KeysOrFile,
    Overrides,
    identity,
    named_tasks,
    read_keys,
    recipe_with_tables,
    task_with_tables,
)
from keblm_ray.api.summaries import Comparison, FineTuning, Run, Scores
from keblm_ray.cli.progress import showing_progress
from keblm_ray.cluster import forking
from keblm_ray.cluster.cleanup import private_folder
from keblm_ray.config.settings import Context, GivenKeys
from keblm_ray.errors import InputError
from keblm_ray.inference.model import Model, Pathname, name_of
from keblm_ray.inference.notebook import showing_status
from keblm_ray.sources.reading.locating import forget_addresses
from keblm_ray.store import Location

log = logging.getLogger(__name__)

AnyModel = Pathname | Model
_OPTION = re.compile(r"(?<!\S)--(out|model|baseline|tagger)\b")


def run(recipe: KeysOrFile, *, out: Pathname | None = None, overrides: Overrides = None) -> Run:
    """Does what `keblm run` does, and so resumes if it is called again.

    Args:
        recipe: A dict of a recipe's keys, or the path of its file. A source, or its `path`, may be
            a pandas or Arrow table, and a task under `evaluate` may be a dict.
        out: The run's folder. By default it is in `runs/`, where each dict gets one of its own.
        overrides: Values by dotted key, such as {"adapters.synonyms.steps": 50}.

    Until it returns, whatever the process prints goes to the run's log.
    """
    with _as_a_command(), forking.fork_server():
        from keblm_ray.pretrain.driver import drive, load_run_recipe, run_folder
        from keblm_ray.pretrain.plan import make_plan
        from keblm_ray.pretrain.start import require_other_folder
        from keblm_ray.runs.folder import RunFolder

        keys = recipe_with_tables(read_keys(recipe, overrides, "recipe"))
        if isinstance(recipe, Mapping):
            folder = RunFolder(_folder(out, keys))
        else:
            folder = run_folder(Location.of(os.fspath(recipe)), os.fspath(out) if out else None)
        if isinstance(earlier := keys.fields.get("start_from"), str):  # Before a table is copied.
            require_other_folder(earlier, folder, keys.context.base)
        copies = Copies(folder.tables, prepare=lambda: folder.open(folder.metadata()))
        with copies.discarding_on_failure():
            plan = make_plan(load_run_recipe(copies.stored(keys), (), folder), folder)
        drive(plan, showing_progress)
    finished = Run.of(plan)
    for change in finished._source_changes:
        log.warning(change)
    return finished


def finetune(
    task: KeysOrFile,
    model: AnyModel,
    *,
    out: Pathname | None = None,
    baseline: Pathname | None = None,
    overrides: Overrides = None,
) -> FineTuning:
    """Does what `keblm finetune` does, and so resumes if it is called again.

    Args:
        task: A dict of a task's keys, or the path of its file. A split or a dictionary, or its
            `path`, may be a pandas or Arrow table.
        model: A run, a fine-tuning, a loaded model, or whatever else `load` takes.
        out: The folder of the results. By default each task and model get their own in `runs/`.
        baseline: An earlier fine-tuning or its folder, to test the gain over it.
        overrides: Values by dotted key, such as {"epochs": 3} or the grid {"seed": [0, 1]}.
    """
    with _as_a_command(), _temporary_copies() as copies:
        from keblm_ray.finetuning import commands

        keys, name = task_with_tables(read_keys(task, overrides, "task")), _name(model)
        folder = _folder(out, keys, model=name)
        other = Location.of(os.fspath(baseline)) if baseline else None
        stored = copies.stored(keys)
        with torch.random.fork_rng(devices=[]):  # A trial seeds the caller's random state.
            results = commands.finetune(stored, (), name, folder, other, showing_progress)
    if results.failure:
        log.warning(results.failure)
    return FineTuning.of(results, folder)


def evaluate(
    task: KeysOrFile,
    model: AnyModel,
    *,
    tagger: AnyModel | None = None,
    overrides: Overrides = None,
) -> Scores:
    """Returns a model's scores on dev and test, as `keblm evaluate` prints them.

    The arguments are those of `finetune`. `tagger` finds the spans of an annotation task.
    """
    with _as_a_command(), _temporary_copies() as copies, showing_status():
        from keblm_ray.evaluation import commands

        keys = copies.stored(task_with_tables(read_keys(task, overrides, "task")))
        finder = _name(tagger, "tagger") if tagger else None
        return Scores.of(*commands.evaluate(keys, (), _name(model), finder))


def compare(
    tasks: KeysOrFile | Sequence[KeysOrFile],
    model: AnyModel | Sequence[AnyModel],
    *,
    baseline: AnyModel | Sequence[AnyModel] = (),
    test: bool = False,
    out: Pathname | None = None,
) -> Comparison:
    """Does what `keblm compare` does: tests a model's gain over a baseline, and over TF-IDF.

    `tasks` is one task, a list, or a dict of them by name. Several models or baselines are taken
    as seeds, and the default baseline is the model's backbone.
    """
    with _as_a_command(), _temporary_copies() as copies:
        from keblm_ray.evaluation import commands

        paths = copies.with_paths(named_tasks(tasks, Context()))
        models, baselines = _names(model, "model"), _names(baseline or (), "baseline")
        if not (models and paths and all(isinstance(path, str) for path in paths)):
            raise InputError("Give at least one model, and one task as a dict or a path.")
        split, folder = "test" if test else "dev", Location.of(os.fspath(out)) if out else None
        return Comparison(
            commands.compare(paths, models, baselines, split, folder, showing_progress)
        )


def _folder(out: Pathname | None, keys: GivenKeys, **more: str) -> Location:
    """By default names a folder by all that was asked, so that no result replaces another."""
    asked = replace(keys, fields=keys.fields | more)
    default = f"runs/{PurePosixPath(keys.name).stem}-{identity(asked)}"
    return Location.of(os.fspath(out) if out else default)


def _name(model: object, key: str = "model") -> str:
    if isinstance(model, Model):
        return name_of(model)
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"{key}: give a path, a name on the hub, or a run or a model itself.")
    return os.fspath(model)


def _names(models: object, key: str) -> list[str]:
    several = models if isinstance(models, list | tuple) else [models]
    return [_name(model, key) for model in several]


@contextmanager
def _temporary_copies() -> Iterator[Copies]:
    """A task's examples travel to a cluster in memory, so only this process reads its tables."""
    with private_folder() as folder:
        yield Copies(Location.of(folder))


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Looks at each address anew, and words errors with the arguments of the function."""
    forget_addresses()
    try:
        yield
    except InputError as error:
        error.args = tuple(_OPTION.sub(r"\1", a) if type(a) is str else a for a in error.args)
        raise
