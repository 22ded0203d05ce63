"""Puts scores into tables and sentences, which the terminal and the report both show."""

from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

from keblm_ray.runs.results import Comparison, Gain, Results, Spread, TaskScore, Verdict

NO_TASKS = (
    "Nothing shows yet whether this model helps with your task. List task files under evaluate in "
    "the recipe, and run it again. That trains nothing."
)
METRIC_TERMS = {
    "unseen_top1": "Of the distinct phrases that are no name in the dictionary or in the sources, "
    "the share whose right concept came first. This is where a model can help.",
    "top1": "The same over all phrases. Many are names in the dictionary, which any method finds.",
    "spearman": "How well the model's closeness of two terms agrees with people's ratings. "
    "100 is the same order, and 0 is no agreement.",
    "f1": "How well the marked mentions agree with the labels, if both the exact words and the "
    "concept must be right. Missed and wrong mentions count alike, and 100 is perfect.",
    "span_f1": "The same if only the exact words must be right.",
    "document_f1": "The same for the set of concepts in each document, wherever they are marked.",
}
OTHER_TERMS = {
    "TF-IDF": "Matching by spelling alone, with no model. In whole documents, it is the "
    "dictionary's matcher.",
    "backbone": "The model as it was before it learnt from your knowledge bases.",
    "95% interval": "The gains that other phrases of the same kind could well have given. "
    "If it includes 0, the change is within noise, and may be chance.",
    "dev": "The part of a task's data that is for making choices. Test is kept for the end.",
}


class ResultTable(NamedTuple):
    """Holds formatted cells. The columns of text come first, and then those of numbers."""

    text_columns: list[str]
    number_columns: list[str]
    rows: list[list[str]]
    notes: list[str]


class Finding(NamedTuple):
    verdict: Verdict
    sentence: str


def findings(comparison: Comparison) -> list[Finding]:
    """Puts a comparison into words: first losses in any metric, then each task's main metric."""
    firsts = [next(rows) for _, rows in groupby(comparison.scores, lambda score: score.task)]
    metrics = {score.metric for score in firsts}
    main = [*(mean for mean in comparison.means if mean.metric in metrics), *firsts]
    everything = [*comparison.means, *comparison.scores]
    baseline = comparison.baseline or "its backbone"
    claims: list[tuple[Verdict, str, list[TaskScore], str]] = [
        ("worse", f"The model is worse than {baseline}", everything, "gain"),
        ("worse", "The model is worse than TF-IDF", everything, "gain_over_tfidf"),
        ("better", f"The model is better than {baseline}", main, "gain"),
        ("within noise", f"Its change from {baseline} is within noise", main, "gain"),
        ("better", "It is better than TF-IDF", main, "gain_over_tfidf"),
        ("within noise", "Its difference from TF-IDF is within noise", main, "gain_over_tfidf"),
    ]
    found = []
    for verdict, claim, scores, key in claims:
        gains = [(_row_name(score, firsts), getattr(score, key)) for score in scores]
        places = [f"{name} ({_points(g.mean)})" for name, g in gains if g.verdict == verdict]
        if places:
            found.append(Finding(verdict, f"{claim} on {_listed(places)}."))
    return found


def glossary(comparison: Comparison) -> dict[str, str]:
    """Returns the meaning of each term in the comparison's table."""
    used = {score.metric for score in comparison.scores}
    return {term: meaning for term, meaning in METRIC_TERMS.items() if term in used} | OTHER_TERMS


def comparison_table(comparison: Comparison) -> ResultTable:
    """Puts each metric's rows together, with their mean last."""
    adapters = list(comparison.scores[0].adapters)
    baseline = "baseline" if comparison.baseline else "backbone"
    titles = ["count", "TF-IDF", baseline, *adapters, "model", "change", "95% interval", ""]
    metrics = [score.metric for score in comparison.scores]
    rows = []
    for row in sorted(comparison.scores + comparison.means, key=lambda s: metrics.index(s.metric)):
        scores = map(_percent, (row.tfidf, row.baseline, *row.adapters.values(), row.model))
        change = [*_change(row.gain), row.gain.verdict]
        rows.append([row.task, row.metric, f"{row.count:,}", *scores, *change])
    return ResultTable([f"task, on {comparison.split}", "metric"], titles, rows, comparison.notes)


