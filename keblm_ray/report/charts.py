"""Draws the charts of a run's page, as SVG images about as wide as a phone, so that they wrap."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from keblm_ray.runs.curves import Curve, Curves
from keblm_ray.runs.stage import Mixture, StageResult, is_loss
from keblm_ray.runs.status import StageStatus

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a5195", "#8c6d31")
"""The first six are Okabe and Ito's, which differ for the colour-blind too."""
GREY, RED = "#5b6470", "#b3261e"
MOST_POINTS = 300
GAP_IN_SECONDS = 600
"""A longer time in which no stage trained is left out of the timeline."""
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "keblm-ray",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "grid.color": "#e4e7eb",
}


@dataclass(frozen=True)
class StageView:
    """Holds all that the page shows of one stage."""

    name: str
    colour: str
    state: str
    status: StageStatus | None
    result: StageResult | None
    curves: Curves


@dataclass
class Chart:
    description: str
    """A reader who cannot see the image gets this text."""
    uri: str = ""


def timeline(stages: Sequence[StageView], inches: float) -> Chart:
    """Draws a bar for each attempt, and a cross where one failed."""
    crosses = [stage.status.restart_times if stage.status else [] for stage in stages]
    spans = [(a.started, a.ended) for stage in stages for a in stage.curves.attempts]
    clock = _Clock(spans + [(time, time) for times in crosses for time in times])
    chart = Chart("When each stage trained, and when it was restarted")
    with _drawing(chart, inches, 0.9 + 0.32 * len(stages)) as axes:
        for row, stage in enumerate(stages):
            ends = [(clock(a.started), clock(a.ended)) for a in stage.curves.attempts]
            bars = [(start, max(end - start, clock.length / 300)) for start, end in ends]
            axes.broken_barh(bars, (row - 0.3, 0.6), color=stage.colour)
            times = [clock(time) for time in crosses[row]]
            axes.plot(times, [row] * len(times), "X", color=RED, mec="white", ms=10, clip_on=False)
        for start, _ in clock.gaps:
            axes.axvline(clock(start), color=GREY, linestyle=":")
        axes.set_yticks(range(len(stages)), [_short(stage.name) for stage in stages])
        axes.set(ylim=(len(stages) - 0.5, -0.5), xlim=(0, None), xlabel=clock.unit)
        axes.grid(axis="x")
    return chart


def curve(stage: StageView, points: Curve, unit: str = "") -> Chart:
    """Draws a line. Its axis starts at zero if `unit` is "%", or "count" for large numbers."""
    chart = Chart(f"{stage.name}, by step")
    with _drawing(chart) as axes:
        axes.plot(*_thinned(points), color=stage.colour, marker="o" if len(points) < 3 else "")
        _label(axes, stage.name, is_fraction=unit == "%")
        if unit:
            axes.set_ylim(0, 1.1 * max(*points.values(), 0.05))
        if unit == "count":
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    return chart


def held_out(stage: StageView, metric: str, points: Curve) -> Chart:
    """Draws a score by step. Step 0 is the bare backbone, which becomes a dashed line."""
    chart = Chart(f"{metric} of {stage.name}, by step")
    with _drawing(chart) as axes:
        lines = [stage.name, *metric.split("/")]  # A shared metric ends in its adapter's name.
        trained = {step: score for step, score in points.items() if step}
        axes.plot(*_thinned(trained), color=stage.colour, marker="o", ms=4, clip_on=False)
        if 0 in points:
            axes.axhline(points[0], color=GREY, linestyle="--", linewidth=1)
        _label(axes, "\n".join(map(_short, lines)), is_fraction=not is_loss(metric))
    return chart


def mixtures(fusion: Mixture, colours: Mapping[str, str]) -> Iterator[Chart]:
    """Draws the fusion's weights on each kind of input, as a stacked bar for each layer."""
    for kind in fusion.weights:
        weights = np.array(fusion.weights[kind])  # [layers, adapters]
        title = f"texts of {kind}" if kind in fusion.adapters else "documents"
        chart = Chart(f"The fusion's weights by layer, on {title}")
        with _drawing(chart) as axes:
            layers, below = np.arange(1, len(weights) + 1), weights.cumsum(1) - weights
            for place, adapter in enumerate(fusion.adapters):
                axes.bar(layers, weights[:, place], bottom=below[:, place], color=colours[adapter])
            axes.set(title=_short(title, 30), xlabel="layer", ylim=(0, 1))
            axes.xaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        yield chart


class _Clock:
    """Maps Unix times to the timeline's, without pauses: a reused stage may be weeks old."""

    def __init__(self, spans: Sequence[tuple[float, float]]) -> None:
        starts, ends = np.array(sorted(spans)).T
        busy = pairwise(zip(starts, np.maximum.accumulate(ends), strict=True))
        self.gaps = [(end, start) for (_, end), (start, _) in busy if start - end > GAP_IN_SECONDS]
        self.start, self.seconds = starts[0], 1
        units = {3600: "hours", 60: "minutes", 1: "seconds"}
        self.seconds = next((n for n in units if self(ends.max()) > 3 * n), 1)
        self.length = max(self(ends.max()), 1)
        self.unit = units[self.seconds]
        if self.gaps:
            self.unit += ", without the pauses at dotted lines"

    def __call__(self, time: float) -> float:
        idle = sum(end - start for start, end in self.gaps if end <= time)
        return (time - self.start - idle) / self.seconds


@contextmanager
def _drawing(chart: Chart, width: float = 3.0, height: float = 2.0) -> Iterator[Axes]:
    with matplotlib.rc_context(STYLE):
        figure, svg = Figure((width, height), layout="constrained"), io.BytesIO()
        yield figure.subplots()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Type")))
    chart.uri = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _label(axes: Axes, title: str, is_fraction: bool) -> None:
    axes.set(title=title, xlabel="step", xlim=(0, None))
    axes.grid(axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if is_fraction:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _thinned(points: Curve) -> tuple[np.ndarray, np.ndarray]:
    """Returns steps and values, as the means of neighbours if there are too many to see."""
    parts = np.array_split(np.array(sorted(points.items())), min(len(points), MOST_POINTS))
    steps, values = np.array([part.mean(0) for part in parts]).T
    return steps, values


def _short(label: str, longest: int = 22) -> str:
    half = longest // 2
    return label if len(label) <= longest else f"{label[: half - 1]}…{label[-half:]}"
