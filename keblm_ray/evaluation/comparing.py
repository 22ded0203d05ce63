"""From the answers of models, a baseline and TF-IDF to their scores, and the gains' intervals."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np

from keblm_ray.evaluation.answering import Contender
from keblm_ray.evaluation.significance import Resampled, resample, units_of
from keblm_ray.runs.comparison import Comparison, TaskScore
from keblm_ray.tasks.labelled import Floats
from keblm_ray.tasks.linking_corpus import Mentions
from keblm_ray.tasks.untuned import UntunedTask


class _Row(NamedTuple):
    score: TaskScore
    over_baseline: Resampled
    over_tfidf: Resampled


@dataclass(frozen=True)
class Contest:
    models: list[Contender]
    """Seeds of one recipe."""
    baselines: list[Contender]
    adapters: dict[str, Contender] = field(default_factory=dict)
    baseline_name: str | None = None
    """If it is not the models' backbone."""

    @property
    def tfidf(self) -> Contender:
        return Contender("TF-IDF", None, "first", self.models[0].folder)

    @property
    def contenders(self) -> list[Contender]:
        return [self.tfidf, *self.baselines, *self.adapters.values(), *self.models]

    def compare(self, tasks: Sequence[UntunedTask], known: set[str] | None) -> Comparison:
        """Once all have answered. `known` are the mentions that pretraining had as names."""
        strict = [task.knowing(known or set()) for task in tasks]
        rows = [row for place, task in enumerate(strict) for row in self._rows(task, place)]
        metrics = dict.fromkeys(row.score.metric for row in rows)
        groups = ([row for row in rows if row.score.metric == metric] for metric in metrics)
        notes = [note for pair in zip(tasks, strict, strict=True) for note in _left_out(*pair)]
        if known is None and any(isinstance(task.corpus, Mentions) for task in tasks):
            notes.append("No run's sources are at hand, so they may have had unseen mentions.")
        if len(self.models) == 1:
            notes.append("With one seed, the intervals leave out luck in training.")
        return Comparison(
            models=[each.saved.manifest.fingerprint for each in self.models if each.saved],
            baseline=self.baseline_name,
            split=tasks[0].split,
            scores=[row.score for row in rows],
            means=[_mean(group) for group in groups if len(group) > 1],
            notes=notes,
        )

    def _rows(self, task: UntunedTask, place: int) -> Iterator[_Row]:
        def counts(*contenders: Contender) -> Floats:
            return np.stack([task.counts(each.answers(task)) for each in contenders])

        ours, theirs, tfidf = counts(*self.models), counts(*self.baselines), counts(self.tfidf)
        alone = {name: counts(each) for name, each in self.adapters.items()}
        examples = task.corpus.splits[task.split]
        _, units = units_of(examples)
        over_baseline = resample(ours, theirs, units, task.settings.measure, place)
        over_tfidf = resample(ours, tfidf, units, task.settings.measure, place)
        for metric in dict.fromkeys([task.main_metric, task.settings.metrics[0]]):
            score = TaskScore(
                task=task.name,
                metric=metric,
                count=_unseen(task) if metric == "unseen_top1" else len(examples),
                tfidf=task.score(tfidf, metric),
                baseline=task.score(theirs, metric),
                adapters={name: task.score(own, metric) for name, own in alone.items()},
                model=task.score(ours, metric),
                gain=over_baseline[metric].gain(),
                gain_over_tfidf=over_tfidf[metric].gain(),
            )
            yield _Row(score, over_baseline[metric], over_tfidf[metric])


def _mean(rows: list[_Row]) -> TaskScore:
    """Each task counts the same, whatever its size."""
    scores = [row.score for row in rows]
    return TaskScore(
        task="mean",
        is_mean=True,
        metric=scores[0].metric,
        count=sum(each.count for each in scores),
        tfidf=fmean(each.tfidf for each in scores),
        baseline=fmean(each.baseline for each in scores),
        adapters={name: fmean(x.adapters[name] for x in scores) for name in scores[0].adapters},
        model=fmean(each.model for each in scores),
        gain=Resampled.mean_of([row.over_baseline for row in rows]).gain(),
        gain_over_tfidf=Resampled.mean_of([row.over_tfidf for row in rows]).gain(),
    )


def _left_out(task: UntunedTask, strict: UntunedTask) -> Iterator[str]:
    if isinstance(task.corpus, Mentions) and (count := _unseen(task) - _unseen(strict)):
        yield (
            f"{task.name}: {count:,} more are no name in the dictionary, but are one in a source "
            "of pretraining, so they do not count as unseen."
        )


def _unseen(task: UntunedTask) -> int:
    return sum(each.is_unseen for each in task.corpus.splits[task.split])
