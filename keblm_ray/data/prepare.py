"""Building what is missing of the tables and the examples, side by side in Ray tasks."""

from collections.abc import Callable, Iterable

import ray
from ray.exceptions import RayTaskError

from keblm_ray.errors import InputError


@ray.remote
def _call(job: Callable[[], None]) -> None:
    job()


def build_all(jobs: Iterable[Callable[[], None]]) -> None:
    """Each job stores its own result, so no rows pass through the driver."""
    try:
        ray.get([_call.remote(job) for job in jobs])
    except RayTaskError as error:
        if isinstance(error.cause, InputError):
            raise error.cause from None
        raise
