"""Time, memory and the machine's rate of matrix products, on a CPU or a GPU."""

import time
from collections.abc import Callable, Iterable
from itertools import accumulate

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from keblm_ray.model.device import is_ampere_or_newer

Action = Callable[[], object]


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"


def fastest_precision(device: torch.device) -> str:
    """bf16 where the hardware has instructions for it."""
    if device.type == "cuda":
        return "bf16" if is_ampere_or_newer(device) else "fp32"
    has_bf16 = any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    return "bf16" if has_bf16 else "fp32"


def seconds(action: Action, device: torch.device) -> float:
    _finish(device)
    start = time.perf_counter()
    action()
    _finish(device)
    return time.perf_counter() - start


def bytes_held(tensors: Iterable[Tensor]) -> int:
    """Views and tied weights count once."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def peak_bytes(action: Action, device: torch.device) -> int:
    """The most that torch has allocated during `action`, over what it had before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action()
    assert profiler.profiler is not None
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def operator_shares(action: Action, device: torch.device) -> dict[str, float]:
    """The operators that take at least 1% of the time, the slowest first."""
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


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP a second of large matrix products: the best of several tries and two layouts."""
    size, products = (8192, 10) if device.type == "cuda" else (2048, 2)
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)
    best = min(
        seconds(lambda b=b: [a @ b for _ in range(products)], device)  # type: ignore[misc]
        for b in [b, b.T] * 5
    )
    return 2 * size**3 * products / best


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
