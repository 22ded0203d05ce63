"""Loads task files. A list in place of a setting makes a grid, over which fine-tuning searches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import PurePosixPath
from typing import Any

from keblm_ray.config.settings import Context, KeysFile, override, read_yaml, validate
from keblm_ray.errors import InputError
from keblm_ray.store import Location
from keblm_ray.tasks.base import SCORED, TASKS, Task, TrainableTask
from keblm_ray.tasks.evaluator import Evaluator

EXECUTION = frozenset({"workers", "checkpoint_minutes", "trackers"})
"""These keys say how the work is spread and watched, and do not change what is learned."""
MAX_TRIALS = 1000


@dataclass(frozen=True)
class Grid:
    """Holds every combination of the settings that a task file lists."""

    points: list[list[TrainableTask]]
    """Each point is one combination, as a task for each of the seeds."""
    keys: list[str]
    """The values of these keys differ between points."""

    @property
    def task(self) -> TrainableTask:
        """Returns the first task, which stands for the settings that all share."""
        return self.points[0][0]

    def varied(self, task: TrainableTask) -> dict[str, Any]:
        """Returns a task's values of the keys that the grid varies."""
        return {key: getattr(task, key) for key in self.keys}


def find_task(file: KeysFile, overrides: Sequence[str] = ()) -> tuple[str, type[Task]]:
    """Returns the name and the registered class of the task that a file asks for."""
    name = override(read_yaml(file), overrides).get("task")
    if not isinstance(name, str) or name not in TASKS:
        raise InputError(f"task: it should be one of {', '.join(TASKS)}.")
    try:
        return name, TASKS[name]
    except InputError as error:
        raise InputError(f"task: {error}") from error


def load_grid(file: KeysFile, overrides: Sequence[str] = ()) -> Grid:
    """Loads a task for fine-tuning."""
    name, kind = find_task(file, overrides)
    if not issubclass(kind, TrainableTask):
        raise InputError(f"task: {name} is only scored. Use evaluate or compare.")
    fields, context = override(read_yaml(file), overrides), Context.of(file)
    free = kind.model_fields.keys() - kind.data_keys - EXECUTION
    lists = {key: value for key, value in fields.items() if key in free and isinstance(value, list)}
    if empty := [key for key, values in lists.items() if not values]:
        raise InputError(f"{empty[0]}: the list is empty.")
    trials, keys = math.prod(map(len, lists.values())), ", ".join(lists)
    if trials > MAX_TRIALS:
        raise InputError(f"{keys}: {trials:,} trials are over the {MAX_TRIALS:,} allowed.")

    seeds, points = lists.pop("seed", [fields.get("seed", 0)]), []
    for values in product(*lists.values()):
        point = fields | dict(zip(lists, values, strict=True))
        points.append(_distinct([validate(kind, point | {"seed": n}, context) for n in seeds]))
    grid = Grid(_distinct(points), list(lists))
    _require_a_split(file, grid.task, ("train", *SCORED))
    return grid


def load_task(file: KeysFile, overrides: Sequence[str] = ()) -> Task:
    """Loads a task for scoring. Its grid may vary only keys that change no prediction."""
    _, kind = find_task(file, overrides)
    if not issubclass(kind, TrainableTask):
        task = validate(kind, override(read_yaml(file), overrides), Context.of(file))
        _require_a_split(file, task, SCORED)
        return task
    grid = load_grid(file, overrides)
    if undecided := [key for key in grid.keys if key in kind.prediction_keys]:
        raise InputError(f"{undecided[0]}: without fine-tuning it takes one value, not a list.")
    return grid.task


def load_evaluators(paths: Sequence[str], split: str) -> list[Evaluator]:
    """Reads tasks that need no fine-tuning. Each path is a task file, or a folder of them."""
    evaluators: dict[str, Evaluator] = {}
    for file in (file for path in paths for file in _task_files(Location.of(path))):
        name = PurePosixPath(file.name).stem
        try:
            if name in evaluators:
                raise InputError(f"another task is also called {name}. Rename one of the files.")
            evaluators[name] = _load_evaluator(file, split, name)
        except InputError as error:
            raise InputError(f"{file}: {str(error).removeprefix(f'{file} ')}") from None
    return list(evaluators.values())


def _load_evaluator(file: Location, split: str, name: str) -> Evaluator:
    task_name, kind = find_task(file)
    if kind.needs_finetuning:
        kinds = TASKS.loadable()
        others = ", ".join(other for other in kinds if not kinds[other].needs_finetuning)
        raise InputError(f"task: {task_name} needs fine-tuning. These need none: {others}.")
    task = load_task(file)
    data = task.read()
    if split not in data.splits:
        advice = " Give it dev, or dev_share." if split == "dev" else ""
        raise InputError(f"it has no {split} split.{advice}")
    return Evaluator(task, data, split, name)


def _task_files(path: Location) -> list[Location]:
    if path.is_file() or not path.exists():
        return [path]
    names = (name for name in path.files() if "/" not in name and not name.startswith("."))
    files = [path / name for name in sorted(names) if name.lower().endswith((".yaml", ".yml"))]
    if not files:
        raise InputError(f"{path} holds no task file, whose name would end in .yaml.")
    return files


def _require_a_split(file: KeysFile, task: Task, splits: Sequence[str]) -> None:
    if not any(getattr(task, split) for split in splits):
        raise InputError(f"{file} names none of the splits: {', '.join(splits)}.")


def _distinct(items: list[Any]) -> list[Any]:
    return [item for place, item in enumerate(items) if item not in items[:place]]
