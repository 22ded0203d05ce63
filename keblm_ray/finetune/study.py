"""One model over a task's grid: its trials, the point that dev selects, and what is published.

Trials run one by one in this process, or in parallel on a Ray cluster's GPUs or cores.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from keblm_ray.cluster.startup import cluster_address
from keblm_ray.errors import StageError
from keblm_ray.finetune.outcome import Outcome, SplitScores, fingerprints, spreads
from keblm_ray.finetune.trial import Trial
from keblm_ray.model.loader import SavedModel
from keblm_ray.model.manifest import CARD, Manifest, TaskEntry, model_card, replacing, write_card
from keblm_ray.runs import migrate
from keblm_ray.runs.metadata import RunMetadata
from keblm_ray.runs.results import Point, Results, Spread
from keblm_ray.store import Location, fingerprint
from keblm_ray.store.record import FORMAT
from keblm_ray.tasks.base import FinalPredictions, TaskData, TrainableTask
from keblm_ray.tasks.evaluator import Evaluator
from keblm_ray.tasks.grid import EXECUTION, Grid

if TYPE_CHECKING:
    from keblm_ray.cluster.nodes import Cluster

Jobs = dict[str, Callable[[TaskData], None]]
"""Jobs that store their own results and may run in parallel, each under a line about it."""


def task_kind(task: TrainableTask) -> str:
    """Returns the name under which a fine-tuning keeps its task's settings."""
    return f"task.{task.task}"


@dataclass(frozen=True)
class Study:
    """The fine-tuning of one model, with a trial for each point of the grid and each seed."""

    name: str
    grid: Grid
    saved: SavedModel
    data: TaskData
    root: Location
    """The folder of the results. Studies with the same root share equal trials."""
    metadata: RunMetadata

    @cached_property
    def trials(self) -> list[list[Trial]]:
        """The trials of each point, one for each seed."""
        backbone = self.saved.backbone
        if backbone.revision is None:
            backbone = replace(backbone, copy=self.root / "backbones" / backbone.fingerprint)
        saved = replace(self.saved, backbone=backbone)
        return [[self._trial(task, saved) for task in point] for point in self.grid.points]

    def training(self) -> Jobs:
        """Returns a job for each trial that has not finished."""
        trials = (trial for point in self.trials for trial in point if not trial.is_done)
        distinct = {str(trial.folder): trial for trial in trials}  # `steps` overrides `epochs`.
        return {trial.label: trial.train for trial in distinct.values()}

    def testing(self) -> Jobs:
        """Returns a job for each seed of the selected point. No other ever reads the test split."""
        if not self._final_fingerprint:
            return {}
        return {
            f"{trial.label}, final scores": partial(trial.test, fingerprint=self._final_fingerprint)
            for trial in self.selected
            if not FinalPredictions.find_whole(trial.final_file(self._final_fingerprint))
        }

    @cached_property
    def points(self) -> list[Point]:
        return [self._point(trials) for trials in self.trials]

    @cached_property
    def selected(self) -> list[Trial]:
        """The seeds of the first point that has the best mean on dev."""
        means = {place: point.dev.mean for place, point in enumerate(self.points) if point.dev}
        if not means:
            raise StageError(f"{self.name} diverged: its outputs are not finite. Try a lower lr.")
        return self.trials[max(means, key=means.__getitem__)]

    def outcome(self) -> Outcome:
        """Scores the selected point's stored predictions."""
        task = self.selected[0].task
        predictions = {
            trial.task.seed: {"dev": trial.history().answers} | self._final(trial).by_split
            for trial in self.selected
        }
        scores = [
            {split: Evaluator(task, self.data, split).score(splits[split]) for split in splits}
            for splits in predictions.values()
        ]
        results = Results(
            model=self.name,
            settings=task.model_dump(mode="json", exclude={"seed", *EXECUTION}),
            seeds=list(predictions),
            grid=self.points,
            scores=spreads(scores),
            notes=[*task.notes(self.data, self.saved.backbone.tokenizer), *self._trial_notes()],
            examples=fingerprints(self.data),
        )
        results.linking = self._final(self.selected[results.best_seed]).evidence
        return Outcome(results, predictions)

    def publish(self, results: Results) -> None:
        """Writes `model/` from the seed that did best on dev, and its scores to `scores.json`."""
        from keblm_ray.model.saving import save_finetuned

        trial = self.selected[results.best_seed]
        task, final, manifest = trial.task, self._final(trial), self._manifest(trial)
        scores: SplitScores = {
            split: {metric: spread.seeds[results.best_seed] for metric, spread in metrics.items()}
            for split, metrics in results.scores.items()
        }
        rows = [("Split", *task.metrics)]
        for split, values in scores.items():
            rows.append((split, *(f"{values[x]:.1%}" if x in values else "" for x in task.metrics)))
        card = model_card(manifest, self.saved.backbone.model_type, rows)
        summary = {x: task.summarize(self.data, x, scores[x], final) for x in scores}
        content = f"{json.dumps(summary, indent=2)}\n".encode()
        model, file = self.root / "model", self.root / "scores.json"
        if not manifest.is_in(model):
            fused = trial.trained(self.data)
            file.delete()
            with replacing(model, manifest) as draft:
                save_finetuned(fused, draft, with_backbone=manifest.revision is None)
                write_card(model, card)
        if not ((model / CARD).exists() and file.exists() and file.read_bytes() == content):
            write_card(model, card)
            file.write_bytes(content)
        task.save_extras(self.root, manifest.fingerprint, self.data, final)

    def _manifest(self, trial: Trial) -> Manifest:
        task, history, start = trial.task, trial.history(), self.saved.manifest
        dump = partial(task.model_dump, mode="json", exclude_none=True)
        entry = TaskEntry(
            task=task.task,
            labels=self.data.labels,
            settings=dump(include=set(task.prediction_keys)),
            training=dump(exclude={*task.data_keys, *EXECUTION}),
        )
        has_new_backbone = task.tune == "all" and history.steps
        changes = {
            "format": FORMAT,
            "fingerprint": trial.folder.name,
            "revision": None if has_new_backbone else start.revision,
            "finetuned": entry,
            "joint": None,
            "trained": history.checksum,
        }
        return start.model_copy(update=changes)

    @cached_property
    def _final_fingerprint(self) -> str | None:
        return self.data.final_fingerprint()

    def _final(self, trial: Trial) -> FinalPredictions:
        name = self._final_fingerprint
        return FinalPredictions.read(trial.final_file(name)) if name else FinalPredictions()

    def _trial_notes(self) -> Iterator[str]:
        for trial in (trial for point in self.trials for trial in point):
            history = trial.history()
            if history.diverged:
                yield f"{trial.label} diverged, and was stopped."
            elif trial.task.epochs and not history.steps:
                yield f"{trial.label} had nothing to train, and is scored as it is."

    @cached_property
    def _shared_fingerprints(self) -> list[str]:
        """The name of the model with the data: today's, and then any that older trials have."""
        names = []
        for format in dict.fromkeys([FORMAT, self.metadata.first_format]):
            splits = (migrate.split_content(self.data, split, format) for split in ("train", "dev"))
            names.append(fingerprint(self.saved.fingerprint, fingerprint(*splits)))
        return names

    def _trial(self, task: TrainableTask, saved: SavedModel) -> Trial:
        varied = [f"{key}={value}" for key, value in self.grid.varied(task).items()]
        label = ", ".join([self.name, *varied, f"seed {task.seed}"])
        kept = self.metadata.kept(task_kind(task), task)
        if "pooling" in type(task).model_fields:  # Finding the model's pooling may ask the hub.
            task = task.with_pooling(self.saved.pooling)
        task = kept.with_lr(task, saved.backbone.shape.width)
        unused = task.data_keys | EXECUTION | {"epochs" if task.steps else "steps"}
        settings = kept.identity(task, set(type(task).model_fields) - unused)
        names = (fingerprint(shared, task.task, settings) for shared in self._shared_fingerprints)
        today, *earlier = (self.root / "trials" / name for name in names)
        return Trial(label, task, saved, next(filter(Location.files, earlier), today))

    def _point(self, trials: Sequence[Trial]) -> Point:
        task, histories = trials[0].task, [trial.history() for trial in trials]
        epochs = [[scores[task.metrics[0]] for scores in history.dev] for history in histories]
        return Point(
            settings=self.grid.varied(task),
            dev=Spread.of(list(map(max, epochs))) if all(epochs) else None,
            epochs=epochs,
            steps=max(history.steps for history in histories),
            seconds=sum(history.seconds for history in histories),
        )


