"""Each downstream task has one file, with its examples, loss and metrics."""

from keblm_ray.config.registry import Registry
from keblm_ray.tasks.base import Task

TASKS = Registry[Task]("keblm_ray.tasks", "task", Task)
