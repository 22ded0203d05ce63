"""Jobs, side by side in Ray tasks."""

import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

import ray
from ray.exceptions import RayTaskError

from keblm_ray.errors import InputError, StoreError

log = logging.getLogger(__name__)

Result = TypeVar("Result")
SECONDS_BETWEEN_LINES = 60


# A job stores its result whole, so it can run again when its node or the store has failed.
@ray.remote(max_retries=8, retry_exceptions=[OSError])
def _call(job: Callable[[], Result]) -> Result:
    return job()


def in_tasks(jobs: Iterable[Callable[[], Result]]) -> list[Result]:
    """The first job that fails ends the wait."""
    pending = tasks = [_call.remote(job) for job in jobs]
    try:
        while pending:
            try:
                ray.get(pending, timeout=SECONDS_BETWEEN_LINES)
                break
            except ray.exceptions.GetTimeoutError:
                _, pending = ray.wait(pending, num_returns=len(pending), timeout=0)
                log.info(
                    "Preparing: %d of %d tasks are left, on %g CPU.",
                    len(pending),
                    len(tasks),
                    ray.cluster_resources().get("CPU", 0),
                )
        return ray.get(tasks)
    except RayTaskError as error:
        if isinstance(error.cause, InputError | StoreError | OSError):
            raise error.cause from None
        raise
