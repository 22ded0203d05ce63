"""Scores a run's model, each adapter and its backbone on the recipe's tasks."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch

from keblm_ray.cluster.connection import connected, usable_cores
from keblm_ray.cluster.nodes import Cluster
from keblm_ray.cluster.parallel import run_parallel
from keblm_ray.cluster.startup import has_ray
from keblm_ray.data.building import ExcludedNames
from keblm_ray.evaluation.comparison import EvalGroup, EvalModel, names_in_tables
from keblm_ray.evaluation.scoring_jobs import scoring_jobs
from keblm_ray.inference.ray_inference import models_on_a_node
from keblm_ray.model.device import has_usable_gpu
from keblm_ray.model.loader import SavedModel
from keblm_ray.pretrain.plan import Plan
from keblm_ray.sources.base import Source
from keblm_ray.tasks.annotation import Annotation
from keblm_ray.tasks.evaluator import Evaluator, held_out_names

MOST_WORDS_DURING_TRAINING = 50_000
"""A larger task is scored only at the end."""
SHORTEST_JOB_SECONDS = 10
"""A job on Ray has to receive the tasks and load its model, which a shorter one would not repay."""
JOBS_WORTH_RAY = 6
"""Starting a private Ray pays if it can do the work of this many such jobs beside the longest."""
CORES_AS_FAST_AS_A_GPU = 30

Jobs = Mapping[str, Callable[..., None]]
"""Jobs store their own results. The key of each is its label."""


def score_tasks(plan: Plan) -> None:
    """Stores the comparison of the published model with its backbone."""
    run = plan.run
    if plan.excluded:
        ExcludedNames(names=sorted(plan.excluded)).write(run.excluded_names(plan.final.fingerprint))
    if not plan.tasks:
        run.task_scores.delete()
        return
    group = _group(plan)
    if models := [member for member in group.members if member.pending(plan.tasks)]:
        _predict(plan, models)
    group.compare(plan.tasks, _known_names(plan)).write(run.task_scores)


def tasks_during_training(plan: Plan) -> list[Evaluator]:
    """Returns the tasks that are small enough for a stage to score while it trains."""
    small = [task for task in plan.tasks if task.words <= MOST_WORDS_DURING_TRAINING]
    known = _known_names(plan) if small else None
    return [task.with_known_names(known or set()) for task in small]


def _group(plan: Plan) -> EvalGroup:
    """Gives each model a backbone that every node can load. A joint model is a backbone itself."""
    saved, start = SavedModel.from_pretrained(plan.run.model.uri), plan.final.backbone
    copy = plan.run.backbones / saved.backbone.fingerprint
    shared = replace(saved.backbone, copy=copy) if plan.recipe.joint else start
    model = EvalModel("the model", replace(saved, backbone=shared), saved.pooling, plan.run.answers)
    backbone = replace(model, saved=SavedModel.from_backbone(start.public_name, start)).backbone()
    return EvalGroup([model], [backbone], {name: model.with_only(name) for name in saved.adapters})


def run_near_models(plan: Plan, jobs: Jobs, shared: object) -> None:
    """Calls each job with `shared` and a `device`, on a cluster's nodes or else right here.

    A cluster's driver may be small.
    """
    if jobs and has_ray():
        with connected() as cluster:
            _run_on(cluster, plan, jobs, shared)
    else:
        for job in jobs.values():
            job(shared, device=_device(plan))


def _run_on(cluster: Cluster, plan: Plan, jobs: Jobs, shared: object, memory: int = 0) -> None:
    """Gives each job a GPU, or else runs as many as a node has room for, at `memory` bytes each."""
    at_once, is_on_cpu = len(jobs), _device(plan) == "cpu"
    if not _gpus(plan, cluster):
        nodes = sum(node.cpus > 0 for node in cluster.max_nodes())
        at_once = min(at_once, max(1, nodes) * models_on_a_node(cluster, memory))
    # A node may declare a GPU that it lacks, so each task chooses its device.
    on_node = [partial(job, device="cpu" if is_on_cpu else None) for job in jobs.values()]
    options = cluster.model_task_options(at_once, use_gpu=not is_on_cpu)
    run_parallel(on_node, shared, labels=list(jobs), **options)


def _device(plan: Plan) -> str | None:
    return None if plan.recipe.device == "auto" else plan.recipe.device


def _gpus(plan: Plan, cluster: Cluster | None) -> int:
    """Counts the GPUs that the recipe lets models use, in the cluster or else on this machine."""
    if _device(plan) == "cpu":
        return 0
    if cluster:
        return sum(node.gpus for node in cluster.max_nodes())
    return torch.cuda.device_count() if has_usable_gpu() else 0


def for_models(plan: Plan, dictionary: Source) -> Source:
    """Returns a dictionary as the jobs of `run_near_models` can read it."""
    return dictionary.for_workers(plan.run.parsed if has_ray() else None)


def _with_shared_dictionary(plan: Plan, evaluator: Evaluator) -> Evaluator:
    """A model that finds spans reads the dictionary itself, where other tasks carry theirs."""
    if not isinstance(task := evaluator.task, Annotation):
        return evaluator
    dictionary = for_models(plan, task.dictionary)
    return replace(evaluator, task=task.model_copy(update={"dictionary": dictionary}))


def _predict(plan: Plan, models: list[EvalModel]) -> None:
    """Stores the models' missing predictions, in parallel where that saves time."""
    tasks = [_with_shared_dictionary(plan, task) for task in plan.tasks]
    if has_ray():
        from keblm_ray.model.saving import stage_backbone

        for saved in filter(None, (model.saved for model in models)):
            stage_backbone(saved.backbone)
    elif not _is_worth_a_private_ray(plan, models):
        for model in models:
            model.predict(tasks, _device(plan))
        return
    with connected() as cluster:
        jobs = scoring_jobs(models, tasks, _shortest_job(_gpus(plan, cluster)))
        memory = max(job.memory for job in jobs)
        _run_on(cluster, plan, {job.label: job for job in jobs}, tasks, memory)


def _shortest_job(gpus: int) -> float:
    """Returns the least work that is worth a job of its own, in the seconds of one core."""
    return SHORTEST_JOB_SECONDS * (CORES_AS_FAST_AS_A_GPU if gpus else 1)


def _is_worth_a_private_ray(plan: Plan, models: list[EvalModel]) -> bool:
    """Says whether this machine has several GPUs or cores, and enough work for more than one."""
    gpus = _gpus(plan, None)
    if (gpus or usable_cores()) < 2:
        return False
    _, *others = scoring_jobs(models, plan.tasks, shortest := _shortest_job(gpus))
    return sum(job.seconds for job in others) >= JOBS_WORTH_RAY * shortest


def _known_names(plan: Plan) -> set[str] | None:
    """Returns None if the tables have been deleted, as they may be once a run is finished."""
    tables = [plan.tables[name] for name in plan.recipe.used_sources]
    if not all(source.is_done for source in tables):
        return None
    texts = held_out_names(plan.tasks) - plan.excluded
    return names_in_tables([source.folder for source in tables], texts)
