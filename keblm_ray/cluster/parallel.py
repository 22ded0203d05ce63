"""Calls functions in parallel as Ray tasks, for data, trials and node checks."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError, WorkerCrashedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from keblm_ray.errors import StageError
from keblm_ray.store import check_lease

log = logging.getLogger(__name__)

Result = TypeVar("Result")
SECONDS_BETWEEN_LOG_LINES = 60
RETRIES = {"max_retries": 8, "retry_exceptions": [OSError]}
"""A call stores its result whole, so it can run again when its node or the store has failed."""


def run_parallel(
    calls: Sequence[Callable[..., Result]],
    *arguments: object,
    labels: Sequence[str] = (),
    max_concurrent: int | None = None,
    node_ids: Sequence[str] = (),
    torch_threads: int | None = None,
    **ray_options: Any,
) -> list[Result]:
    """Runs each call in a Ray task, and returns the results in the calls' order.

    Args:
        arguments: Every call gets these. They are sent to each node only once.
        labels: The calls' names. With them, each call's end is logged, and the others go on
            after a failure, which a `StageError` reports at the end. Without them, the first
            failure is raised at once.
        max_concurrent: At most this many calls run at one time.
        node_ids: The node on which each call must run.
        torch_threads: The threads for a call that runs a model. Its log reaches the driver.
        ray_options: The tasks' resources and retries, as `ray.remote` takes them.
    """
    if labels:
        log.info(f"{len(calls)} to run on Ray.")
    task = _call_in_new_process if ray_options.get("num_gpus") else _call
    shared = [ray.put(argument) for argument in arguments]

    def submit(index: int) -> ray.ObjectRef:
        options, call = RETRIES | ray_options, calls[index]
        if node_ids:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node_ids[index], False)
        if torch_threads:
            call = partial(_call_with_torch, call, torch_threads)
        return task.options(**options).remote(call, *shared)

    results: dict[int, Result] = {}
    failures = []
    for index, ended in _as_completed(submit, len(calls), max_concurrent or len(calls)):
        try:
            results[index] = ray.get(ended)
        except RayError as error:
            log.debug(error)  # This has the task's traceback.
            cause = _cause(error)
            if not labels:
                raise cause from None
            message = f"{labels[index]} failed: {type(cause).__name__}: {cause}"
            failures.append(message.splitlines()[0])
            log.warning(failures[-1])
        if labels and index in results:
            left = len(calls) - len(results) - len(failures)
            log.info(f"{labels[index]}: done. {left} of {len(calls)} are left.")
    if failures:
        raise StageError(f"{failures[0]}\n{len(failures)} failed in all. Finished ones are kept.")
    return [results[index] for index in range(len(calls))]


def _cause(error: RayError) -> BaseException:
    if isinstance(error, RayTaskError):
        return error.cause
    if isinstance(error, OutOfMemoryError):
        return StageError("A task was killed at every attempt, since its node ran out of memory.")
    if isinstance(error, WorkerCrashedError):
        return StageError("A task died at every attempt. Most often, memory has run out.")
    return error


def _as_completed(
    submit: Callable[[int], ray.ObjectRef], count: int, max_concurrent: int
) -> Iterator[tuple[int, ray.ObjectRef]]:
    """Submits `count` tasks, and yields each one's index and reference when it ends."""
    waiting, logged_at = deque(range(count)), time.monotonic()
    running: dict[ray.ObjectRef, int] = {}
    try:
        while waiting or running:
            check_lease()
            while waiting and len(running) < max_concurrent:
                index = waiting.popleft()
                running[submit(index)] = index
            ray.wait(list(running), timeout=1)
            for ended in ray.wait(list(running), num_returns=len(running), timeout=0)[0]:
                yield running.pop(ended), ended
            if running and time.monotonic() - logged_at >= SECONDS_BETWEEN_LOG_LINES:
                left, cpus = len(waiting) + len(running), ray.cluster_resources().get("CPU", 0)
                log.info(f"{left} of {count} tasks are left, on {cpus:g} CPU.")
                logged_at = time.monotonic()
    finally:
        # Ray outlives a lost lease, and a notebook's interrupted cell. The tasks would then go on
        # writing into the next driver's folder.
        for task in running:
            ray.cancel(task, force=True)


@ray.remote
def _call(call: Callable[..., Result], *arguments: object) -> Result:
    return call(*arguments)


@ray.remote(max_calls=1)
def _call_in_new_process(call: Callable[..., Result], *arguments: object) -> Result:
    """Ends its worker afterwards, since CUDA would keep this task's GPU for the next task.

    Ray does so by itself only if the decorator names GPUs, and `options` cannot set `max_calls`.
    """
    return call(*arguments)


def _call_with_torch(call: Callable[..., Result], threads: int, *arguments: object) -> Result:
    import torch

    torch.set_num_threads(threads)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("keblm_ray").setLevel(logging.INFO)
    return call(*arguments)
