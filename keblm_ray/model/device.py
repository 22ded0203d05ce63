"""Moving host arrays to the device, and choosing the precision of arithmetic there."""

import numpy as np
import torch
from torch import Tensor, nn

from keblm_ray.config.training import Precision
from keblm_ray.errors import InputError


def choose_device(name: str | None = None) -> torch.device:
    """By default a GPU, if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError("device: it should be cpu, cuda, or one GPU such as cuda:1.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device: torch sees {torch.cuda.device_count()} GPUs here.")
    return device


def to_device(array: np.ndarray, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A copy that a GPU receives from pinned memory, without making the host wait."""
    tensor = torch.tensor(array, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def is_ampere_or_newer(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def uses_bf16(device: torch.device, precision: Precision) -> bool:
    """`auto` is bf16 on a GPU that has it, and fp32 elsewhere: most CPUs only emulate bf16."""
    return is_ampere_or_newer(device) if precision == "auto" else precision == "bf16"


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=uses_bf16(device, precision))


def for_products(tensor: Tensor) -> Tensor:
    """Rounded once, as autocast would round it for each matrix product that reads it."""
    return tensor.bfloat16() if torch.is_autocast_enabled(tensor.device.type) else tensor


def hold_in_bf16(frozen: nn.Module) -> None:
    """Round the matrices once. Autocast would give the same values, at every pass."""
    for module in frozen.modules():
        if isinstance(module, nn.Linear):
            module.bfloat16()


def full_precision(tensor: Tensor) -> Tensor:
    """At least float32, for the sums and exponentials of a loss."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
