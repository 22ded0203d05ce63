"""Scores a run's model, each adapter and its backbone on the recipe's tasks."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from keblm_ray.cluster.connection import connected
from keblm_ray.cluster.parallel import run_parallel
from keblm_ray.cluster.startup import has_ray
from keblm_ray.data.building import ExcludedNames
from keblm_ray.evaluation.comparison import EvalGroup, EvalModel, names_in_tables
from keblm_ray.model.loader import SavedModel
from keblm_ray.pretrain.plan import Plan
from keblm_ray.sources.base import Source
from keblm_ray.tasks.annotation import Annotation
from keblm_ray.tasks.evaluator import Evaluator, held_out_names

MOST_WORDS_DURING_TRAINING = 50_000
"""A larger task is scored only at the end."""


def score_tasks(plan: Plan) -> None:
    """Stores the comparison of the published model with its backbone."""
    run = plan.run
    if plan.excluded:
        ExcludedNames(names=sorted(plan.excluded)).write(run.excluded_names(plan.final.fingerprint))
    if not plan.tasks:
        run.task_scores.delete()
        return
    group = _group(plan)
    _predict(plan, [member for member in group.members if member.pending(plan.tasks)])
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


def run_near_models(plan: Plan, jobs: Mapping[str, Callable[..., None]], shared: object) -> None:
    """Calls each job with `shared` and a `device`, on a cluster's nodes or else right here.

    A cluster's driver may be small. Each job is under its label.
    """
    device = None if plan.recipe.device == "auto" else plan.recipe.device
    if not (jobs and has_ray()):
        for job in jobs.values():
            job(shared, device=device)
        return
    # A node may declare a GPU that it lacks, so each task chooses its device.
    on_node = [partial(job, device="cpu" if device == "cpu" else None) for job in jobs.values()]
    with connected() as cluster:
        options = cluster.model_task_options(len(jobs), use_gpu=device != "cpu")
        run_parallel(on_node, shared, labels=list(jobs), **options)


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
    if models and has_ray():
        from keblm_ray.model.saving import stage_backbone

        for saved in filter(None, (model.saved for model in models)):
            stage_backbone(saved.backbone)
    tasks = [_with_shared_dictionary(plan, task) for task in plan.tasks] if models else []
    run_near_models(plan, {model.label: model.predict for model in models}, tasks)


def _known_names(plan: Plan) -> set[str] | None:
    """Returns None if the tables have been deleted, as they may be once a run is finished."""
    tables = [plan.tables[name] for name in plan.recipe.used_sources]
    if not all(source.is_done for source in tables):
        return None
    texts = held_out_names(plan.tasks) - plan.excluded
    return names_in_tables([source.folder for source in tables], texts)