def run_studies(studies: Sequence[Study], mark: Location) -> None:
    """Trains all trials, and then tests the selected ones. Starts Ray only if that can help."""
    data, max_workers = studies[0].data, studies[0].grid.task.workers
    with ExitStack() as stack:
        cluster = None
        for phase in (Study.training, Study.testing):
            calls = {label: call for study in studies for label, call in phase(study).items()}
            wants_ray = cluster or cluster_address() or (len(calls) > 1 and max_workers != 1)
            if calls and wants_ray:
                cluster = cluster or _connect(studies, mark, stack)
                from keblm_ray.cluster.parallel import run_parallel

                options = cluster.model_task_options(min(len(calls), max_workers or len(calls)))
                run_parallel(list(calls.values()), data, labels=list(calls), **options)
            else:
                for call in calls.values():
                    call(data)


def _connect(studies: Sequence[Study], mark: Location, stack: ExitStack) -> "Cluster":
    """Connects to Ray, and makes sure that every node can reach the output and the models."""
    from keblm_ray.cluster.connection import connected
    from keblm_ray.model.saving import stage_backbone

    cluster = stack.enter_context(connected())
    if not cluster.is_private:
        models = [study.trials[0][0].saved for study in studies]
        manifest = {"--model": models[0] / "manifest.json"} if models[0].adapters else {}
        cluster.require_shared({"--out": mark, **manifest})
        for model in models:
            stage_backbone(model.backbone)
    return cluster
