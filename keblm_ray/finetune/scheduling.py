"""Where trials run: one by one in this process, or in parallel on a Ray cluster's GPUs or cores."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from keblm_ray.cluster.startup import cluster_address
from keblm_ray.finetune.study import Study
from keblm_ray.store import Location

if TYPE_CHECKING:
    from keblm_ray.cluster.nodes import Cluster


def run_studies(studies: Sequence[Study], mark: Location) -> None:
    """Trains all trials, and then tests the selected ones. Starts Ray only if that can help."""
    corpus, max_workers = studies[0].corpus, studies[0].grid.task.workers
    with ExitStack() as stack:
        cluster = None
        for phase in (Study.training, Study.testing):
            calls = {label: call for study in studies for label, call in phase(study).items()}
            wants_ray = cluster or cluster_address() or (len(calls) > 1 and max_workers != 1)
            if calls and wants_ray:
                cluster = cluster or _connect(studies, mark, stack)
                from keblm_ray.cluster.parallel import run_parallel

                options = cluster.model_task_options(min(len(calls), max_workers or len(calls)))
                run_parallel(list(calls.values()), corpus, labels=list(calls), **options)
            else:
                for call in calls.values():
                    call(corpus)


def _connect(studies: Sequence[Study], mark: Location, stack: ExitStack) -> "Cluster":
    """Connects to Ray, and makes sure that every node can reach the output and the models."""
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


complete = run_studies  # forward
