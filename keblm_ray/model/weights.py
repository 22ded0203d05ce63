"""Moves weights between files and torch's modules, without transformers."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from keblm_ray.model.backbone import Layout, ModelConfig
from keblm_ray.store import Location

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": partial(nn.GELU, "tanh"),
    "gelu_pytorch_tanh": partial(nn.GELU, "tanh"),
    "relu": nn.ReLU,
}
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
"""transformers looks for them in this order."""
_IN_THE_BASE_MODEL = re.compile(
    r"(?:\w+\.)??((?:embeddings\w*|encoder|transformer|layers|final_norm)\..*)"
)


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def copy_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies them to the host, each into memory of its own, as safetensors needs them."""
    return {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}


@torch.no_grad()
def load_weights(weights: dict[str, nn.Parameter], stored: dict[str, Tensor]) -> None:
    for name, weight in weights.items():
        weight.copy_(stored[name])


def save_trained(module: nn.Module, file: Location) -> None:
    """Saves the weights that train in `module`. If none does, it writes no file."""
    if weights := copy_weights(trainable(module)):
        file.write_bytes(safetensors.torch.save(weights))


def load_trained(module: nn.Module, file: Location) -> None:
    """Loads what `save_trained` has saved."""
    if weights := trainable(module):
        load_weights(weights, safetensors.torch.load(file.read_bytes()))


def read_base_weights(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".bin":
        return by_base_name(torch.load(file, map_location="cpu", weights_only=True))
    return by_base_name(safetensors.torch.load_file(file))


def by_base_name(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Names weights as the base model does, without a prefix such as `bert.`, and drops heads."""
    weights = {}
    for stored_name, weight in stored.items():
        if match := _IN_THE_BASE_MODEL.fullmatch(stored_name):
            # Checkpoints that came from TensorFlow have these names for a norm's weights.
            name = match[1].replace("LayerNorm.gamma", "LayerNorm.weight")
            weights[name.replace("LayerNorm.beta", "LayerNorm.bias")] = weight
    return weights


def config_of(model: Any, folder: Path) -> ModelConfig | None:
    """Returns what a `TorchBackbone` needs to equal `model`, which was loaded from `folder`.

    It returns None if only transformers can load it, as when its weights are in several files.
    """
    config, base = model.config, model.base_model
    keys = "hidden_activation", "hidden_act", "activation"
    activation = next(getattr(config, key) for key in keys if hasattr(config, key))
    file = next((name for name in WEIGHT_FILES if (folder / name).exists()), None)
    is_sharded = (folder / "model.safetensors.index.json").exists()
    if not file or is_sharded or activation not in ACTIVATIONS:
        return None
    names = tuple(name for name, _ in base.named_parameters())
    if not read_base_weights(folder / file).keys() >= set(names):
        return None
    eps = next(module.eps for module in base.modules() if isinstance(module, nn.LayerNorm))
    stated: Any = {field.name: getattr(config, field.name, None) for field in fields(ModelConfig)}
    stated |= {"weights_file": file, "weight_names": names}
    return ModelConfig(**stated | {"activation": activation, "layer_norm_eps": eps})


class TorchBackbone(nn.Module):
    """Stands in for a model of transformers, with all that the padding-free path reads of one.

    It is a tree of torch's own modules, which has the shape of its weights' names.
    """

    def __init__(self, config: ModelConfig, layout: Layout, weights: dict[str, Tensor]) -> None:
        super().__init__()
        base: Any = _module_tree(weights, "", config.layer_norm_eps)
        base.config = config
        base.embeddings.dropout = base.embeddings.drop = nn.Dropout(0)  # ModernBERT has the second.
        for layer in layout.layers(base):
            layer.set_submodule(layout.activation, ACTIVATIONS[config.activation]())
        self.config, self.base_model = config, base

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def _module_tree(weights: dict[str, Tensor], name: str, eps: float) -> nn.Module:
    """Builds the module called `name`, from weights that are named from that module down."""
    if "weight" in weights:
        return _leaf_module(weights, name, eps)
    by_child: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, weight in weights.items():
        child, _, rest = key.partition(".")
        by_child[child][rest] = weight
    children = {child: _module_tree(below, child, eps) for child, below in by_child.items()}
    if "0" in children and name not in ("adapters", "adapter_fusion_layer"):
        return nn.ModuleList(children[str(index)] for index in range(len(children)))
    return nn.ModuleDict(children)


def _leaf_module(weights: dict[str, Tensor], name: str, eps: float) -> nn.Module:
    # The module is made small, which spares its random start, and then gets its weights.
    module: nn.Module
    if weights["weight"].ndim == 1:
        module = nn.LayerNorm(len(weights["weight"]), eps)
    elif name.endswith("_embeddings"):
        module = nn.Embedding(1, 1)
        module.num_embeddings = len(weights["weight"])
    else:
        module = nn.Linear(1, 1, bias=False)
    for key, weight in weights.items():
        setattr(module, key, nn.Parameter(weight.to(torch.float32, copy=True), requires_grad=False))
    return module
