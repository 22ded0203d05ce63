"""How held-out scores are shown: losses as they are, and fractions as percentages."""

from dataclasses import dataclass

from keblm_ray.runs.stage import StageSummary

MEANINGS = {
    "description_loss": "The loss that it trained on, over descriptions that it never saw.",
    "document_loss": "The loss on masked words in documents that it never saw.",
    "pair_accuracy": "How often it knows whether two sentences belong together. Chance is 50%.",
    "relation_mrr": "The mean reciprocal rank of an unseen true triple among false ones.",
    "synonym_top1": "How often an unseen synonym is nearest to its concept's preferred name.",
    "triple_accuracy": "How often it knows whether an unseen triple is true. Chance is 50%.",
}


@dataclass(frozen=True)
class ScoreChange:
    """One metric before and after a stage, formatted for a table."""

    metric: str
    before: str
    after: str
    change: str
    is_better: bool


def score_changes(summary: StageSummary) -> list[ScoreChange]:
    rows = []
    for metric, after in summary.after.items():
        before = summary.before[metric]
        change = f"{after - before:+.3f}" if is_loss(metric) else f"{100 * (after - before):+.1f}"
        is_better = after < before if is_loss(metric) else after > before
        shown = show(metric, before), show(metric, after)
        rows.append(ScoreChange(metric, *shown, change, is_better))
    return rows


def show(metric: str, value: float) -> str:
    return f"{value:.3f}" if is_loss(metric) else f"{value:.1%}"


def meaning(metric: str) -> str:
    return MEANINGS.get(metric.partition("/")[0], "")


def is_loss(metric: str) -> bool:
    return metric.partition("/")[0].endswith("_loss")
