"""Fine-tunes one model over a task's grid, selects a point on dev, and writes its results.

Trials run one by one in this process, or in parallel on a Ray cluster's GPUs or cores.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from keblm_ray.cluster.startup import has_ray
from keblm_ray.errors import InputError, StageError
from keblm_ray.evaluation.bootstrap import ONE_SEED, Seeds, compare_predictions, resampling_units
from keblm_ray.finetuning.trial import Trial
from keblm_ray.model.loader import SavedModel
from keblm_ray.model.manifest import CARD, Manifest, TaskEntry, model_card, replacing, write_card
from keblm_ray.runs import migrate
from keblm_ray.runs.metadata import RunMetadata
from keblm_ray.runs.results import Point, Results, Spread, predictions_file
from keblm_ray.store import Location, fingerprint
from keblm_ray.store.record import FORMAT
from keblm_ray.tasks.base import FinalPredictions, Prediction, TaskData, TrainableTask
from keblm_ray.tasks.evaluator import Evaluator
from keblm_ray.tasks.grid import EXECUTION, Grid

if TYPE_CHECKING:
    from keblm_ray.cluster.nodes import Cluster

Jobs = dict[str, Callable[[TaskData], None]]
"""Jobs store their own results and may run in parallel. The key of each is a line about it."""


def task_kind(task: TrainableTask) -> str:
    """Returns the name under which a fine-tuning keeps its task's settings."""
    return f"task.{task.task}"


class Baseline(NamedTuple):
    name: str
    predictions: dict[str, Seeds]


def read_baseline(folder: Location, data: TaskData) -> Baseline:
    """Reads an earlier fine-tuning, which must have been scored on the same examples."""
    if not (results := Results.find(folder / "results.json")):
        raise InputError(f"{folder} has no results.json. Give the --out of a finetune.")
    predictions = {}
    for split in data.scored:
        if results.examples.get(split) != migrate.split_fingerprint(data, split, results.format):
            problem = f"{folder} was scored on other {split} examples, or another dictionary."
            raise InputError(problem)
        files = (folder / predictions_file(seed, split) for seed in results.seeds)
        predictions[split] = [_read_predictions(file, len(data.splits[split])) for file in files]
    return Baseline(results.model, predictions)


def _read_predictions(file: Location, count: int) -> list[Prediction]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        lines = file.read_bytes().splitlines()
        if len(lines) == count:
            return [json.loads(line)["predicted"] for line in lines]
    raise InputError(f"{file} is missing, damaged or out of date. Run its command again.")


