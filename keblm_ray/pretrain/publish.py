"""Assembles `model/` from the finished stages, and repairs a stage's weights from it."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from keblm_ray.config.training import Execution
from keblm_ray.data.batches import new_tokens
from keblm_ray.data.prepared_source import PreparedSource
from keblm_ray.data.shards import Runner, run_here
from keblm_ray.errors import DamageError
from keblm_ray.model.manifest import (
    CARD,
    MANIFEST,
    AdapterEntry,
    JointEntry,
    Manifest,
    SourceEntry,
    copy_model,
    model_card,
    replacing,
    write_card,
)
from keblm_ray.pretrain.plan import Plan
from keblm_ray.runs import migrate
from keblm_ray.runs.recipe import CONSOLIDATE, EXECUTION_KEYS, JOINT
from keblm_ray.runs.stage import Stage, score_changes
from keblm_ray.store import Location, fingerprint
from keblm_ray.store.record import damaged_files, has_checksum

log = logging.getLogger(__name__)


def publish_model(plan: Plan, run: Runner = run_here) -> None:
    """Writes `model/`, which loads with the stock libraries, unless it is there and whole.

    `run` calls the part that imports transformers.
    """
    manifest = _manifest(plan)
    if not manifest.is_in(plan.run.model):
        require_weights(plan)
        with replacing(plan.run.model, manifest) as draft:
            run([partial(_assemble, plan.stages, bool(plan.recipe.joint), draft)])
            write_card(plan.run.model, _card(plan, manifest))
        return
    for stage in plan.stages:
        _repair(stage, plan.run.model)
    if not (plan.run.model / CARD).exists():
        write_card(plan.run.model, _card(plan, manifest))


def back_up_model(plan: Plan) -> None:
    """Copies the run's model to where no later one replaces it, if it was made from other data."""
    run, manifest = plan.run, Manifest.find_whole(plan.run.model / MANIFEST)
    if manifest and (plan.stale or _has_other_inputs(plan, manifest)):
        copy = run.earlier_models / manifest.fingerprint
        copy_model(run.model, copy)
        log.warning(f"The earlier stages are kept, and the earlier model is now also in {copy}.")


def _has_other_inputs(plan: Plan, manifest: Manifest) -> bool:
    start = [plan.start.model.manifest.fingerprint] if plan.start else []
    if start != [entry.fingerprint for entry in manifest.started_from[:1]]:
        return True
    shared = plan.tables.keys() & manifest.sources.keys()
    return any(
        plan.tables[name].folder.name != manifest.sources[name].fingerprint for name in shared
    )


def require_weights(plan: Plan) -> None:
    """Repairs what it can. Training the rest again may take hours, so that is left to the user."""
    for stage in plan.stages:
        if file := _repair(stage, plan.run.model):
            folders = " and ".join(dict.fromkeys(map(str, (stage.folder, plan.final.folder))))
            raise DamageError(file, f"Put it back, or delete {folders} to train again.")


def _repair(stage: Stage, model: Location) -> Location | None:
    """Copies a stage's damaged files back from `model/`, and returns one that has no copy there."""
    if not stage.is_done:
        return None
    checksums, lost = stage.result().checksums, []
    if not checksums:
        return migrate.damaged_stage_file(stage.weights, stage.head_file)
    for name in damaged_files(stage.folder, checksums):
        file = stage.folder / name
        alike = (model / path for path in model.files() if path.endswith(name.rpartition(".")[2]))
        if copy := next((other for other in alike if has_checksum(other, checksums[name])), None):
            file.write_bytes(copy.read_bytes())
            log.warning(f"{file} was missing or damaged, and is repaired from {copy}.")
        else:
            lost.append(file)
    return next(iter(lost), None)


def _assemble(stages: Sequence[Stage], is_joint: bool, folder: Location) -> None:
    # Imported only now: a run whose model is whole needs no transformers here.
    from keblm_ray.model.fused import BACKBONE, FUSION
    from keblm_ray.model.saving import save_pretrained

    final = stages[-1]
    route_of = {JOINT: BACKBONE, CONSOLIDATE: FUSION}
    routes = {route_of.get(stage.name, stage.name): stage.weights for stage in stages}
    heads = {"triples" if is_joint else stage.name: stage.head_file for stage in stages}
    save_pretrained(final.backbone, routes, heads, list(new_tokens(final).values()), folder)


def _card(plan: Plan, manifest: Manifest) -> str:
    rows = [(row.metric, row.before, row.after) for row in score_changes(plan.final.result())]
    titles = "Held-out metric", "Backbone", "This model"
    return model_card(manifest, plan.final.backbone.model_type, [titles, *rows])


def _manifest(plan: Plan) -> Manifest:
    backbone, recipe = plan.final.backbone, plan.recipe
    joint, results = None, {stage.name: stage.result() for stage in plan.stages}
    checksums = [result.checksums for result in results.values()]
    trained = (stage for stage in plan.stages if stage.name in recipe.adapters)
    adapters = {stage.name: AdapterEntry(**stage.objective.model_dump()) for stage in trained}
    if recipe.joint:
        text, knowledge = recipe.joint.sources or [], recipe.joint.knowledge or []
        joint = JointEntry(text=text, knowledge=knowledge, tokens=new_tokens(plan.final))
    return Manifest(
        pooling=plan.final.pooling,
        fingerprint=plan.final.fingerprint,
        backbone=backbone.public_name,
        revision=backbone.revision,
        adapters=adapters,
        joint=joint,
        sources={name: _source_entry(plan.tables[name]) for name in recipe.used_sources},
        recipe=_public_recipe(plan),
        started_from=plan.start.entries(recipe) if plan.start else [],
        table_rows={name: made.table_rows for name, made in results.items() if made.table_rows},
        trained=fingerprint(checksums) if any(checksums) else None,
    )


def _source_entry(tables: PreparedSource) -> SourceEntry:
    return SourceEntry(
        format=tables.source.format,
        path=tables.source.public_path,
        files=len(tables.files),
        fingerprint=tables.folder.name,
        licence=tables.source.stated_terms(),
    )


def _public_recipe(plan: Plan) -> dict[str, Any]:
    """Returns all that decided the weights, and nothing about the machines."""
    recipe, execution = plan.recipe, set(Execution.model_fields)
    exclude: dict[str, Any] = {name: execution | plan.unused_keys(name) for name in recipe.stages}
    adapters = {name: exclude.pop(name) for name in recipe.adapters}
    exclude |= {"adapters": adapters, "sources": {"__all__": {"licence", "sha256"}}}
    exclude |= dict.fromkeys([*EXECUTION_KEYS, "evaluate", *recipe.other_keys], True)
    fields = recipe.model_dump(mode="json", exclude=exclude, exclude_none=True)
    paths = {name: recipe.sources[name].public_path for name in recipe.used_sources}
    sources = {name: fields["sources"][name] | {"path": path} for name, path in paths.items()}
    if plan.start:
        fields["start_from"] = plan.start.model.name
    return fields | {"backbone": plan.final.backbone.public_name, "sources": sources}
