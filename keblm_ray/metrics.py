"""How held-out scores are shown: losses as they are, and fractions as percentages."""

from dataclasses import dataclass

from keblm_ray.stage import Figures


@dataclass(frozen=True)
class Gain:
    metric: str
    before: str
    after: str
    change: str
    is_better: bool


def gains(figures: Figures) -> list[Gain]:
    rows = []
    for metric, after in figures.after.items():
        before = figures.before[metric]
        change = f"{after - before:+.3f}" if _is_loss(metric) else f"{100 * (after - before):+.1f}"
        is_better = after < before if _is_loss(metric) else after > before
        rows.append(Gain(metric, show(metric, before), show(metric, after), change, is_better))
    return rows


def show(metric: str, value: float) -> str:
    return f"{value:.3f}" if _is_loss(metric) else f"{value:.1%}"


def _is_loss(metric: str) -> bool:
    return metric.partition("/")[0].endswith("_loss")
