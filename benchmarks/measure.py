"""Describes the machine, times its matrix products, and profiles operators."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.profiler import profile

from keblm_ray.model.device import is_ampere_or_newer
from keblm_ray.train.profiling import Action, seconds

Result = TypeVar("Result")


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"


def fastest_precision(device: torch.device) -> str:
    """Returns bf16 if the hardware has instructions for it, and otherwise fp32."""
    if device.type == "cuda":
        return "bf16" if is_ampere_or_newer(device) else "fp32"
    has_bf16 = any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    return "bf16" if has_bf16 else "fp32"


def afresh(function: Callable[..., Result], *arguments: object) -> Result:
    """Calls the function in a new process, so that earlier work cannot affect caches or heap."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def operator_shares(action: Action, device: torch.device) -> dict[str, float]:
    """Returns the share of the time of each operator that takes at least 1%, the slowest first."""
    with profile() as profiler:
        seconds(action, device)
    times = {
        event.key.removeprefix("aten::"): event.self_device_time_total
        if device.type == "cuda"
        else event.self_cpu_time_total
        for event in profiler.key_averages()
        if event.device_type.name == "CPU"  # A kernel is also listed under its operator.
    }
    shares = sorted(
        ((time / sum(times.values()), key) for key, time in times.items()), reverse=True
    )
    return {key: round(share, 3) for share, key in shares if share >= 0.01}


@cache
def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Returns the best FLOP/s of large matrix products, over several shapes, layouts and tries.

    On some CPUs a square of a power of two is much slower than BERT's own shapes.
    """
    scale, products = (8, 10) if device.type == "cuda" else (1, 2)
    rates = []
    for rows, inner, columns in [(1024, 1024, 1024), (2400, 768, 768), (2400, 3072, 768)]:
        a = torch.randn(rows * scale, inner * scale, device=device, dtype=dtype)
        b = torch.randn(inner * scale, columns * scale, device=device, dtype=dtype)
        for layout in [b, b.T.contiguous().T] * 5:
            taken = seconds(partial(_multiply, a, layout, products), device)
            rates.append(2 * a.numel() * b.shape[1] * products / taken)
    return max(rates)


def _multiply(a: Tensor, b: Tensor, times: int) -> None:
    for _ in range(times):
        torch.mm(a, b)
