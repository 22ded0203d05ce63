"""A fused model from the libraries' modules. New parts draw from torch's random state."""

import json
from collections.abc import Mapping
from typing import Literal

import torch
from adapters import SeqBnConfig
from adapters.composition import Fuse
from torch import nn
from transformers import PreTrainedModel

from keblm_ray.model.backbone import Backbone
from keblm_ray.model.fused import BACKBONE, FUSION, FusedModel
from keblm_ray.model.loading import load_model
from keblm_ray.model.saved import SavedModel
from keblm_ray.store import Location


def assemble(
    model: PreTrainedModel,
    head: nn.Module,
    backbone: Backbone,
    device: torch.device,
    adapters: Mapping[str, Location | int],
    fusion: Location | Literal["new"] | None = None,
) -> FusedModel:
    """Adds adapters and a fusion to the backbone's `model`, all of which is then frozen.

    Each adapter is the folder of a trained one, or the reduction factor of a new one.
    """
    for name, adapter in adapters.items():
        if isinstance(adapter, int):
            model.add_adapter(name, SeqBnConfig(reduction_factor=adapter))
        else:
            with adapter.downloaded() as folder:
                model.load_adapter(str(folder), with_head=False, use_safetensors=True)
    if isinstance(fusion, Location):
        with fusion.downloaded() as folder:
            model.load_adapter_fusion(str(folder), use_safetensors=True)
    elif fusion == "new":
        model.add_adapter_fusion(Fuse(*adapters), "dynamic")
    route = FUSION if fusion else next(iter(adapters), BACKBONE)
    return FusedModel(model.requires_grad_(False), head, backbone, list(adapters), route).to(device)


def assemble_saved(saved: SavedModel, head: nn.Module, device: torch.device) -> FusedModel:
    adapters: dict[str, Location | int] = {}
    for name in saved.adapters:
        adapters[name] = folder = saved / f"adapters/{name}"
        if not saved.has_trained_adapters:
            stored = json.loads((folder / "adapter_config.json").read_bytes())
            adapters[name] = stored["config"]["reduction_factor"]
    fusion: Location | Literal["new"] | None = None
    if adapters:
        fusion = saved / "fusion" if saved.has_trained_fusion else "new"
    return assemble(load_model(saved.backbone), head, saved.backbone, device, adapters, fusion)
