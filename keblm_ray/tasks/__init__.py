"""Downstream tasks: a file for each, with its examples, loss and metrics."""

from keblm_ray.tasks.base import Task
from keblm_ray.tasks.linking import Linking
from keblm_ray.tasks.pairs import Pairs
from keblm_ray.tasks.tagging import Tagging

TASKS: dict[str, type[Task]] = {"linking": Linking, "pairs": Pairs, "tagging": Tagging}
