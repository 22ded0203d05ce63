"""One live row for each stage. Without a terminal, a plain line whenever there is news."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from keblm_ray.cli.terminal.console import quiet_console
from keblm_ray.runs.status import StageStatus, Watcher, describe_the_end, duration
from keblm_ray.store import Location

SECONDS_BETWEEN_LINES = 30
COLOURS = {"training": "cyan", "done": "green", "reused": "green", "failed": "red"}


@contextmanager
def showing_progress(log: Location) -> Iterator[Watcher]:
    """Keeps the terminal for our own messages and the stages' rows. All else goes to `log`."""
    with quiet_console(log) as console, ExitStack() as stack:
        live = Live(
            console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )

        def show(stages: dict[str, StageStatus]) -> None:
            live.start()
            end = describe_the_end(stages)
            live.update(Group(_rows(stages), end) if end else _rows(stages), refresh=True)

        stack.callback(live.stop)
        yield show if console.is_interactive else _Lines(console)


def _rows(stages: dict[str, StageStatus]) -> Table:
    table = Table.grid(padding=(0, 2))
    for name, stage in stages.items():
        state = Text(stage.state.ljust(8), COLOURS.get(stage.state, "dim"))
        bar = ProgressBar(stage.steps, stage.step, width=12)
        table.add_row(name, state, bar, Text(_figures(stage)))
    return table


class _Lines:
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
                line = f"{name:{width}}  {stage.state:8}  {_figures(stage)}"
                self.console.print(line, soft_wrap=True)
                self.last[name] = stage.state, now
        end = describe_the_end(stages)
        if end and now - self.end_told >= SECONDS_BETWEEN_LINES:
            self.console.print(end)
            self.end_told = now


def _figures(stage: StageStatus) -> str:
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
