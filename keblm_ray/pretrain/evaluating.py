"""A run's last step: its model, each adapter and its backbone answer the recipe's tasks."""

from dataclasses import replace
from functools import partial

import ray

from keblm_ray.cluster.address import cluster_address
from keblm_ray.cluster.connection import connected
from keblm_ray.cluster.side_by_side import side_by_side
from keblm_ray.data.exclusion import ExcludedNames
from keblm_ray.evaluation.answering import Contender
from keblm_ray.evaluation.comparing import Contest
from keblm_ray.evaluation.known_names import names_in
from keblm_ray.model.saved import open_model, plain_model
from keblm_ray.pretrain.plan import Plan
from keblm_ray.tasks.untuned import UntunedTask, held_out_names

MOST_WORDS_ON_THE_WAY = 50_000
"""A larger task is scored only at the end."""


def evaluate(plan: Plan) -> None:
    run = plan.run
    if plan.excluded:
        ExcludedNames(names=sorted(plan.excluded)).write(run.excluded_names(plan.final.fingerprint))
    if not plan.tasks:
        run.task_scores.delete()
        return
    contest = _contest(plan)
    _answer(plan, [each for each in contest.contenders if each.unanswered(plan.tasks)])
    contest.compare(plan.tasks, _known_names(plan)).write(run.task_scores)


def tasks_on_the_way(plan: Plan) -> list[UntunedTask]:
    """Those that a stage may score while it trains."""
    small = [task for task in plan.tasks if task.words <= MOST_WORDS_ON_THE_WAY]
    known = _known_names(plan) if small else None
    return [task.knowing(known or set()) for task in small]


def _contest(plan: Plan) -> Contest:
    """With backbones that every node can load. A joint model is a backbone itself."""
    saved, start = open_model(plan.run.model.uri), plan.final.backbone
    copy = plan.run.backbones / saved.backbone.fingerprint
    own = replace(saved.backbone, copy=copy) if plan.recipe.joint else start
    model = Contender("the model", replace(saved, backbone=own), saved.pooling, plan.run.answers)
    backbone = replace(model, saved=plain_model(start.public_name, start)).backbone()
    return Contest([model], [backbone], {name: model.alone(name) for name in saved.adapters})


def _answer(plan: Plan, contenders: list[Contender]) -> None:
    """On a cluster's nodes, since its driver may be small, and otherwise in this process."""
    device = None if plan.recipe.device == "auto" else plan.recipe.device
    has_cluster = cluster_address() or ray.is_initialized()
    if not (contenders and has_cluster):
        for contender in contenders:
            contender.answer(plan.tasks, device)
        return
    from keblm_ray.model.shipping import share_backbone

    for saved in filter(None, (each.saved for each in contenders)):
        share_backbone(saved.backbone)
    # A node may declare a GPU that it lacks, so each task chooses its device.
    on_node = "cpu" if device == "cpu" else None
    jobs = {each.label: partial(each.answer, device=on_node) for each in contenders}
    with connected() as cluster:
        side_by_side(cluster, jobs, plan.tasks, len(jobs), use_gpu=device != "cpu")


def _known_names(plan: Plan) -> set[str] | None:
    """None if the tables have been deleted, as they may be once a run is finished."""
    tables = [plan.tables[name] for name in plan.recipe.used_sources]
    if not all(each.is_done for each in tables):
        return None
    return names_in([each.folder for each in tables], held_out_names(plan.tasks) - plan.excluded)
