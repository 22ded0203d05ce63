"""Writes that repeat in the background, so that a slow or failing store holds up nothing."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from keblm_ray.store.retrying import without_retries

log = logging.getLogger(__name__)


@contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Does `action` now, then every `seconds` from a thread, and once more at the end."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            best_effort(action)

    best_effort(action)
    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        best_effort(action)


def best_effort(action: Callable[[], object]) -> None:
    """Ignores a store that fails. For what is soon done again, or what a run can do without."""
    try:
        with without_retries():
            action()
    except OSError as error:
        log.debug("The store failed: %s", error)
