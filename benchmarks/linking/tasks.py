"""Reads the linking tasks of `jobs/tasks`, whose files are in `data/`."""

from pathlib import Path

from keblm_ray.store import Location
from keblm_ray.tasks.grid import load_grid
from keblm_ray.tasks.linking import Linking
from keblm_ray.tasks.linking_data import LinkingData

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TASKS = Path(__file__).parents[2] / "jobs/tasks"


def read_task(name: str, *overrides: str) -> tuple[Linking, LinkingData]:
    file = TASKS / ("suite" if name == "gsc-plus" else "small") / f"{name}.yaml"
    task = load_grid(Location.of(file), overrides).task
    assert isinstance(task, Linking)
    return task, task.read()
