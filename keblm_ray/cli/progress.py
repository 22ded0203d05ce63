"""Shows a run's stages, live or for `keblm status`, and sends the libraries' output to its log."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from keblm_ray.cli.output import logging_to, new_table, print_table
from keblm_ray.cluster.cleanup import private_folder
from keblm_ray.inference.notebook import CellOutput, in_notebook
from keblm_ray.runs.status import (
    DONE,
    StageStatus,
    Status,
    Watcher,
    describe_driver,
    describe_time_left,
    duration,
)
from keblm_ray.store import Location, best_effort, periodically

SECONDS_BETWEEN_LINES = 30
COLOURS = {"training": "cyan", "done": "green", "reused": "green", "failed": "red"}


@contextmanager
def showing_progress(log: Location) -> Iterator[Watcher]:
    """Shows a live row for each stage, or plain lines if there is no terminal."""
    with quiet_console(log) as console, ExitStack() as stack:
        if in_notebook():
            yield _StagesInCell()
            return
        live = Live(
            console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )

        def show(stages: dict[str, StageStatus]) -> None:
            live.start()
            table, end = _stage_table(stages), describe_time_left(stages)
            live.update(Group(table, end) if end else table, refresh=True)

        stack.callback(live.stop)
        yield show if console.is_interactive else _PlainLines(console)


def _stage_table(stages: dict[str, StageStatus]) -> Table:
    table = Table.grid(padding=(0, 2))
    for name, stage in stages.items():
        state = Text(stage.state.ljust(8), COLOURS.get(stage.state, "dim"))
        bar = ProgressBar(stage.steps, stage.step, width=12)
        table.add_row(name, state, bar, Text(_describe_stage(stage)))
    return table


class _StagesInCell:
    """Keeps the stages' rows up to date in one output of a notebook's cell. It needs no widgets."""

    def __init__(self) -> None:
        self.output, self.shown = CellOutput(), dict[str, str]()

    def __call__(self, stages: dict[str, StageStatus]) -> None:
        table = _stage_table(stages)
        table.caption, table.caption_justify = describe_time_left(stages), "left"
        if (drawn := table._repr_mimebundle_((), ())) != self.shown:
            self.output.show(drawn)
            self.shown = drawn


class _PlainLines:
    """Prints a line when a stage changes its state, and at intervals while it trains or waits."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.last: dict[str, tuple[str, float]] = {}
        self.end_told = time.monotonic()

    def __call__(self, stages: dict[str, StageStatus]) -> None:
        now, width = time.monotonic(), max(map(len, stages))
        for name, stage in stages.items():
            shown, at = self.last.get(name, ("waiting", now))
            is_due = stage.state in ("training", "queued") and now - at >= SECONDS_BETWEEN_LINES
            if stage.state != shown or is_due:
                line = f"{name:{width}}  {stage.state:8}  {_describe_stage(stage)}"
                self.console.print(line, soft_wrap=True)
                self.last[name] = stage.state, now
        end = describe_time_left(stages)
        if end and now - self.end_told >= SECONDS_BETWEEN_LINES:
            self.console.print(end)
            self.end_told = now


def _describe_stage(stage: StageStatus) -> str:
    if stage.state == "queued":
        return f"waits for {stage.waits_for or stage.workers}"
    if stage.state == "starting":
        return f"on {stage.workers}" + (f", from step {stage.step:,}" if stage.step else "")
    text = f"{stage.step:,}/{stage.steps:,}"
    if stage.loss is not None:
        text += f"  loss {stage.loss:.3f}"
    if stage.tokens_per_second and stage.seconds_left is not None:
        text += f"  {stage.tokens_per_second:,.0f} tokens/s  {duration(stage.seconds_left)} left"
    return text


def print_status(status: Status) -> None:
    print(describe_driver(status))
    if status.stages:
        numbers = ["step", "loss", "tokens/s", "time left", "restarts"]
        table = new_table(["stage", "state", "workers"], numbers)
        for name, stage in status.stages.items():
            is_cut_off = not status.is_alive and stage.state not in (*DONE, "failed")
            rate = None if is_cut_off else stage.tokens_per_second
            left = None if is_cut_off else stage.seconds_left
            table.add_row(
                name,
                "unfinished" if is_cut_off else stage.state,
                stage.workers,
                f"{stage.step:,}/{stage.steps:,}",
                "" if stage.loss is None else f"{stage.loss:.3f}",
                "" if rate is None else f"{rate:,.0f}",
                "" if left is None else duration(left),
                str(stage.restarts),
            )
        print()
        print_table(table)
    if status.is_alive and (end := describe_time_left(status.stages)):
        print(end)
    for name, stage in status.stages.items():
        if stage.state == "queued" and stage.waits_for and status.is_alive:
            print(f"{name} waits for {stage.waits_for}.")
        if stage.last_error:
            print(f"The last error of {name}: {stage.last_error}")


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__(logging.INFO)
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        self.console.print(record.getMessage(), soft_wrap=True)


@contextmanager
def quiet_console(log: Location) -> Iterator[Console]:
    """Yields a console on the real standard error, while all else that is printed goes to `log`."""
    with ExitStack() as stack:
        if in_notebook():
            # A kernel's own streams go to the cell, past the descriptors that are redirected below.
            terminal = sys.stdout
            stack.enter_context(redirect_stdout(sys.__stdout__))
            stack.enter_context(redirect_stderr(sys.__stderr__))
        else:
            terminal = stack.enter_context(os.fdopen(os.dup(2), "w", errors="replace"))
        plain = {"markup": False, "highlight": False, "emoji": False, "force_jupyter": False}
        console = Console(file=terminal, **plain)  # type: ignore[arg-type]
        stack.enter_context(_redirected(stack.enter_context(_local_copy(log))))
        stack.enter_context(logging_to(_ConsoleHandler(console)))
        stack.enter_context(logging_to(level=logging.DEBUG))
        yield console


@contextmanager
def _redirected(file: Path) -> Iterator[None]:
    """Redirects by file descriptor, because much of Ray's output comes from C++."""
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
    """Yields a local file for the log. An object store cannot append, so it gets whole copies."""
    if log.is_local:
        yield Path(log.path)
        return
    with private_folder() as folder:
        copy = folder / log.name
        copy.write_bytes(log.read_bytes() if log.exists() else b"")
        with periodically(lambda: log.write_bytes(copy.read_bytes()), 30):
            yield copy


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        best_effort(stream.flush)  # The log's disk may be full.
