"""Writes that repeat in the background, so that a slow or failing store holds up nothing."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


@contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Does `action` now, then every `seconds` from a thread, and once more at the end."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            attempt(action)

    attempt(action)
    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        attempt(action)


def attempt(action: Callable[[], object]) -> None:
    """For what the next turn makes up for, or the run can do without."""
    try:
        action()
    except OSError as error:
        log.debug("The store failed: %s", error)
