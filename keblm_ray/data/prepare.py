"""Work on tables and examples, side by side in Ray tasks."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import ray
from ray.exceptions import RayTaskError

from keblm_ray.errors import InputError

Result = TypeVar("Result")


@ray.remote
def _call(job: Callable[[], Result]) -> Result:
    return job()


def in_tasks(jobs: Iterable[Callable[[], Result]]) -> list[Result]:
    """A job that makes rows stores them itself, so none pass through the driver."""
    try:
        return ray.get([_call.remote(job) for job in jobs])
    except RayTaskError as error:
        if isinstance(error.cause, InputError):
            raise error.cause from None
        raise
