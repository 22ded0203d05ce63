"""Moving host arrays to the device, and choosing the precision of arithmetic there."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

Precision = Literal["auto", "bf16", "fp32"]


def to_device(array: np.ndarray, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A copy that a GPU receives without making the host wait."""
    tensor = torch.tensor(array, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def is_ampere_or_newer(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    """`auto` is bf16 on a GPU that has it, and fp32 elsewhere: most CPUs only emulate bf16."""
    bf16 = is_ampere_or_newer(device) if precision == "auto" else precision == "bf16"
    return torch.autocast(device.type, torch.bfloat16, enabled=bf16)


def full_precision(tensor: Tensor) -> Tensor:
    """At least float32, for the sums and exponentials of a loss."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
