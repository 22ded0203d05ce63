"""One live row for each stage. Without a terminal, a plain line whenever there is news."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from keblm_ray.job import Job, Watcher

SECONDS_BETWEEN_LINES = 30
COLOURS = {"training": "cyan", "done": "green", "reused": "green", "failed": "red"}


@contextmanager
def watching(console: Console) -> Iterator[Watcher]:
    if not console.is_interactive:
        yield _Lines(console)
        return
    with Live(
        console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    ) as live:
        yield lambda jobs: live.update(_rows(jobs), refresh=True)


def _rows(jobs: Sequence[Job]) -> Table:
    table = Table.grid(padding=(0, 2))
    for job in jobs:
        table.add_row(
            job.stage.name,
            Text(job.phase.ljust(8), COLOURS.get(job.phase, "dim")),
            ProgressBar(job.steps, job.step, width=12),
            Text(_figures(job), no_wrap=True),
        )
    return table


class _Lines:
    def __init__(self, console: Console) -> None:
        self.console = console
        self.last: dict[str, tuple[str, float]] = {}

    def __call__(self, jobs: Sequence[Job]) -> None:
        now, width = time.monotonic(), max(len(job.stage.name) for job in jobs)
        for job in jobs:
            name, phase = job.stage.name, job.phase
            shown, at = self.last.get(name, ("waiting", now))
            if phase != shown or (phase == "training" and now - at >= SECONDS_BETWEEN_LINES):
                self.console.print(f"{name:{width}}  {phase:8}  {_figures(job)}", soft_wrap=True)
                self.last[name] = phase, now


def _figures(job: Job) -> str:
    if job.phase in ("queued", "starting"):
        return f"needs {job.group}" if job.phase == "queued" else f"on {job.group}"
    text = f"{job.step:,}/{job.steps:,}"
    if job.progress and job.progress.loss is not None:
        text += f"  loss {job.progress.loss:.3f}"
        if job.phase == "training":
            text += f"  {job.progress.tokens_per_second:,.0f} tokens/s"
    return text
