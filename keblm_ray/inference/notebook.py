"""Shows in a notebook what a model's call is doing, in one line that goes when the call ends."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, TypeVar

Batch = TypeVar("Batch", bound=Sized)
package_log = logging.getLogger("keblm_ray")
log = logging.getLogger(__name__)

FEWEST_TO_COUNT = 100
"""Fewer inputs are answered before anyone could read the line."""


def in_notebook() -> bool:
    """Says whether this process is a kernel, as of Jupyter, VS Code or Colab."""
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class CellOutput:
    """Keeps one place among a cell's outputs, which it takes when it first shows something."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, by_media_type: dict[str, str]) -> None:
        from IPython.display import display

        if self._handle:
            self._handle.update(by_media_type, raw=True)
        elif by_media_type:
            self._handle = display(by_media_type, raw=True, display_id=True)


class _StatusLine(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.output = CellOutput()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            self.output.show({"text/plain": record.getMessage()})
        elif logging.lastResort and not logging.root.handlers and package_log.handlers == [self]:
            logging.lastResort.handle(record)  # Python does so only while there is no handler.


@contextmanager
def showing_status() -> Iterator[None]:
    """Shows the package's latest message, unless something else is showing those already."""
    if not in_notebook() or package_log.isEnabledFor(logging.INFO):
        yield
        return
    line, level = _StatusLine(), package_log.level
    package_log.addHandler(line)
    package_log.setLevel(logging.INFO)
    try:
        yield
    finally:
        package_log.setLevel(level)
        package_log.removeHandler(line)
        line.output.show({})


def counted(batches: Iterable[Batch], total: int) -> Iterator[Batch]:
    """Passes batches on, and tells a notebook's status line how many of their items are done."""
    done, is_shown = 0, any(isinstance(each, _StatusLine) for each in package_log.handlers)
    for batch in batches:
        if is_shown and total >= FEWEST_TO_COUNT:
            log.info(f"{done:,} of {total:,} texts are done.")
        yield batch
        done += len(batch)
