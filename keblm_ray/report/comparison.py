"""A comparison in words and as a table, for the terminal and the report."""

from itertools import groupby
from typing import NamedTuple

from keblm_ray.report.result_tables import ResultTable
from keblm_ray.runs.comparison import Comparison, TaskScore, Verdict, verdict
from keblm_ray.runs.results import Gain

NO_TASKS = (
    "Nothing shows yet whether this model helps with your task. List task files under evaluate in "
    "the recipe, and run it again. That trains nothing."
)
TERMS = {
    "unseen_top1": "Of the distinct phrases that are no name in the dictionary or in the sources, "
    "the share whose right concept came first. This is where a model can help.",
    "top1": "The same over all phrases. Many are names in the dictionary, which any method finds.",
    "spearman": "How well the model's closeness of two terms agrees with people's ratings. "
    "100 is the same order, and 0 is no agreement.",
    "TF-IDF": "Matching by spelling alone, with no model.",
    "backbone": "The model as it was before it learnt from your knowledge bases.",
    "95% interval": "The gains that other phrases of the same kind could well have given. "
    "If it includes 0, the change is within noise, and may be chance.",
    "dev": "The part of a task's data that is for making choices. Test is kept for the end.",
}


class Finding(NamedTuple):
    verdict: Verdict
    sentence: str


def findings(comparison: Comparison) -> list[Finding]:
    """Losses first. Gains are told by each task's first metric, and losses by any."""
    first = [next(own) for _, own in groupby(comparison.scores, lambda each: each.task)]
    main = {each.metric for each in first}
    told = [*(each for each in comparison.means if each.metric in main), *first]
    everything = [*comparison.means, *comparison.scores]
    baseline = comparison.baseline or "its backbone"
    kinds: list[tuple[Verdict, str, list[TaskScore], str]] = [
        ("worse", f"The model is worse than {baseline}", everything, "gain"),
        ("worse", "The model is worse than TF-IDF", everything, "gain_over_tfidf"),
        ("better", f"The model is better than {baseline}", told, "gain"),
        ("within noise", f"Its change from {baseline} is within noise", told, "gain"),
        ("better", "It is better than TF-IDF", told, "gain_over_tfidf"),
        ("within noise", "Its difference from TF-IDF is within noise", told, "gain_over_tfidf"),
    ]
    found = []
    for wanted, claim, scores, key in kinds:
        gains = [(_name(each, first), getattr(each, key)) for each in scores]
        places = [f"{name} ({_points(own.mean)})" for name, own in gains if verdict(own) == wanted]
        if places:
            found.append(Finding(wanted, f"{claim} on {_listed(places)}."))
    return found


def of_comparison(comparison: Comparison) -> ResultTable:
    """Each metric's rows together, with their mean last."""
    adapters = list(comparison.scores[0].adapters)
    baseline = "baseline" if comparison.baseline else "backbone"
    titles = ["count", "TF-IDF", baseline, *adapters, "model", "change", "95% interval", ""]
    metrics = list(dict.fromkeys(each.metric for each in comparison.scores))
    scores = sorted([*comparison.scores, *comparison.means], key=lambda x: metrics.index(x.metric))
    rows = [
        [
            each.task,
            each.metric,
            f"{each.count:,}",
            *(f"{100 * x:.1f}" for x in (each.tfidf, each.baseline, *each.adapters.values())),
            f"{100 * each.model:.1f}",
            *_change(each.gain),
        ]
        for each in scores
    ]
    return ResultTable([f"task, on {comparison.split}", "metric"], titles, rows, comparison.notes)


def terms_of(comparison: Comparison) -> dict[str, str]:
    metrics = {"unseen_top1", "top1", "spearman"} - {each.metric for each in comparison.scores}
    return {term: meaning for term, meaning in TERMS.items() if term not in metrics}


def _name(score: TaskScore, first: list[TaskScore]) -> str:
    if score in first:
        return score.task
    return f"the mean {score.metric}" if score.is_mean else f"{score.task}'s {score.metric}"


def _change(gain: Gain) -> list[str]:
    return [_points(gain.mean), f"{_points(gain.low)} to {_points(gain.high)}", verdict(gain)]


def _points(fraction: float) -> str:
    return f"{100 * fraction:+.1f}"


def _listed(words: list[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last
