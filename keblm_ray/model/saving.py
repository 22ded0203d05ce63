"""The one place where a model is written, in the formats of transformers and `adapters`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors.torch
from torch import nn

from keblm_ray.model.backbone import Backbone
from keblm_ray.model.fused import ADAPTER_WEIGHTS, BACKBONE, FUSION, FUSION_WEIGHTS, FusedModel
from keblm_ray.model.loading import export_backbone, load_tokenizer
from keblm_ray.model.manifest import TASK_HEAD
from keblm_ray.model.parameters import copy_weights, trainable
from keblm_ray.store import Location


def save_route(fused: FusedModel, route: str, folder: Location) -> None:
    """What the route goes through: one adapter, the fusion, or the backbone with its own heads."""
    with folder.uploading() as local:
        if route == BACKBONE:
            fused.model.save_pretrained(local)
        elif route == FUSION:
            setup = fused.library_setup(route)
            fused.model.save_adapter_fusion(str(local), setup, use_safetensors=True)
        else:
            fused.model.save_adapter(str(local), route, with_head=False, use_safetensors=True)


def save_head(head: nn.Module, file: Location) -> None:
    """Only what trains in it is saved, and no file if nothing does."""
    if weights := copy_weights(trainable(head)):
        file.write_bytes(safetensors.torch.save(weights))


def save_finetuned(fused: FusedModel, folder: Location, with_backbone: bool) -> None:
    for name in fused.adapters:
        save_route(fused, name, folder / f"adapters/{name}")
    if fused.adapters:
        save_route(fused, FUSION, folder / "fusion")
    save_head(fused.head, folder / TASK_HEAD)
    _save_tokenizer(fused.backbone, folder / "tokenizer")
    if with_backbone:  # Without the masked-LM head, which no longer fits it.
        named = fused.model.base_model.named_parameters(fused.model.base_model_prefix)
        own = {k: w for k, w in named if ADAPTER_WEIGHTS not in k and FUSION_WEIGHTS not in k}
        with (folder / "backbone").uploading() as local:
            fused.model.config.save_pretrained(local)
            file = local / "model.safetensors"
            safetensors.torch.save_file(copy_weights(own), file, {"format": "pt"})
        _save_tokenizer(fused.backbone, folder / "backbone")


def save_pretrained(
    backbone: Backbone,
    routes: Mapping[str, Location],
    heads: Mapping[str, Location],
    new_tokens: Sequence[str],
    folder: Location,
) -> None:
    """From the files that `save_route` and `save_head` wrote when each stage ended."""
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
            export_backbone(Path(backbone.name), local)
        _save_tokenizer(backbone, folder / "backbone")


def _save_tokenizer(backbone: Backbone, folder: Location, new_tokens: Sequence[str] = ()) -> None:
    tokenizer = load_tokenizer(backbone.name, backbone.revision)
    if new_tokens:
        added = {"additional_special_tokens": list(new_tokens)}
        tokenizer.add_special_tokens(added, replace_additional_special_tokens=False)
    with folder.uploading() as local:
        tokenizer.save_pretrained(local)
