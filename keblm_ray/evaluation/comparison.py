"""Compares models with a baseline and with TF-IDF, on tasks that need no fine-tuning."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple, Self

from pydantic import Field
from torch import nn

from keblm_ray.data.building import is_among
from keblm_ray.data.prepared_source import stored_shards
from keblm_ray.data.shards import KeyRange
from keblm_ray.errors import StageError
from keblm_ray.evaluation.annotating import annotate_split
from keblm_ray.evaluation.bootstrap import ONE_SEED, Difference, compare_predictions
from keblm_ray.inference.mentions import VERSION as MENTIONS_VERSION
from keblm_ray.inference.model import load
from keblm_ray.inference.predicting_tasks import finds_spans
from keblm_ray.linking.normalization import normalize_name
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.device import choose_device
from keblm_ray.model.encoder import Encoder, NotFiniteError
from keblm_ray.model.loader import SavedModel
from keblm_ray.model.sentence_files import with_published_modules
from keblm_ray.runs.results import Comparison, TaskScore
from keblm_ray.store import Location, Record, check_lease, fingerprint
from keblm_ray.tasks.annotation import Annotation
from keblm_ray.tasks.base import Prediction
from keblm_ray.tasks.evaluator import Evaluator

log = logging.getLogger(__name__)


class StoredPredictions(Record):
    answers: list[Prediction] = Field([])


@dataclass(frozen=True)
class EvalModel:
    """Stores the predictions of one model in a comparison, so no dictionary is embedded twice."""

    label: str
    saved: SavedModel | None
    """It is None for TF-IDF."""
    pooling: Pooling
    folder: Location
    """All models of a comparison store their predictions under this folder."""
    adapter: str | None = None
    """If set, the model uses only this adapter, with no fusion."""

    def backbone(self) -> Self:
        """Returns the bare backbone, with its stated pooling, or in fairness with this model's."""
        assert self.saved is not None
        backbone = with_published_modules(self.saved.backbone)
        pooling = backbone.stated_pooling or self.pooling
        saved = SavedModel.from_backbone(backbone.public_name, backbone)
        return replace(self, label="the backbone", saved=saved, pooling=pooling)

    def with_only(self, adapter: str) -> Self:
        assert self.saved is not None
        saved = replace(self.saved, adapters=(adapter,), has_trained_fusion=False)
        return replace(self, label=f"{adapter} alone", saved=saved, adapter=adapter)

    def pending(self, evaluators: Sequence[Evaluator]) -> list[Evaluator]:
        """Returns the evaluators for which no predictions are stored."""
        return [e for e in evaluators if not StoredPredictions.find_whole(self._file(e))]

    def encodes(self, evaluator: Evaluator) -> bool:
        """Says whether its encoder reads the task's texts. Most models only match documents."""
        if self.saved and isinstance(evaluator.task, Annotation):
            return not self.adapter and finds_spans(self.saved.manifest)
        return self.saved is not None

    def predict(self, evaluators: Sequence[Evaluator], device: str | None = None) -> None:
        """Stores the predictions that are missing."""
        if not (pending := self.pending(evaluators)):
            return
        log.info(f"Scoring {self.label} on {', '.join(evaluator.name for evaluator in pending)}.")
        encoder = self._encoder(device)  # It keeps its vectors, and tasks may share a dictionary.
        for evaluator in pending:
            check_lease()
            try:
                predictions = self._predict(evaluator, encoder, device)
            except NotFiniteError as error:
                raise StageError(f"{self.label}, on {evaluator.name}: {error}.") from None
            StoredPredictions(answers=predictions).write(self._file(evaluator))

    def predictions(self, evaluator: Evaluator) -> list[Prediction]:
        return StoredPredictions.read(self._file(evaluator)).answers

    def _predict(
        self, evaluator: Evaluator, encoder: Encoder | None, device: str | None
    ) -> list[Prediction]:
        if self.saved and isinstance(evaluator.task, Annotation) and self.encodes(evaluator):
            return annotate_split(evaluator, load(self.saved.name, device=device))
        return evaluator.predict(encoder, self.pooling)

    def _encoder(self, device: str | None) -> Encoder | None:
        if not self.saved:
            return None
        fused = self.saved.load(nn.Identity(), choose_device(device))
        fused.route = self.adapter or fused.route
        return fused.encoder()

    @cached_property
    def _fingerprint(self) -> str:
        if not self.saved:
            return "tfidf"
        parts: list[object] = [self.saved.fingerprint, self.adapter, self.pooling]
        # The weights that link do not say which spans it finds.
        if finds_spans(self.saved.manifest):
            parts += [self.saved.manifest.model_dump(mode="json"), MENTIONS_VERSION]
        return fingerprint(*parts)

    def _file(self, evaluator: Evaluator) -> Location:
        return self.folder / self._fingerprint / f"{evaluator.fingerprint}.json"


