"""Measures the time and the memory that some work takes, on a CPU or a GPU."""

import gc
import os
import resource
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from itertools import accumulate

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

Action = Callable[[], object]


def seconds(action: Action, device: torch.device) -> float:
    _synchronize(device)
    start = time.perf_counter()
    action()
    _synchronize(device)
    return time.perf_counter() - start


def bytes_held(tensors: Iterable[Tensor]) -> int:
    """Returns the size of the tensors. Views and tied weights count once."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def peak_bytes(action: Action, device: torch.device) -> int:
    """Returns the most that torch has allocated during `action`, over what it had before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would print a line at each start and stop.
    warnings.filterwarnings("ignore", "Warning: Profiler clears")  # torch 2.11 always says so.
    gc.disable()  # The profiler would warn if older tensors were collected while it runs.
    try:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            action()
    finally:
        gc.enable()
    assert profiler.profiler is not None
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def process_peak_bytes(device: torch.device) -> int:
    """Returns the most that this process has ever held on its GPU, or else on the host."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
