"""The one fan-out of jobs into Ray tasks, for preparing data and for fine-tuning's trials."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

log = logging.getLogger(__name__)

Result = TypeVar("Result")
SECONDS_BETWEEN_LINES = 60


def fan_out(
    jobs: Sequence[Callable[..., Result]],
    *arguments: object,
    at_once: int | None = None,
    on_end: Callable[[int, BaseException | None], None] | None = None,
    **options: Any,
) -> list[Result]:
    """Calls each job with `arguments`, in a task with Ray's `options`. Gives results in order.

    `on_end` is told of each job as it ends. Without it, the first that fails ends the wait.
    """
    # A job stores its result whole, so it can run again when its node or the store has failed.
    task = _call.options(**{"max_retries": 8, "retry_exceptions": [OSError], **options})
    shared = [ray.put(each) for each in arguments]
    waiting, said_at = deque(enumerate(jobs)), time.monotonic()
    running: dict[ray.ObjectRef, int] = {}
    results: dict[int, Result] = {}
    while waiting or running:
        while waiting and len(running) < (at_once or len(jobs)):
            index, job = waiting.popleft()
            running[task.remote(job, *shared)] = index
        ray.wait(list(running), timeout=1)  # Only between waits does a lost claim reach us.
        for ended in ray.wait(list(running), num_returns=len(running), timeout=0)[0]:
            index, failure = running.pop(ended), None
            try:
                results[index] = ray.get(ended)
            except RayError as error:
                log.debug(error)  # With the task's traceback.
                failure = error.cause if isinstance(error, RayTaskError) else error
            if on_end:
                on_end(index, failure)
            elif failure:
                raise failure
        if running and time.monotonic() - said_at >= SECONDS_BETWEEN_LINES:
            left, cpus = len(waiting) + len(running), ray.cluster_resources().get("CPU", 0)
            log.info(f"{left} of {len(jobs)} tasks are left, on {cpus:g} CPU.")
            said_at = time.monotonic()
    return [results[index] for index in sorted(results)]


@ray.remote
def _call(job: Callable[..., Result], *arguments: object) -> Result:
    return job(*arguments)
