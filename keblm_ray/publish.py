"""Assembling `model/` from the finished stages. It loads with the stock libraries."""

from pathlib import Path, PurePosixPath

from keblm_ray.card import model_card
from keblm_ray.data.batches import new_tokens
from keblm_ray.model.manifest import (
    AdapterEntry,
    JointEntry,
    Manifest,
    SourceEntry,
    holds,
    replacing,
)
from keblm_ray.plan import Plan
from keblm_ray.recipe import JOINT, KNOWLEDGE
from keblm_ray.storage import Location


def publish_model(plan: Plan) -> None:
    if not holds(plan.run.model, manifest := _manifest(plan)):
        with replacing(plan.run.model, manifest) as draft:
            if manifest.joint:
                _assemble_whole(plan, manifest.joint, draft)
            else:
                _assemble_adapters(plan, draft)
            (draft / "README.md").write_bytes(model_card(manifest, plan.final.result()).encode())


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
        backbone=backbone.name if backbone.revision else Path(backbone.name).name,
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
                path=PurePosixPath(each.source.path.partition("?")[0]).name,
                files=len(each.files),
                fingerprint=each.folder.name,
            )
            for name, each in plan.tables.items()
            if name in used
        },
    )
