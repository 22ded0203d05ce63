"""Where trials run: one by one in this process, or side by side on each GPU or core of a Ray."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from keblm_ray.cluster.address import cluster_address
from keblm_ray.finetune.study import Study
from keblm_ray.store import Location

if TYPE_CHECKING:
    from keblm_ray.cluster.nodes import Cluster


def complete(studies: Sequence[Study], mark: Location) -> None:
    """Train, select, and then test. Ray is started only for work that can use it."""
    corpus, most = studies[0].corpus, studies[0].grid.task.workers
    with ExitStack() as stack:
        cluster = None
        for phase in (Study.training, Study.testing):
            jobs = {label: job for study in studies for label, job in phase(study).items()}
            is_wanted = cluster_address() or (len(jobs) > 1 and most != 1)
            if jobs and (cluster or is_wanted):
                cluster = cluster or _connect(studies, mark, stack)
                from keblm_ray.cluster.side_by_side import side_by_side

                side_by_side(cluster, jobs, corpus, min(len(jobs), most or len(jobs)))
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
