"""Where trials run: one by one in this process, or side by side on each GPU or core of a Ray."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import torch

from keblm_ray.errors import StageError
from keblm_ray.finetune.study import Jobs, Study
from keblm_ray.store import Location
from keblm_ray.tasks.base import Corpus

if TYPE_CHECKING:
    from keblm_ray.cluster.nodes import Cluster

log = logging.getLogger(__name__)


def complete(studies: Sequence[Study], mark: Location) -> None:
    """Train, select, and then test. Ray is started only for work that can use it."""
    corpus, most = studies[0].corpus, studies[0].grid.task.workers
    with ExitStack() as stack:
        cluster = None
        for phase in (Study.training, Study.testing):
            jobs = {label: job for study in studies for label, job in phase(study).items()}
            is_wanted = os.environ.get("RAY_ADDRESS") or (len(jobs) > 1 and most != 1)
            if jobs and (cluster or is_wanted):
                cluster = cluster or _connect(studies, mark, stack)
                _side_by_side(cluster, jobs, corpus, min(len(jobs), most or len(jobs)))
            else:
                for job in jobs.values():
                    job(corpus)


def _connect(studies: Sequence[Study], mark: Location, stack: ExitStack) -> "Cluster":
    from keblm_ray.cluster.connection import connected
    from keblm_ray.model.shipping import share_backbone

    cluster = stack.enter_context(connected())
    if not cluster.is_private:
        models = [study.trials[0][0].saved for study in studies]
        manifest = {"--model": models[0] / "manifest.json"} if models[0].adapters else {}
        cluster.require({"--out": mark, **manifest})
        for model in models:
            share_backbone(model.backbone)
    return cluster


def _side_by_side(cluster: "Cluster", jobs: Jobs, corpus: Corpus, at_once: int) -> None:
    """A job that fails does not stop the others. One that loses its worker starts again."""
    from keblm_ray.cluster.fan_out import fan_out

    log.info(f"{len(jobs)} to run on Ray.")
    nodes, labels, ended, failures = cluster.largest(), list(jobs), [], []
    if any(node.gpus for node in nodes):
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
    fan_out(calls, corpus, at_once=at_once, on_end=note, max_retries=3, **resources)
    if failures:
        raise StageError(f"{failures[0]}\n{len(failures)} failed in all. Finished trials are kept.")


def _in_a_task(job: Callable[[Corpus], None], threads: int, corpus: Corpus) -> None:
    torch.set_num_threads(threads)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("keblm_ray").setLevel(logging.INFO)
    job(corpus)
