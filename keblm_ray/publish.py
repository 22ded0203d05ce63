"""Assembling `model/` from the finished stages. It loads with the stock libraries."""

from pathlib import Path
from typing import Any

from keblm_ray.data.batches import new_tokens
from keblm_ray.metrics import gains
from keblm_ray.model.card import model_card
from keblm_ray.model.manifest import (
    AdapterEntry,
    JointEntry,
    Manifest,
    SourceEntry,
    holds,
    replacing,
)
from keblm_ray.objectives.training import Execution
from keblm_ray.plan import Plan
from keblm_ray.recipe import CONSOLIDATE, JOINT, KNOWLEDGE
from keblm_ray.storage import Location


def publish_model(plan: Plan) -> None:
    if not holds(plan.run.model, manifest := _manifest(plan)):
        with replacing(plan.run.model, manifest) as draft:
            if manifest.joint:
                _assemble_whole(plan, manifest.joint, draft)
            else:
                _assemble_adapters(plan, draft)
            rows = [(row.metric, row.before, row.after) for row in gains(plan.final.result())]
            scores = [("Held-out metric", "Backbone", "This model"), *rows]
            (draft / "README.md").write_bytes(model_card(manifest, scores))


def _assemble_whole(plan: Plan, joint: JointEntry, folder: Location) -> None:
    from keblm_ray.model.loading import load_tokenizer

    stage = plan.final
    stage.weights.copy_to(folder)
    if stage.head_file.exists():
        (folder / "heads/triples.safetensors").write_bytes(stage.head_file.read_bytes())
    tokenizer = load_tokenizer(stage.backbone.name, stage.backbone.revision)
    tokens = {"additional_special_tokens": list(joint.tokens.values())}
    tokenizer.add_special_tokens(tokens, replace_additional_special_tokens=False)
    with folder.uploading() as local:
        tokenizer.save_pretrained(local)


def _assemble_adapters(plan: Plan, folder: Location) -> None:
    from keblm_ray.model.loading import export_backbone, load_tokenizer

    backbone = plan.final.backbone
    for stage in plan.stages:
        stage.weights.copy_to(folder / ("fusion" if stage.adapters else f"adapters/{stage.name}"))
        if stage.head_file.exists():
            (folder / f"heads/{stage.name}.safetensors").write_bytes(stage.head_file.read_bytes())
    tokenizer = load_tokenizer(backbone.name, backbone.revision)
    with (folder / "tokenizer").uploading() as local:
        tokenizer.save_pretrained(local)
    if backbone.revision is None:
        with (folder / "backbone").uploading() as local:
            export_backbone(Path(backbone.name), local)
            tokenizer.save_pretrained(local)


def _manifest(plan: Plan) -> Manifest:
    backbone, recipe = plan.final.backbone, plan.recipe
    used = {
        source
        for stage in recipe.feeds
        for source in recipe.sources_of(stage) + recipe.namers_of(stage)
    }
    return Manifest(
        fingerprint=plan.final.fingerprint,
        backbone=backbone.public_name,
        revision=backbone.revision,
        adapters={
            stage.name: AdapterEntry(**stage.objective.model_dump()) for stage in plan.adapters
        },
        joint=JointEntry(
            text=recipe.sources_of(JOINT),
            knowledge=recipe.sources_of(KNOWLEDGE) if plan.final.knowledge else [],
            tokens=new_tokens(plan.final),
        )
        if recipe.joint
        else None,
        sources={
            name: SourceEntry(
                format=each.source.format,
                path=each.source.public_path,
                files=len(each.files),
                fingerprint=each.folder.name,
                licence=each.source.stated_terms(),
            )
            for name, each in plan.tables.items()
            if name in used
        },
        recipe=_public_recipe(plan, used),
    )


def _public_recipe(plan: Plan, sources: set[str]) -> dict[str, Any]:
    """All that decided the weights, and nothing about the machines."""
    recipe, execution = plan.recipe, set(Execution.model_fields)
    exclude: dict[str, Any] = {
        "adapters": {"__all__": execution},
        CONSOLIDATE: execution,
        JOINT: execution,
        **dict.fromkeys(["device", "cpus_per_worker", *recipe.other_keys], True),
    }
    return recipe.model_dump(mode="json", exclude=exclude, exclude_none=True) | {
        "backbone": plan.final.backbone.public_name,
        "sources": {
            name: each.model_dump(mode="json", exclude={"licence"}, exclude_none=True)
            | {"path": each.public_path}
            for name, each in recipe.sources.items()
            if name in sources
        },
    }
