"""Writes models, in the formats of transformers and `adapters`."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors.torch
import torch
from pydantic import Field

from keblm_ray.model.backbone import Backbone
from keblm_ray.model.fused import ADAPTER_WEIGHTS, BACKBONE, FUSION, FUSION_WEIGHTS, FusedModel
from keblm_ray.model.huggingface import load_config, load_tokenizer
from keblm_ray.model.manifest import MODULES, TASK_HEAD
from keblm_ray.model.sentence_files import write_modules
from keblm_ray.model.weights import copy_weights, save_trained
from keblm_ray.store import Location, Record
from keblm_ray.store.record import Checksums, checksums_of, damaged_files


def save_route(fused: FusedModel, route: str, folder: Location) -> None:
    """Saves what the route goes through: one adapter, the fusion, or the backbone and its heads."""
    with folder.uploading() as local:
        if route == BACKBONE:
            fused.model.save_pretrained(local)
        elif route == FUSION:
            setup = fused.library_setup(route)
            fused.model.save_adapter_fusion(str(local), setup, use_safetensors=True)
        else:
            fused.model.save_adapter(str(local), route, with_head=False, use_safetensors=True)


def save_pretrained(
    backbone: Backbone,
    routes: Mapping[str, Location],
    heads: Mapping[str, Location],
    new_tokens: Sequence[str],
    folder: Location,
) -> None:
    """Fills a model's folder from the files that each stage saved when it ended."""
    _save_modules(backbone, folder)
    for name, file in heads.items():
        if file.exists():
            (folder / f"heads/{name}.safetensors").write_bytes(file.read_bytes())
    if BACKBONE in routes:  # The folder is then itself a Hugging Face model.
        routes[BACKBONE].copy_to(folder)
        _save_tokenizer(backbone, folder, new_tokens)
        return
    for route, weights in routes.items():
        weights.copy_to(folder / ("fusion" if route == FUSION else f"adapters/{route}"))
    _save_tokenizer(backbone, folder / "tokenizer")
    if backbone.revision is None:
        with (folder / "backbone").uploading() as local:
            copy_backbone(Path(backbone.name), local)
        _save_tokenizer(backbone, folder / "backbone")


def save_finetuned(fused: FusedModel, folder: Location, with_backbone: bool) -> None:
    for name in fused.adapters:
        save_route(fused, name, folder / f"adapters/{name}")
    if fused.adapters:
        save_route(fused, FUSION, folder / "fusion")
    save_trained(fused.head, folder / TASK_HEAD)
    _save_modules(fused.backbone, folder)
    _save_tokenizer(fused.backbone, folder / "tokenizer")
    if with_backbone:  # Its masked-LM head no longer fits it, and is left out.
        weights = {
            name: weight
            for name, weight in fused.model.base_model.named_parameters(
                fused.model.base_model_prefix
            )
            if ADAPTER_WEIGHTS not in name and FUSION_WEIGHTS not in name
        }
        with (folder / "backbone").uploading() as local:
            fused.model.config.save_pretrained(local)
            file = local / "model.safetensors"
            safetensors.torch.save_file(copy_weights(weights), file, {"format": "pt"})
        _save_tokenizer(fused.backbone, folder / "backbone")


class _StagedBackbone(Record):
    checksums: Checksums = Field({})


def stage_backbone(backbone: Backbone) -> None:
    """Stores the copy that a cluster's workers load, of a folder that only the driver has."""
    if not (copy := backbone.copy):
        return
    staged = _StagedBackbone.find_whole(copy / "copy.json")
    if not staged or damaged_files(copy, staged.checksums):
        (copy / "copy.json").delete()
        with copy.uploading() as local:
            copy_backbone(Path(backbone.name), local)
        _StagedBackbone(checksums=checksums_of(copy, copy.files())).write(copy / "copy.json")


def copy_backbone(folder: Path, target: Path) -> None:
    """Copies a backbone's configuration and weights, the weights as safetensors."""
    published = sorted(folder.glob("model*.safetensors*"))
    # An old config.json has no `model_type`, which was read off the folder's name. So it is saved.
    load_config(str(folder), None).save_pretrained(target)
    for file in published:
        shutil.copyfile(file, target / file.name)
    if not published:
        weights = {
            name: weight.contiguous().clone()  # safetensors takes no tied weights.
            for file in folder.glob("pytorch_model*.bin")
            for name, weight in torch.load(file, map_location="cpu", weights_only=True).items()
        }
        safetensors.torch.save_file(weights, target / "model.safetensors", {"format": "pt"})


def _save_modules(backbone: Backbone, folder: Location) -> None:
    if backbone.modules:
        write_modules(backbone.modules, backbone, folder / MODULES)


def _save_tokenizer(backbone: Backbone, folder: Location, new_tokens: Sequence[str] = ()) -> None:
    tokenizer = load_tokenizer(backbone.name, backbone.revision)
    if new_tokens:
        added = {"additional_special_tokens": list(new_tokens)}
        tokenizer.add_special_tokens(added, replace_additional_special_tokens=False)
    with folder.uploading() as local:
        tokenizer.save_pretrained(local)
