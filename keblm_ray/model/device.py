"""Chooses a device and the precision of its arithmetic, and moves arrays and kernels to it."""

import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from keblm_ray.config.training import Precision
from keblm_ray.errors import InputError

NVIDIA_DRIVER = Path("/dev/nvidiactl")
SHARE_OF_MEMORY = 0.75
"""A pass is sized for this share of a GPU's free memory. The rest is for batches of longer texts,
and for the gaps between torch's blocks."""


def choose_device(name: str | None = None) -> torch.device:
    """Returns the named device, or by default an NVIDIA GPU if there is one that torch can use."""
    if cores := os.environ.get("SLURM_CPUS_ON_NODE"):  # Not every site enforces a job's share.
        torch.set_num_threads(min(int(cores), torch.get_num_threads()))
    try:
        device = torch.device(name or ("cuda" if has_usable_gpu() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise InputError("device: it should be cpu, cuda, one GPU such as cuda:1, or mps.")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise InputError("device: torch sees no Apple GPU here.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device: torch sees {torch.cuda.device_count()} GPUs here.")
    if device.type == "cuda":
        use_prebuilt_kernels()
    return device


def use_prebuilt_kernels() -> None:
    """Keeps torch from sending operators to Triton in eager mode, which needs a C compiler.

    torch 2.13 does that with each outer product in a batch, and has no fallback. The gradients of
    `adapters`' own fusion, and those of plain attention for one query, are such products.
    """
    if native := getattr(torch.backends, "python_native", None):  # torch 2.11 has none.
        native.triton.disable()


def has_usable_gpu() -> bool:
    """Returns whether torch can train on the first GPU that it sees."""
    return torch.cuda.is_available() and not _is_too_old(0)


def why_no_gpu() -> str | None:
    """Returns the reason, if this machine has a GPU that cannot train."""
    if torch.backends.mps.is_available():
        return "an Apple GPU cannot run DeepSpeed"
    if not torch.cuda.is_available():
        is_shown = NVIDIA_DRIVER.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
        return f"torch {torch.__version__} cannot reach the NVIDIA GPU" if is_shown else None
    count = torch.cuda.device_count()
    for index in filter(_is_too_old, range(count)):
        advice = ". To use the others, hide it with CUDA_VISIBLE_DEVICES" if count > 1 else ""
        name = torch.cuda.get_device_name(index)
        return f"the {name} is too old for torch {torch.__version__}{advice}"
    return None


def _is_too_old(index: int) -> bool:
    built_for = [int(n) for n in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    major, minor = torch.cuda.get_device_capability(index)
    return 10 * major + minor < min(built_for, default=0)


def to_device(array: np.ndarray, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Copies an array to the device. A GPU gets it from pinned memory, so the host never waits."""
    tensor = torch.tensor(array, dtype=dtype)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def is_ampere_or_newer(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def half_type(device: torch.device, precision: Precision) -> torch.dtype | None:
    """Returns the type of matrix products, or None for float32. Most CPUs emulate the others."""
    if precision == "auto" and device.type == "cuda":
        return torch.bfloat16 if is_ampere_or_newer(device) else torch.float16
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    return autocast_to(device, half_type(device, precision))


def autocast_to(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def autocast_type(device: torch.device) -> torch.dtype | None:
    """Returns the `half_type` that is in force."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def for_products(tensor: Tensor) -> Tensor:
    """Rounds a tensor once, as autocast would round it for each matrix product that reads it."""
    return tensor.to(autocast_type(tensor.device) or tensor.dtype)


def hold_in_half(frozen: nn.Module, dtype: torch.dtype) -> None:
    """Rounds the matrices once. Autocast would give the same values, at every pass."""
    for module in frozen.modules():
        if isinstance(module, nn.Linear):
            module.to(dtype)


def full_precision(tensor: Tensor) -> Tensor:
    """Widens a tensor to at least float32, for the sums and exponentials of a loss."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@cache
def compiled(function: Callable) -> Callable:
    """Compiles a function that treats each row alone, so that one graph serves any batch."""
    return torch.compile(function, fullgraph=True)


def any_rows(tensor: Tensor) -> Tensor:
    """Tells the compiler that the next batch will have another number of rows."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor
