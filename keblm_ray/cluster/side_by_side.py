"""Jobs that each run one model in one process, with a GPU or with their share of the cores."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import torch

from keblm_ray.cluster.fan_out import fan_out
from keblm_ray.cluster.nodes import Cluster
from keblm_ray.errors import StageError

log = logging.getLogger(__name__)

Data = TypeVar("Data")


def side_by_side(
    cluster: Cluster,
    jobs: Mapping[str, Callable[[Data], None]],
    data: Data,
    at_once: int,
    use_gpu: bool = True,
) -> None:
    """A job that fails does not stop the others. One that loses its worker starts again."""

    log.info(f"{len(jobs)} to run on Ray.")
    nodes, labels, ended, failures = cluster.largest(), list(jobs), [], []
    if use_gpu and any(node.gpus for node in nodes):
        resources, threads = {"num_gpus": 1, "num_cpus": 0}, 1
    else:
        cpus = [node.cpus for node in nodes]
        threads = max(1, int(min(sum(cpus) / at_once, max(cpus))))
        resources = {"num_cpus": threads}

    def note(index: int, error: BaseException | None) -> None:
        ended.append(index)
        if error:
            message = f"{labels[index]} failed: {type(error).__name__}: {error}"
            failures.append(message.splitlines()[0])
            log.warning(failures[-1])
        else:
            log.info(f"{labels[index]}: done. {len(jobs) - len(ended)} of {len(jobs)} are left.")

    calls = [partial(_in_a_task, job, threads) for job in jobs.values()]
    fan_out(calls, data, at_once=at_once, on_end=note, max_retries=3, **resources)
    if failures:
        raise StageError(f"{failures[0]}\n{len(failures)} failed in all. Finished ones are kept.")


def _in_a_task(job: Callable[[Data], None], threads: int, data: Data) -> None:
    torch.set_num_threads(threads)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("keblm_ray").setLevel(logging.INFO)
    job(data)
