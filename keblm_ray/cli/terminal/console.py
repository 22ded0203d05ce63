"""Keeps the terminal for our own messages, and sends the libraries' output to the run's log."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.console import Console

from keblm_ray.cli.terminal import logging_to
from keblm_ray.store import Location, best_effort, repeating


class _Notes(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__(logging.INFO)
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        self.console.print(record.getMessage(), soft_wrap=True)


@contextmanager
def quiet_console(log: Location) -> Iterator[Console]:
    """A console on the real standard error, while everything else that is printed goes to `log`."""
    with ExitStack() as stack:
        terminal = stack.enter_context(os.fdopen(os.dup(2), "w", errors="replace"))
        console = Console(file=terminal, markup=False, highlight=False, emoji=False)
        stack.enter_context(_redirected(stack.enter_context(_local_copy(log))))
        stack.enter_context(logging_to(_Notes(console)))
        stack.enter_context(logging_to(level=logging.DEBUG))
        yield console


@contextmanager
def _redirected(file: Path) -> Iterator[None]:
    """By file descriptor, because much of Ray's output comes from C++."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with file.open("ab") as target:
        _flush()
        for descriptor in saved:
            os.dup2(target.fileno(), descriptor)
    try:
        yield
    finally:
        _flush()
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)


@contextmanager
def _local_copy(log: Location) -> Iterator[Path]:
    """An object store cannot be appended to, so its log is stored whole, again and again."""
    if log.is_local:
        yield Path(log.path)
        return
    with TemporaryDirectory(prefix="keblm-") as folder:
        copy = Path(folder, log.name)
        copy.write_bytes(log.read_bytes() if log.exists() else b"")
        with repeating(lambda: log.write_bytes(copy.read_bytes()), 30):
            yield copy


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        best_effort(stream.flush)  # The log's disk may be full.