@dataclass(frozen=True)
class Study:
    """Fine-tunes one model, with a trial for each point of the grid and each seed."""

    name: str
    grid: Grid
    saved: SavedModel
    data: TaskData
    root: Location
    """Studies with the same root folder share equal trials."""
    metadata: RunMetadata

    @cached_property
    def trials(self) -> list[list[Trial]]:
        """Returns the trials of each point, one for each seed."""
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
        """Returns the seeds of the first point that has the best mean on dev."""
        means = {place: point.dev.mean for place, point in enumerate(self.points) if point.dev}
        if not means:
            raise StageError(f"{self.name} diverged: its outputs are not finite. Try a lower lr.")
        return self.trials[max(means, key=means.__getitem__)]

    @cached_property
    def predictions(self) -> dict[str, Seeds]:
        """Reads what the selected point has predicted on each split."""
        seeds = [{"dev": t.history().answers} | self._final(t).by_split for t in self.selected]
        return {split: [seed[split] for seed in seeds] for split in self.data.scored}

    def results(self, baseline: Baseline | None) -> Results:
        """Scores the selected point, with its gains if there is a baseline."""
        task, data = self.selected[0].task, self.data
        results = Results(
            model=self.name,
            settings=task.model_dump(mode="json", exclude={"seed", *EXECUTION}),
            seeds=[trial.task.seed for trial in self.selected],
            grid=self.points,
            scores={},
            notes=[*task.notes(data, self.saved.backbone.tokenizer), *self._trial_notes()],
            examples={split: fingerprint(data.content(split)) for split in data.scored},
            baseline=baseline.name if baseline else None,
        )
        for split, seeds in self.predictions.items():
            evaluator = Evaluator(task, data, split)
            scores = list(map(evaluator.score, seeds))
            results.scores[split] = {m: Spread.of([seed[m] for seed in scores]) for m in scores[0]}
            if baseline:
                differences = compare_predictions(evaluator, seeds, baseline.predictions[split])
                results.gains[split] = {metric: differences[metric].gain() for metric in scores[0]}
                word, units = resampling_units(evaluator)
                results.notes.append(f"{split}: intervals resample {len(set(units)):,} {word}.")
        if baseline and 1 in (len(self.selected), len(baseline.predictions["dev"])):
            results.notes.append(ONE_SEED)
        dev = self.predictions["dev"][results.best_seed]
        if failure := task.failure(data.splits["dev"], dev):
            steps = self.selected[results.best_seed].history().steps
            results.failure = f"{failure} {_advice(task, steps)}"
            results.notes.insert(0, results.failure)
        results.linking = self._final(self.selected[results.best_seed]).evidence
        return results

    def write(self, folder: Location, results: Results) -> None:
        """Replaces a folder's predictions and results. It can then serve as a baseline."""
        for entry in ("results.json", "predictions"):
            (folder / entry).delete()
        for split, seeds in self.predictions.items():
            for seed, predictions in zip(results.seeds, seeds, strict=True):
                rows = (
                    {"id": example.id, "gold": self.grid.task.gold(example), "predicted": predicted}
                    for example, predicted in zip(self.data.splits[split], predictions, strict=True)
                )
                lines = "".join(f"{json.dumps(row)}\n" for row in rows)
                (folder / predictions_file(seed, split)).write_bytes(lines.encode())
        results.write(folder / "results.json")

    def publish(self, results: Results) -> None:
        """Writes `model/` from the seed that did best on dev, and its scores to `scores.json`."""
        from keblm_ray.model.saving import save_finetuned

        trial = self.selected[results.best_seed]
        task, final, manifest = trial.task, self._final(trial), self._manifest(trial)
        scores = {
            split: {metric: spread.seeds[results.best_seed] for metric, spread in metrics.items()}
            for split, metrics in results.scores.items()
        }
        rows = [("Split", *task.metrics)]
        for split, values in scores.items():
            rows.append((split, *(f"{values[m]:.1%}" if m in values else "" for m in task.metrics)))
        card = model_card(manifest, self.saved.backbone.model_type, rows)
        summary = {
            split: task.summarize(self.data, split, scores[split], final) for split in scores
        }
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
        task = trial.task.for_prediction(self.saved, self.data)
        history, start = trial.history(), self.saved.manifest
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
            "adapters": {name: start.adapters[name] for name in self.saved.adapters},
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
                kept = " Its best epoch before that is kept." if history.dev else ""
                yield f"{trial.label} diverged in epoch {len(history.dev) + 1}.{kept}"
            elif trial.task.epochs != 0 and not history.steps:
                yield f"{trial.label} had nothing to train, and is scored as it is."

    @cached_property
    def _shared_fingerprints(self) -> list[str]:
        """Names the model with the data: as today, and then as any older trials are named."""
        names = []
        for format in dict.fromkeys([FORMAT, self.metadata.first_format]):
            splits = (migrate.split_content(self.data, split, format) for split in ("train", "dev"))
            names.append(fingerprint(self.saved.fingerprint, fingerprint(*splits)))
        return names

    def _trial(self, task: TrainableTask, saved: SavedModel) -> Trial:
        varied = [f"{key}={value}" for key, value in self.grid.varied(task).items()]
        label = ", ".join([self.name, *varied, f"seed {task.seed}"])
        kept = self.metadata.kept(task_kind(task), task)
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
        kept = [
            row[history.best or 0] for row, history in zip(epochs, histories, strict=True) if row
        ]
        return Point(
            settings=self.grid.varied(task),
            dev=Spread.of(kept) if all(epochs) else None,
            epochs=epochs,
            steps=max(history.steps for history in histories),
            seconds=sum(history.seconds for history in histories),
        )


def _advice(task: TrainableTask, steps: int) -> str:
    trained = f"It trained for {steps:,} step{'s' * (steps != 1)}"
    if steps < task.min_steps:
        return f"{trained}. Try steps={task.min_steps}."
    return f"{trained} with lr={task.lr:g}. Check the labels, add more, or try another lr."


def run_studies(studies: Sequence[Study], mark: Location) -> None:
    """Trains all trials, and then tests the selected ones. Starts Ray only if that can help."""
    data, max_workers = studies[0].data, studies[0].grid.task.workers
    with ExitStack() as stack:
        cluster = None
        for phase in (Study.training, Study.testing):
            calls = {label: call for study in studies for label, call in phase(study).items()}
            wants_ray = cluster or has_ray(fewest_nodes=2) or (len(calls) > 1 and max_workers != 1)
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