def grid_table(results: Results) -> ResultTable | None:
    """Shows how each point did on dev, if there were several."""
    if len(results.grid) < 2:
        return None
    rows, metric = [], next(iter(results.scores["dev"]))
    for point in results.grid:
        is_chosen = all(results.settings[key] == value for key, value in point.settings.items())
        epochs = " ".join(str(1 + dev.index(max(dev)) if dev else "-") for dev in point.epochs)
        score = _spread(point.dev) if point.dev else "diverged"
        mark = "selected" if is_chosen else ""
        rows.append([*map(str, point.settings.values()), score, epochs, mark])
    return ResultTable([*results.grid[0].settings], [f"dev {metric}", "best epochs", ""], rows, [])


def scores_table(results: Results) -> ResultTable:
    """Shows a fine-tuning's scores, beside TF-IDF's and the gains where it has those."""
    titles = [_heading(results)]
    titles += ["TF-IDF", "mentions"] if results.linking else []
    titles += [f"gain over {results.baseline}", "95% interval", "p"] if results.gains else []
    rows = []
    for split, metrics in results.scores.items():
        for metric, spread in metrics.items():
            row = [split, metric, _spread(spread)]
            if evidence := results.linking.get(split):
                count = evidence.unseen_count if metric == "unseen_top1" else evidence.mentions
                row += [_percent(evidence.tfidf[metric]), f"{count:,}"]
            rows.append(row + _gain(results, split, metric))
    return ResultTable(["split", "metric"], titles, rows, results.notes)


def coverage_table(results: Results) -> ResultTable | None:
    """Shows how many mentions a linker accepts at each precision, on test or else on dev."""
    if not results.linking:
        return None
    split = "test" if "test" in results.linking else "dev"
    rows = [
        [f"{row.accept_at:.0%}", f"{row.coverage:.1%}", f"{row.precision or 0:.1%}"]
        if row.coverage
        else [f"{row.accept_at:.0%}", "none", ""]
        for row in results.linking[split].coverage
    ]
    notes = [] if split == "test" else ["Coverage on dev flatters: dev also set the thresholds."]
    return ResultTable(["precision wanted"], [f"accepted on {split}", "precision"], rows, notes)


def ablation_table(ablation: Mapping[str, Results]) -> ResultTable:
    """Shows a row for each variant of a model, with its gain in the first metric."""
    full = ablation["full"]
    split = "test" if "test" in full.scores else "dev"
    metric = next(iter(full.scores[split]))
    columns = [("dev", metric)] if split == "test" else []
    columns += [(split, name) for name in full.scores[split]]
    rows = [
        [name, *(_spread(results.scores[s][m]) for s, m in columns), *_gain(results, split, metric)]
        for name, results in ablation.items()
    ]
    if full.linking:
        tfidf = [_percent(full.linking[s].tfidf[m]) for s, m in columns]
        rows.append(["TF-IDF, for comparison", *tfidf])
    titles = [*map(" ".join, columns), f"{metric} gain", "95% interval", "p"]
    notes = list(dict.fromkeys(note for results in ablation.values() for note in results.notes))
    return ResultTable([_heading(full)], titles, rows, notes)


def _row_name(score: TaskScore, firsts: list[TaskScore]) -> str:
    if score in firsts:
        return score.task
    return f"the mean {score.metric}" if score.is_mean else f"{score.task}'s {score.metric}"


def _heading(results: Results) -> str:
    return "%, 1 seed" if len(results.seeds) == 1 else f"%, {len(results.seeds)} seeds"


def _gain(results: Results, split: str, metric: str) -> list[str]:
    if not results.gains:
        return []
    gain = results.gains[split][metric]
    return [*_change(gain), "< 0.001" if gain.p < 0.001 else f"{gain.p:.3f}"]


def _change(gain: Gain) -> list[str]:
    return [_points(gain.mean), f"{_points(gain.low)} to {_points(gain.high)}"]


def _spread(spread: Spread) -> str:
    return _percent(spread.mean) + ("" if spread.std is None else f" ± {_percent(spread.std)}")


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}"


def _points(fraction: float) -> str:
    return f"{100 * fraction:+.1f}"


def _listed(words: list[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last
