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


def half_type(device: torch.device, precision: Precision) -> torch.dtype | None:
    """That of matrix products, or None for float32. Most CPUs only emulate the others."""
    if precision == "auto" and device.type == "cuda":
        return torch.bfloat16 if is_ampere_or_newer(device) else torch.float16
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    dtype = half_type(device, precision)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def autocast_type(device: torch.device) -> torch.dtype | None:
    """The `half_type` that is in force."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def for_products(tensor: Tensor) -> Tensor:
    """Rounded once, as autocast would round it for each matrix product that reads it."""
    return tensor.to(autocast_type(tensor.device) or tensor.dtype)


def hold_in_half(frozen: nn.Module, dtype: torch.dtype) -> None:
    """Round the matrices once. Autocast would give the same values, at every pass."""
    for module in frozen.modules():
        if isinstance(module, nn.Linear):
            module.to(dtype)


def full_precision(tensor: Tensor) -> Tensor:
    """At least float32, for the sums and exponentials of a loss."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
