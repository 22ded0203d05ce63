"""Reading and setting what a module trains."""

import torch
from torch import Tensor, nn


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def copy_weights(weights: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    """On the host, each with memory of its own, as safetensors needs them."""
    return {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}


@torch.no_grad()
def load_weights(weights: dict[str, nn.Parameter], stored: dict[str, Tensor]) -> None:
    for name, weight in weights.items():
        weight.copy_(stored[name])


def set_dropout(modules: nn.Module, rate: float) -> None:
    for module in modules.modules():
        if isinstance(module, nn.Dropout):
            module.p = rate
        elif hasattr(module, "dropout_prob"):  # Where SDPA's attention keeps its rate.
            module.dropout_prob = rate  # type: ignore[assignment]
