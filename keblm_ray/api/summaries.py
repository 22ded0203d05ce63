"""Defines what the functions return. Each becomes a DataFrame, and draws itself in a notebook."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from keblm_ray.errors import without_secrets
from keblm_ray.report import tables
from keblm_ray.report.tables import ResultTable
from keblm_ray.report.templates import render_cell
from keblm_ray.runs import results
from keblm_ray.runs.folder import Overview
from keblm_ray.runs.stage import ScoreChange, meaning, score_changes
from keblm_ray.store import Location

if TYPE_CHECKING:
    import pandas as pd

    from keblm_ray.pretrain.plan import Plan


@dataclass(frozen=True, repr=False)
class Comparison:
    """Holds a model's scores on some tasks, beside those of a baseline and of TF-IDF."""

    _stored: results.Comparison

    def __repr__(self) -> str:
        return " ".join(self._findings())

    def to_frame(self) -> "pd.DataFrame":
        """Returns a row for each task and metric. `low` and `high` bound the gain at 95%."""
        shown = {"task", "metric", "count", "tfidf", "baseline", "model"}
        rows = [
            score.model_dump(include=shown) | _gain(score.gain)
            for score in self._stored.scores + self._stored.means
        ]
        return _frame(rows, "task", "metric")

    def _findings(self) -> list[str]:
        return [finding.sentence for finding in tables.findings(self._stored)]

    def _repr_html_(self) -> str:
        table = tables.comparison_table(self._stored)
        return render_cell(sentences=self._findings(), tables=[table])


@dataclass(frozen=True, kw_only=True)
class Run:
    """Describes a finished run. It stands for its folder wherever a model or a path is due."""

    out: str
    model: str
    """`load` opens the model from this folder."""
    report: str
    before: dict[str, float]
    """The backbone has these held-out scores, by metric."""
    after: dict[str, float]
    """The trained model has these."""
    tasks: Comparison | None = field(repr=False)
    """The model has these scores on the tasks under the recipe's `evaluate`."""
    _changes: list[ScoreChange] = field(repr=False)
    _source_changes: list[str] = field(repr=False)

    @classmethod
    def of(cls, plan: "Plan") -> Self:
        run, scores = plan.run, plan.final.result()
        comparison = results.Comparison.find(run.task_scores)
        return cls(
            out=run.root.uri,
            model=run.model.uri,
            report=run.report.uri,
            before=scores.before,
            after=scores.after,
            tasks=Comparison(comparison) if comparison else None,
            _changes=score_changes(scores),
            _source_changes=Overview.read(run.overview).source_changes,
        )

    def __fspath__(self) -> str:
        return self.out

    def to_frame(self) -> "pd.DataFrame":
        """Returns a row for each held-out metric."""
        rows = [{"metric": m, "before": self.before[m], "after": self.after[m]} for m in self.after]
        return _frame(rows, "metric")

    def _repr_html_(self) -> str:
        rows = [[c.metric, meaning(c.metric), c.before, c.after, c.change] for c in self._changes]
        note = "These check the training, on the sources. They are no guide to your task."
        held_out = ResultTable(["held out", ""], ["backbone", "model", "change"], rows, [note])
        on_tasks = [tables.comparison_table(self.tasks._stored)] if self.tasks else []
        return render_cell(
            warnings=self._source_changes,
            sentences=self.tasks._findings() if self.tasks else [],
            tables=[*on_tasks, held_out],
            remarks=[without_secrets(f"The model is in {self.model}, the report {self.report}")],
        )


@dataclass(frozen=True, kw_only=True)
class FineTuning:
    """Describes a finished fine-tuning. Like a `Run`, it stands for its folder."""

    out: str
    model: str
    """`load` opens the model from this folder."""
    scores: dict[str, dict[str, float]]
    """Holds the mean over the seeds, by split and metric."""
    notes: list[str] = field(repr=False)
    """A reader of the scores should know these."""
    _stored: results.Results = field(repr=False)

    @classmethod
    def of(cls, stored: results.Results, folder: Location) -> Self:
        scores = {
            split: {metric: spread.mean for metric, spread in metrics.items()}
            for split, metrics in stored.scores.items()
        }
        model = (folder / "model").uri
        return cls(out=folder.uri, model=model, scores=scores, notes=stored.notes, _stored=stored)

    def __fspath__(self) -> str:
        return self.out

    def to_frame(self) -> "pd.DataFrame":
        """Returns a row for each split and metric, with the gain if there was a baseline."""
        gains = self._stored.gains
        rows = [
            {"split": split, "metric": metric, "score": spread.mean}
            | ({} if spread.std is None else {"std": spread.std})
            | (_gain(gains[split][metric]) if gains else {})
            for split, metrics in self._stored.scores.items()
            for metric, spread in metrics.items()
        ]
        return _frame(rows, "split", "metric")

    def _repr_html_(self) -> str:
        stored = self._stored
        notes = [note for note in stored.notes if note != stored.failure]
        scores = tables.scores_table(stored)._replace(notes=notes)
        shown = tables.grid_table(stored), scores, tables.coverage_table(stored)
        return render_cell(
            warnings=[stored.failure] if stored.failure else [],
            tables=list(filter(None, shown)),
            remarks=[without_secrets(f"The model is in {self.model}")],
        )


class Scores(dict[str, dict[str, Any]]):
    """Holds a model's scores by split and metric, as `keblm evaluate` prints them."""

    notes: list[str]
    """A reader of the scores should know these."""

    @classmethod
    def of(cls, by_split: Mapping[str, Mapping[str, object]], notes: list[str]) -> Self:
        scores = cls({split: dict(metrics) for split, metrics in by_split.items()})
        scores.notes = notes
        return scores

    def to_frame(self) -> "pd.DataFrame":
        """Returns a row for each split, with a column for each number."""
        return _frame([{"split": split} | self._numbers(split) for split in self], "split")

    def _numbers(self, split: str) -> dict[str, float]:
        return {name: n for name, n in self[split].items() if isinstance(n, int | float)}

    def _repr_html_(self) -> str:
        numbers = list(map(self._numbers, self))
        names = dict.fromkeys(name for of_split in numbers for name in of_split)
        rows = [[name, *(_cell(of_split.get(name)) for of_split in numbers)] for name in names]
        return render_cell(tables=[ResultTable(["metric"], list(self), rows, self.notes)])


def _cell(number: float | None) -> str:
    return "" if number is None else f"{number:,}" if isinstance(number, int) else f"{number:.3f}"


def _gain(gain: results.Gain) -> dict[str, object]:
    return {"gain": gain.mean, **gain.model_dump(exclude={"mean"}), "verdict": gain.verdict}


def _frame(rows: list[dict[str, Any]], *index: str) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(rows).set_index(list(index))
