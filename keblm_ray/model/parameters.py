"""Reading and setting what a module trains."""

from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor, nn

from keblm_ray.store import Location


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def copy_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """On the host, each with memory of its own, as safetensors needs them."""
    return {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}


@torch.no_grad()
def load_weights(weights: dict[str, nn.Parameter], stored: dict[str, Tensor]) -> None:
    for name, weight in weights.items():
        weight.copy_(stored[name])


def load_trained(module: nn.Module, file: Location) -> None:
    """All that trains in the module, from a safetensors file. If nothing does, there is no file."""
    if weights := trainable(module):
        load_weights(weights, safetensors.torch.load(file.read_bytes()))
