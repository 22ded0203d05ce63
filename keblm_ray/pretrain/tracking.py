"""Describes a run for its trackers."""

from keblm_ray.config.training import Execution
from keblm_ray.pretrain.plan import Plan
from keblm_ray.runs.recipe import CONSOLIDATE, EXECUTION_KEYS, JOINT, key_of
from keblm_ray.runs.results import Comparison
from keblm_ray.trackers.record import TrackerRecord, Value, plain_settings


def tracker_record(plan: Plan) -> TrackerRecord:
    root = f"{plan.run.root.path}/"
    return TrackerRecord(
        name=plan.run.root.name,
        model=plan.final.fingerprint,
        settings=_settings(plan),
        curves={stage.name: stage.folder.path.removeprefix(root) for stage in plan.stages},
        scores=_scores(plan) if plan.is_done else {},
    )


def _settings(plan: Plan) -> dict[str, Value]:
    """Returns the keys that decide the model. Files and folders go by their fingerprints."""
    recipe, backbone, execution = plan.recipe, plan.backbone, Execution.model_fields
    unused = {*recipe.other_keys, *EXECUTION_KEYS, CONSOLIDATE, JOINT}
    settings = plain_settings(recipe, without=unused)
    settings["backbone"] = backbone.name if backbone.revision else backbone.fingerprint
    if backbone.revision:
        settings["revision"] = backbone.revision
    if plan.start:
        settings["start_from"] = plan.start.model.manifest.fingerprint
    for name in recipe.used_sources:
        settings |= plain_settings(recipe.sources[name], f"sources.{name}.")
        settings[f"sources.{name}.format"] = recipe.sources[name].format
        settings[f"sources.{name}.fingerprint"] = plan.tables[name].folder.name
    for name, objective in recipe.stages.items():
        settings |= plain_settings(objective, f"{key_of(name)}.", without=execution)
        settings[f"{key_of(name)}.{objective.sources_key}"] = ", ".join(recipe.sources_of(name))
    return settings


def _scores(plan: Plan) -> dict[str, float]:
    result = plan.final.result()
    scores = {f"backbone/{metric}": value for metric, value in result.before.items()}
    scores |= {f"model/{metric}": value for metric, value in result.after.items()}
    comparison = Comparison.find_whole(plan.run.task_scores)
    if comparison and comparison.models == [plan.final.fingerprint]:
        for score in comparison.scores:
            scores[f"backbone/{score.task}/{score.metric}"] = score.baseline
            scores[f"model/{score.task}/{score.metric}"] = score.model
    return scores
