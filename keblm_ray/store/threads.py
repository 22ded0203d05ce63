"""Requests to a store from other threads, so that a slow or failing store holds up nothing.

A thread that is made here writes under the lease of the thread that made it.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

from keblm_ray.store.transfers import LeaseLost, without_retries, write_guard

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, initializer=write_guard.set, initargs=(write_guard.get(),))


def thread_map(
    action: Callable[[Item], Result], items: Iterable[Item], threads: int = 16
) -> list[Result]:
    """Calls `action` on many items at once, and returns the results in the items' order."""
    with thread_pool(threads) as pool:
        return list(pool.map(action, items))


def daemon_thread(action: Callable[[], object]) -> threading.Thread:
    """Returns an unstarted thread that does not delay the exit, and ends if the lease is lost."""
    guard = write_guard.get()

    def run() -> None:
        write_guard.set(guard)
        with suppress(LeaseLost):  # The lease's holder reports it.
            action()

    return threading.Thread(target=run, daemon=True)


@contextmanager
def periodically(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Calls `action` now, then every `seconds` from a thread, and once more at the end."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            best_effort(action)

    best_effort(action)
    thread = daemon_thread(repeat)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        best_effort(action)


def best_effort(action: Callable[[], object]) -> None:
    """Ignores a store that fails. Use it for what is soon repeated, or what a run can lack."""
    try:
        with without_retries():
            action()
    except OSError as error:
        log.debug("The store failed: %s", error)
