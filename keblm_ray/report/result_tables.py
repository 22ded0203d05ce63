"""Downstream results as rows of text, for the terminal and the report."""

from collections.abc import Mapping
from typing import NamedTuple

from keblm_ray.linking.evidence import Evidence
from keblm_ray.runs.results import Results, Spread


class ResultTable(NamedTuple):
    words: list[str]
    """The titles of the first columns."""
    numbers: list[str]
    """Those of the rest."""
    rows: list[list[str]]
    notes: list[str]


def of_grid(results: Results) -> ResultTable:
    rows, metric = [], next(iter(results.scores["dev"]))
    for point in results.grid:
        is_chosen = all(results.settings[key] == each for key, each in point.settings.items())
        epochs = " ".join(str(1 + each.index(max(each)) if each else "-") for each in point.epochs)
        dev = _spread(point.dev) if point.dev else "diverged"
        mark = "selected" if is_chosen else ""
        rows.append([*map(str, point.settings.values()), dev, epochs, mark])
    return ResultTable([*results.grid[0].settings], [f"dev {metric}", "best epochs", ""], rows, [])


def of_scores(results: Results) -> ResultTable:
    compared = [f"gain over {results.baseline}", "95% interval", "p"] if results.gains else []
    rows = [
        [
            split,
            metric,
            _spread(spread),
            *_beside(results, split, metric),
            *_gain(results, split, metric),
        ]
        for split, metrics in results.scores.items()
        for metric, spread in metrics.items()
    ]
    titles = [_heading(results), *(["TF-IDF", "mentions"] if results.linking else []), *compared]
    return ResultTable(["split", "metric"], titles, rows, results.notes)


def of_coverage(evidence: Mapping[str, Evidence]) -> ResultTable:
    """Of test, or else of dev."""
    split = "test" if "test" in evidence else "dev"
    rows = [
        [f"{row.accept_at:.0%}", f"{row.coverage:.1%}", f"{row.precision or 0:.1%}"]
        if row.coverage
        else [f"{row.accept_at:.0%}", "none", ""]
        for row in evidence[split].coverage
    ]
    notes = [] if split == "test" else ["Coverage on dev flatters: dev also set the thresholds."]
    return ResultTable(["precision wanted"], [f"accepted on {split}", "precision"], rows, notes)


def of_ablation(ablation: Mapping[str, Results]) -> ResultTable:
    full = ablation["full"]
    scores = full.scores
    split = "test" if "test" in scores else "dev"
    metric = next(iter(scores[split]))
    columns = [("dev", metric)] if split == "test" else []
    columns += [(split, each) for each in scores[split]]
    rows = [
        [name, *(_spread(own.scores[s][m]) for s, m in columns), *_gain(own, split, metric)]
        for name, own in ablation.items()
    ]
    titles = [*map(" ".join, columns), f"{metric} gain", "95% interval", "p"]
    notes = list(dict.fromkeys(note for each in ablation.values() for note in each.notes))
    if full.linking:
        baseline = [f"{100 * full.linking[s].tfidf[m]:.1f}" for s, m in columns]
        rows.append(["TF-IDF, for comparison", *baseline])
    return ResultTable([_heading(full)], titles, rows, notes)


def _heading(results: Results) -> str:
    return "%, 1 seed" if len(results.seeds) == 1 else f"%, {len(results.seeds)} seeds"


def _spread(spread: Spread) -> str:
    return f"{100 * spread.mean:.1f}" + ("" if spread.std is None else f" ± {100 * spread.std:.1f}")


def _beside(results: Results, split: str, metric: str) -> list[str]:
    if not results.linking:
        return []
    evidence = results.linking[split]
    count = evidence.unseen_count if metric == "unseen_top1" else evidence.mentions
    return [f"{100 * evidence.tfidf[metric]:.1f}", f"{count:,}"]


def _gain(results: Results, split: str, metric: str) -> list[str]:
    if not results.gains:
        return []
    gain = results.gains[split][metric]
    p = "< 0.001" if gain.p < 0.001 else f"{gain.p:.3f}"
    return [f"{100 * gain.mean:+.1f}", f"{100 * gain.low:+.1f} to {100 * gain.high:+.1f}", p]
