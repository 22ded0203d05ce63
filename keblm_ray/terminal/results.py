"""Downstream results as tables."""

import sys
from collections.abc import Mapping

from keblm_ray.tasks.results import Ablation, Results, Spread
from keblm_ray.tasks.significance import Gain
from keblm_ray.terminal.layout import new_table, print_table


def print_results(results: Results) -> None:
    _print_notes(results.notes)
    if len(results.grid) > 1:
        metric = next(iter(results.scores["dev"]))
        table = new_table([*results.grid[0].settings], [f"dev {metric}", "best epochs", ""])
        for point in results.grid:
            is_chosen = all(results.settings[key] == each for key, each in point.settings.items())
            epochs = " ".join(
                str(1 + each.index(max(each)) if each else "-") for each in point.epochs
            )
            cells = [
                _spread(point.dev) if point.dev else "diverged",
                epochs,
                "selected" * is_chosen,
            ]
            table.add_row(*map(str, point.settings.values()), *cells)
        print_table(table)
        print()
    compared = [f"gain over {results.baseline}", "95% interval", "p"] if results.gains else []
    table = new_table(["split", "metric"], [_heading(results), *compared])
    for split, metrics in results.scores.items():
        for metric, spread in metrics.items():
            gain = _gain(results.gains[split][metric]) if results.gains else []
            table.add_row(split, metric, _spread(spread), *gain)
    print_table(table)


def print_ablation(ablation: Ablation) -> None:
    rows: Mapping[str, Results] = ablation.rows
    _print_notes(list(dict.fromkeys(note for each in rows.values() for note in each.notes)))
    scores = (full := rows["full"]).scores
    split = "test" if "test" in scores else "dev"
    metric = next(iter(scores[split]))
    columns = [("dev", metric)] * (split == "test") + [(split, each) for each in scores[split]]
    headings = [*map(" ".join, columns), f"{metric} gain", "95% interval", "p"]
    table = new_table([_heading(full)], headings)
    for name, results in rows.items():
        gain = _gain(results.gains[split][metric]) if results.gains else []
        table.add_row(name, *(_spread(results.scores[s][m]) for s, m in columns), *gain)
    print_table(table)


def _print_notes(notes: list[str]) -> None:
    for note in notes:
        print(note, file=sys.stderr)


def _heading(results: Results) -> str:
    return "%, 1 seed" if len(results.seeds) == 1 else f"%, {len(results.seeds)} seeds"


def _spread(spread: Spread) -> str:
    return f"{100 * spread.mean:.1f}" + ("" if spread.std is None else f" ± {100 * spread.std:.1f}")


def _gain(gain: Gain) -> list[str]:
    p = "< 0.001" if gain.p < 0.001 else f"{gain.p:.3f}"
    return [f"{100 * gain.mean:+.1f}", f"{100 * gain.low:+.1f} to {100 * gain.high:+.1f}", p]