class _Row(NamedTuple):
    score: TaskScore
    over_baseline: Difference
    over_tfidf: Difference


@dataclass(frozen=True)
class EvalGroup:
    """Holds the models of one comparison, by their roles."""

    models: list[EvalModel]
    """Several models, like several baselines, are taken as seeds of one recipe."""
    baselines: list[EvalModel]
    adapters: dict[str, EvalModel] = field(default_factory=dict)
    baseline_name: str | None = None
    """It is None if the baseline is the models' backbone."""

    @property
    def tfidf(self) -> EvalModel:
        return EvalModel("TF-IDF", None, "first", self.models[0].folder)

    @property
    def members(self) -> list[EvalModel]:
        return [self.tfidf, *self.baselines, *self.adapters.values(), *self.models]

    def compare(self, evaluators: Sequence[Evaluator], known: set[str] | None) -> Comparison:
        """Scores the stored predictions of all members.

        `known` are the names met in pretraining, or None if its sources are not at hand.
        """
        rows, notes = list[_Row](), []
        for place, evaluator in enumerate(evaluators):
            strict = evaluator.with_known_names(known or set())
            rows += self._rows(strict, place)
            unseen = evaluator.task.unseen_metric
            if unseen and (count := evaluator.sizes[unseen] - strict.sizes[unseen]):
                notes.append(
                    f"{evaluator.name}: {count:,} more are no name in the dictionary, but are one "
                    "in a source of pretraining, so they do not count as unseen."
                )
        if any(evaluator.task.unseen_metric for evaluator in evaluators):
            if known is None:
                notes.append("No run's sources are at hand, so they may have had unseen mentions.")
            elif any(model.saved and model.saved.manifest.started_from for model in self.models):
                notes.append("The run that it started from may have read some unseen mentions.")
        if len(self.models) == 1:
            notes.append(ONE_SEED)
        metrics = dict.fromkeys(row.score.metric for row in rows)
        groups = ([row for row in rows if row.score.metric == metric] for metric in metrics)
        return Comparison(
            models=[model.saved.manifest.fingerprint for model in self.models if model.saved],
            baseline=self.baseline_name,
            split=evaluators[0].split,
            scores=[row.score for row in rows],
            means=[_mean(group) for group in groups if len(group) > 1],
            notes=notes,
        )

    def _rows(self, evaluator: Evaluator, place: int) -> Iterator[_Row]:
        ours = [model.predictions(evaluator) for model in self.models]
        theirs = [model.predictions(evaluator) for model in self.baselines]
        tfidf = self.tfidf.predictions(evaluator)
        alone = {n: evaluator.score(m.predictions(evaluator)) for n, m in self.adapters.items()}
        over_baseline = compare_predictions(evaluator, ours, theirs, place)
        over_tfidf = compare_predictions(evaluator, ours, [tfidf], place)
        task = evaluator.task
        for metric in dict.fromkeys([evaluator.main_metric, task.metrics[0], *task.also_compared]):
            score = TaskScore(
                task=evaluator.name,
                metric=metric,
                count=evaluator.sizes[metric],
                tfidf=evaluator.score(tfidf)[metric],
                baseline=evaluator.score(*theirs)[metric],
                adapters={name: scores[metric] for name, scores in alone.items()},
                model=evaluator.score(*ours)[metric],
                gain=over_baseline[metric].gain(),
                gain_over_tfidf=over_tfidf[metric].gain(),
            )
            yield _Row(score, over_baseline[metric], over_tfidf[metric])


def _mean(rows: list[_Row]) -> TaskScore:
    """Averages one metric over tasks. Each task counts the same, whatever its size."""
    scores = [row.score for row in rows]
    return TaskScore(
        task="mean",
        is_mean=True,
        metric=scores[0].metric,
        count=sum(score.count for score in scores),
        tfidf=fmean(score.tfidf for score in scores),
        baseline=fmean(score.baseline for score in scores),
        adapters={name: fmean(s.adapters[name] for s in scores) for name in scores[0].adapters},
        model=fmean(score.model for score in scores),
        gain=Difference.mean_of([row.over_baseline for row in rows]).gain(),
        gain_over_tfidf=Difference.mean_of([row.over_tfidf for row in rows]).gain(),
    )


def names_in_tables(tables: Sequence[Location], texts: set[str]) -> set[str]:
    """Returns the texts that are a name in any of these prepared sources."""
    found = set[str]()
    for folder in tables if texts else ():
        shards = stored_shards(folder).get("names")
        if shards and shards.rows:
            for keys in KeyRange.partitions(shards.size):
                names = shards.read(keys)["name"]
                found.update(map(normalize_name, names.filter(is_among(names, texts)).to_pylist()))
    return found
