"""A fine-tuning's results and predictions: writing them, reading them, and comparing two."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np

from keblm_ray.errors import InputError
from keblm_ray.evaluation.bootstrap import ONE_SEED, paired_bootstrap, resampling_units
from keblm_ray.runs import migrate
from keblm_ray.runs.results import Results, Spread, predictions_file
from keblm_ray.store import Location, fingerprint
from keblm_ray.tasks.base import SCORED, Floats, Prediction, TaskData, TrainableTask
from keblm_ray.tasks.evaluator import Evaluator

SplitScores = dict[str, dict[str, float]]
"""The keys are the split, and then the metric."""


@dataclass(frozen=True)
class Outcome:
    """Results, with the predictions that they were counted from."""

    results: Results
    predictions: dict[int, dict[str, list[Prediction]]]
    """The keys are the seed, and then the split."""

    @classmethod
    def read(cls, folder: Location, data: TaskData) -> Self:
        """Reads an earlier fine-tuning, which must have been scored on the same examples."""
        if not (results := Results.find(folder / "results.json")):
            raise InputError(f"{folder} has no results.json. Give the --out of a finetune.")
        splits = [split for split in SCORED if split in data.splits]
        for split in splits:
            if results.examples.get(split) != migrate.split_fingerprint(
                data, split, results.format
            ):
                problem = f"{folder} was scored on other {split} examples, or another dictionary."
                raise InputError(problem)
        predictions = {
            seed: {split: _read_predictions(folder, seed, split, data) for split in splits}
            for seed in results.seeds
        }
        return cls(results, predictions)

    def compare(self, baseline: "Outcome", task: TrainableTask, data: TaskData) -> None:
        """Adds the gains over a baseline to the results."""
        self.results.baseline = baseline.results.model
        for split, scores in self.results.scores.items():
            evaluator = Evaluator(task, data, split)
            ours, theirs = self._counts(evaluator), baseline._counts(evaluator)
            word, units = resampling_units(evaluator)
            differences = paired_bootstrap(ours, theirs, units, task.measure)
            self.results.gains[split] = {metric: differences[metric].gain() for metric in scores}
            self.results.notes.append(f"{split}: intervals resample {len(set(units)):,} {word}.")
        if min(len(self.predictions), len(baseline.predictions)) == 1:
            self.results.notes.append(ONE_SEED)

    def write(self, folder: Location, task: TrainableTask, data: TaskData) -> None:
        for entry in ("results.json", "predictions"):
            (folder / entry).delete()
        for seed, splits in self.predictions.items():
            for split, predictions in splits.items():
                rows = (
                    {"id": example.id, "gold": task.gold(example), "predicted": prediction}
                    for example, prediction in zip(data.splits[split], predictions, strict=True)
                )
                lines = "".join(f"{json.dumps(row)}\n" for row in rows)
                (folder / predictions_file(seed, split)).write_bytes(lines.encode())
        self.results.write(folder / "results.json")

    def _counts(self, evaluator: Evaluator) -> Floats:
        seeds = self.predictions.values()
        return np.stack([evaluator.counts(splits[evaluator.split]) for splits in seeds])


def fingerprints(data: TaskData) -> dict[str, str]:
    """Returns a fingerprint of each scored split."""
    return {split: fingerprint(data.content(split)) for split in SCORED if split in data.splits}


def spreads(seeds: Sequence[SplitScores]) -> dict[str, dict[str, Spread]]:
    """Gathers the scores of all seeds, by split and metric."""
    return {
        split: {name: Spread.of([scores[split][name] for scores in seeds]) for name in metrics}
        for split, metrics in seeds[0].items()
    }


def _read_predictions(folder: Location, seed: int, split: str, data: TaskData) -> list[Prediction]:
    file = folder / predictions_file(seed, split)
    with suppress(OSError, ValueError, KeyError, TypeError):
        lines = file.read_bytes().splitlines()
        if len(lines) == len(data.splits[split]):
            return [json.loads(line)["predicted"] for line in lines]
    raise InputError(f"{file} is missing, damaged or out of date. Run its command again.")
