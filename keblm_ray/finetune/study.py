"""One model over a task's grid: its trials, the point that dev selects, and what is published."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from keblm_ray.errors import StageError
from keblm_ray.finetune.grid import EXECUTION, Grid
from keblm_ray.finetune.outcome import Outcome, SplitScores, fingerprints, spreads
from keblm_ray.finetune.trial import Answers, Trial
from keblm_ray.model.card import model_card
from keblm_ray.model.manifest import TaskEntry, replacing
from keblm_ray.model.saved import SavedModel
from keblm_ray.runs.origin import Origin
from keblm_ray.runs.results import Point, Results, Spread
from keblm_ray.store import Location, fingerprint
from keblm_ray.tasks.base import Corpus, Task

Jobs = dict[str, Callable[[Corpus], None]]
"""Jobs that store their own results and may run side by side, each by a line about it."""


@dataclass(frozen=True)
class Study:
    name: str
    grid: Grid
    saved: SavedModel
    corpus: Corpus
    root: Location
    """Studies that share it share equal trials."""
    origin: Origin

    @cached_property
    def trials(self) -> list[list[Trial]]:
        """For each point, one for each seed."""
        data = fingerprint(self.corpus.content("train"), self.corpus.content("dev"))
        shared = fingerprint(self.saved.fingerprint, data)
        backbone = self.saved.backbone
        if backbone.revision is None:
            backbone = replace(backbone, copy=self.root / "backbones" / backbone.fingerprint)
        saved = replace(self.saved, backbone=backbone)
        return [[self._trial(task, saved, shared) for task in point] for point in self.grid.points]

    def training(self) -> Jobs:
        trials = (trial for point in self.trials for trial in point if not trial.is_done)
        distinct = {str(trial.folder): trial for trial in trials}  # `steps` overrides `epochs`.
        return {trial.label: trial.train for trial in distinct.values()}

    def testing(self) -> Jobs:
        """Only the selected point ever reads the test split, and once for each seed."""
        if "test" not in self.corpus.splits:
            return {}
        return {
            f"{trial.label}, on test": partial(trial.test, fingerprint=self._test)
            for trial in self.selected
            if not trial.test_file(self._test).exists()
        }

    @cached_property
    def points(self) -> list[Point]:
        return [self._point(trials) for trials in self.trials]

    @cached_property
    def selected(self) -> list[Trial]:
        """The seeds of the point with the best mean on dev. Of equal ones, the first."""
        means = {place: point.dev.mean for place, point in enumerate(self.points) if point.dev}
        if not means:
            raise StageError(f"{self.name} diverged: its outputs are not finite. Try a lower lr.")
        return self.trials[max(means, key=means.__getitem__)]

    def outcome(self) -> Outcome:
        task, answers = self.selected[0].task, {}
        for trial in self.selected:
            own = answers[trial.task.seed] = {"dev": trial.history().answers}
            if "test" in self.corpus.splits:
                own["test"] = Answers.read(trial.test_file(self._test)).answers
        scores = [
            {split: task.score(self.corpus, split, each) for split, each in own.items()}
            for own in answers.values()
        ]
        results = Results(
            model=self.name,
            settings=task.model_dump(mode="json", exclude={"seed", *EXECUTION}),
            seeds=list(answers),
            grid=self.points,
            scores=spreads(scores),
            notes=[*task.notes(self.corpus, self.saved.backbone.tokenizer), *self._mishaps()],
            examples=fingerprints(self.corpus),
        )
        return Outcome(results, answers)

    def publish(self, results: Results) -> None:
        """`model/` is the seed that did best on dev, and `scores.json` has its own scores."""
        from keblm_ray.model.saving import save_finetuned

        dev = results.scores["dev"][self.grid.task.metrics[0]].seeds
        place = dev.index(max(dev))
        trial = self.selected[place]
        task, start = trial.task, self.saved.manifest
        settings = task.model_dump(mode="json", include=set(task.answer_keys), exclude_none=True)
        unused = {*task.data_keys, *EXECUTION}
        training = task.model_dump(mode="json", exclude=unused, exclude_none=True)
        is_changed = task.tune == "all" and trial.history().steps
        labels, revision = self.corpus.labels, None if is_changed else start.revision
        entry = TaskEntry(task=task.task, labels=labels, settings=settings, training=training)
        changes = {"fingerprint": trial.folder.name, "revision": revision, "finetuned": entry}
        manifest = start.model_copy(update=changes | {"joint": None})
        scores: SplitScores = {
            split: {metric: spread.seeds[place] for metric, spread in metrics.items()}
            for split, metrics in results.scores.items()
        }
        rows = [(split, *(f"{x:.1%}" for x in own.values())) for split, own in scores.items()]
        card = model_card(manifest, [("Split", *task.metrics), *rows])
        file, content = self.root / "scores.json", f"{json.dumps(scores, indent=2)}\n".encode()
        if not manifest.is_in(self.root / "model"):
            file.delete()
            with replacing(self.root / "model", manifest) as draft:
                fused = trial.trained(self.corpus)
                save_finetuned(fused, draft, with_backbone=manifest.revision is None)
        if not file.exists() or file.read_bytes() != content:  # Else its owner's edits stay.
            (self.root / "model/README.md").write_bytes(card)
            file.write_bytes(content)

    @cached_property
    def _test(self) -> str:
        return fingerprint(self.corpus.content("test"))

    def _mishaps(self) -> Iterator[str]:
        for trial in (trial for point in self.trials for trial in point):
            history = trial.history()
            if history.diverged:
                yield f"{trial.label} diverged, and was stopped."
            elif trial.task.epochs and not history.steps:
                yield f"{trial.label} had nothing to train, and is scored as it is."

    def _trial(self, task: Task, saved: SavedModel, shared: str) -> Trial:
        varied = [f"{key}={value}" for key, value in self.grid.varied(task).items()]
        label = ", ".join([self.name, *varied, f"seed {task.seed}"])
        task = self.origin.with_lr(task, saved.backbone.shape.width)
        unused = task.data_keys | EXECUTION | {"epochs" if task.steps else "steps"}
        settings = self.origin.identity(task, set(type(task).model_fields) - unused)
        own = fingerprint(shared, task.task, settings)
        return Trial(label, task, saved, self.root / "trials" / own)

    def _point(self, trials: Sequence[Trial]) -> Point:
        task, histories = trials[0].task, [trial.history() for trial in trials]
        epochs = [[scores[task.metrics[0]] for scores in each.dev] for each in histories]
        return Point(
            settings=self.grid.varied(task),
            dev=Spread.of(list(map(max, epochs))) if all(epochs) else None,
            epochs=epochs,
            steps=max(each.steps for each in histories),
            seconds=sum(each.seconds for each in histories),
        )
