"""Fine-tuning's trials, side by side in Ray tasks: one on each GPU, or else on each core."""

import logging
from collections.abc import Callable, Mapping
from typing import TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from keblm_ray.errors import StageError
from keblm_ray.train.nodes import Cluster

log = logging.getLogger(__name__)

Data = TypeVar("Data")


def side_by_side(
    cluster: Cluster, jobs: Mapping[str, Callable[[Data], None]], data: Data, most: int | None
) -> None:
    """A job that fails does not stop the others. One that loses its worker starts again."""
    nodes, at_once = cluster.largest(), min(len(jobs), most or len(jobs))
    if any(node.gpus for node in nodes):
        resources, threads = {"num_gpus": 1, "num_cpus": 0}, 1
    else:
        cpus = [node.cpus for node in nodes]
        threads = max(1, int(min(sum(cpus) / at_once, max(cpus))))
        resources = {"num_cpus": threads}
    task = ray.remote(max_retries=3, retry_exceptions=[OSError], **resources)(_run)

    shared, waiting, failures = ray.put(data), list(jobs), []
    running: dict[ray.ObjectRef, str] = {}
    while waiting or running:
        while waiting and len(running) < at_once:
            label = waiting.pop(0)
            running[task.remote(jobs[label], shared, threads)] = label
        [ended], _ = ray.wait(list(running))
        label = running.pop(ended)
        try:
            ray.get(ended)
            log.info(f"{label}: done. {len(waiting) + len(running)} of {len(jobs)} are left.")
        except RayError as error:
            log.debug(error)
            cause = error.cause if isinstance(error, RayTaskError) else error
            failures.append(f"{label} failed: {type(cause).__name__}: {cause}".splitlines()[0])
            log.warning(failures[-1])
    if failures:
        raise StageError(f"{failures[0]}\n{len(failures)} failed in all. Finished trials are kept.")


def _run(job: Callable[[Data], None], data: Data, threads: int) -> None:
    import torch

    torch.set_num_threads(threads)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("keblm_ray").setLevel(logging.INFO)
    job(data)
