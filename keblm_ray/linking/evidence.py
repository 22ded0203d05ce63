"""What stands beside a linker's scores, so that a reader can judge them."""

from collections.abc import Sequence

from pydantic import BaseModel, JsonValue

from keblm_ray.linking.confidence import Calibration

LEVELS = (0.8, 0.9, 0.95, 0.98)


class Coverage(BaseModel):
    accept_at: float
    """The precision that was asked for."""
    coverage: float
    """The share of the mentions that were accepted."""
    precision: float | None
    """The share of those that were right."""


class Evidence(BaseModel):
    """Of one split."""

    mentions: int
    unseen_count: int
    """The distinct mentions that are no name in the dictionary."""
    tfidf: dict[str, float]
    """The scores of character trigram TF-IDF, with the same mentions and dictionary."""
    coverage: list[Coverage]

    def beside(self, scores: dict[str, float]) -> dict[str, JsonValue]:
        """As `evaluate` prints it. A share of no mentions is null."""
        unseen = dict.fromkeys(["unseen_top1"])
        baseline = {f"tfidf_{metric}": x for metric, x in (unseen | self.tfidf).items()}
        table: JsonValue = [row.model_dump() for row in self.coverage]
        own = {
            **scores,
            "unseen_top1": scores.get("unseen_top1"),
            "unseen_count": self.unseen_count,
        }
        return {**own, **dict(sorted(baseline.items())), "coverage": table}


def coverage(calibration: Calibration, outcomes: Sequence[tuple[float, bool]]) -> list[Coverage]:
    """`outcomes` are each mention's confidence, and whether it is right."""
    rows = []
    for level in LEVELS:
        threshold = calibration.threshold(level)
        accepted = [is_right for confidence, is_right in outcomes if confidence >= threshold]
        precision = sum(accepted) / len(accepted) if accepted else None
        share = len(accepted) / len(outcomes)
        rows.append(Coverage(accept_at=level, coverage=share, precision=precision))
    return rows
