"""Runs a function in a child process, and measures its time and memory."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from benchmarks.scaling import cap_object_store, memory_of_children


@dataclass
class Usage:
    seconds: float = 0
    """This time includes the start of Python and of Ray."""
    peak_memory_mb: int = 0

    def __add__(self, later: "Usage") -> "Usage":
        return Usage(self.seconds + later.seconds, max(self.peak_memory_mb, later.peak_memory_mb))

    def as_line(self) -> dict[str, int]:
        return {"seconds": round(self.seconds), "peak_memory_mb": self.peak_memory_mb}


def watched(
    action: Callable[[], object], each_second: Callable[[Usage], object] = lambda usage: None
) -> Usage:
    """Runs `action` in a child process, which is killed with its Ray if `each_second` is true."""
    cap_object_store()
    usage, start = Usage(), time.perf_counter()
    with tempfile.TemporaryDirectory() as temporary:  # A Ray that is killed leaves its files.
        child = multiprocessing.get_context("spawn").Process(target=_run, args=(action, temporary))
        child.start()
        is_running = True
        try:
            while is_running:
                child.join(1)
                is_running = child.is_alive()
                usage.seconds = time.perf_counter() - start
                usage.peak_memory_mb = max(usage.peak_memory_mb, round(memory_of_children() / 1e6))
                if each_second(usage):
                    return usage
        finally:
            if child.is_alive():
                _kill(psutil.Process(child.pid))
                child.join()
    if child.exitcode:
        raise SystemExit(f"The measured process has failed, with the status {child.exitcode}.")
    return usage


def _run(action: Callable[[], object], temporary: str) -> None:
    os.environ["TMPDIR"] = tempfile.tempdir = temporary
    os.dup2(2, 1)  # Standard output is for the results.
    action()


def _kill(root: psutil.Process) -> None:
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
