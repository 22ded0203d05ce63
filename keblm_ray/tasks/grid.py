"""From a task file to its settings. A list in place of a setting is a grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from keblm_ray.config.parsing import override, read_yaml, validate
from keblm_ray.config.settings import Context, Defaults
from keblm_ray.errors import InputError
from keblm_ray.store import Location
from keblm_ray.tasks import TASKS
from keblm_ray.tasks.base import Task

EXECUTION = frozenset({"workers", "checkpoint_minutes"})
"""How the work is spread, not what is learned."""
MAX_TRIALS = 1000


@dataclass(frozen=True)
class Grid:
    points: list[list[Task]]
    """For each combination of settings, the task with each of the seeds."""
    keys: list[str]
    """Those that differ between points."""

    @property
    def task(self) -> Task:
        """For what all points share."""
        return self.points[0][0]

    def varied(self, task: Task) -> dict[str, Any]:
        return {key: getattr(task, key) for key in self.keys}


def load_grid(
    file: Location, overrides: Sequence[str] = (), defaults: Defaults | None = None
) -> Grid:
    fields = override(read_yaml(file), overrides)
    name = fields.get("task")
    if name == "similarity":
        raise InputError("task: similarity is only scored. Use evaluate or compare.")
    if not isinstance(name, str) or name not in TASKS:
        raise InputError(f"task: it should be one of {', '.join(TASKS)}, similarity.")
    kind, context = TASKS[name], Context.of(file, defaults)

    free = kind.model_fields.keys() - kind.data_keys - EXECUTION
    lists = {key: each for key, each in fields.items() if key in free and isinstance(each, list)}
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
    if not (grid.task.train or grid.task.dev or grid.task.test):
        raise InputError(f"{file} names none of the splits: train, dev, test.")
    return grid


def _distinct(items: list[Any]) -> list[Any]:
    return [item for place, item in enumerate(items) if item not in items[:place]]
