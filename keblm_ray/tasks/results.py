"""What a fine-tuning leaves for people and programs to read."""

import json
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import BaseModel, Field, JsonValue

from keblm_ray.errors import InputError
from keblm_ray.record import Record
from keblm_ray.settings import fingerprint
from keblm_ray.storage import Location
from keblm_ray.tasks.base import Answer, Corpus, Task
from keblm_ray.tasks.significance import Gain, paired_gains

SCORED = ("dev", "test")
FEWEST_DOCUMENTS = 10
"""Resampling fewer would show almost no spread."""
Scores = dict[str, dict[str, float]]
"""By split, and then by metric."""
BySeed = dict[int, dict[str, list[Answer]]]
"""Answers by seed, and then by split."""


class Spread(BaseModel):
    mean: float
    std: float | None
    """The sample standard deviation over seeds, if there are several."""
    seeds: list[float]

    @classmethod
    def of(cls, scores: list[float]) -> Self:
        std = statistics.stdev(scores) if len(scores) > 1 else None
        return cls(mean=statistics.fmean(scores), std=std, seeds=scores)


class Point(BaseModel):
    settings: dict[str, JsonValue]
    """Those that the grid varies."""
    dev: Spread | None
    """Of the selecting metric. None if a seed diverged in its first epoch."""
    epochs: list[list[float]]
    """For each seed, that metric after each epoch."""
    steps: int
    seconds: float
    """Of all its seeds together."""


class Results(Record):
    model: str
    settings: dict[str, JsonValue]
    """Of the point that dev selected."""
    seeds: list[int]
    grid: list[Point]
    scores: dict[str, dict[str, Spread]]
    notes: list[str]
    examples: dict[str, str]
    """A fingerprint of each split, with its dictionary if it has one."""
    baseline: str | None = None
    gains: dict[str, dict[str, Gain]] = Field({})


class Ablation(Record):
    rows: dict[str, Results]


@dataclass(frozen=True)
class Outcome:
    """Results, with the answers that they were counted from."""

    results: Results
    answers: BySeed

    @classmethod
    def read(cls, folder: Location, corpus: Corpus) -> Self:
        """Refuses results on other examples than the corpus's."""
        if not (results := Results.find(folder / "results.json")):
            raise InputError(f"{folder} has no results.json. Give the --out of a finetune.")
        ours = fingerprints(corpus)
        if odd := [split for split in ours if results.examples.get(split) != ours[split]]:
            raise InputError(
                f"{folder} was scored on other {odd[0]} examples, or another dictionary."
            )
        answers = {
            seed: {
                split: _read_answers(_file(folder, seed, split), len(corpus.splits[split]))
                for split in ours
            }
            for seed in results.seeds
        }
        return cls(results, answers)

    def compare(self, baseline: "Outcome", task: Task, corpus: Corpus) -> None:
        self.results.baseline = baseline.results.model
        for split in self.results.scores:
            ours, theirs = (
                np.stack([task.counts(corpus, split, each[split]) for each in side.values()])
                for side in (self.answers, baseline.answers)
            )
            unit, units = "documents", [example.document for example in corpus.splits[split]]
            if len(set(units)) < FEWEST_DOCUMENTS:
                unit, units = "examples", list(map(str, range(len(units))))
            self.results.gains[split] = paired_gains(ours, theirs, units, task.measure)
            self.results.notes.append(f"{split}: intervals resample {len(set(units)):,} {unit}.")
        if min(len(self.answers), len(baseline.answers)) == 1:
            self.results.notes.append("With one seed, the intervals leave out luck in training.")

    def write(self, folder: Location, task: Task, corpus: Corpus) -> None:
        for entry in ("results.json", "predictions"):
            (folder / entry).delete()
        for seed, splits in self.answers.items():
            for split, answers in splits.items():
                rows = (
                    {"id": example.id, "gold": task.gold(example), "predicted": answer}
                    for example, answer in zip(corpus.splits[split], answers, strict=True)
                )
                lines = "".join(f"{json.dumps(row)}\n" for row in rows)
                _file(folder, seed, split).write_bytes(lines.encode())
        self.results.write(folder / "results.json")


def fingerprints(corpus: Corpus) -> dict[str, str]:
    return {name: fingerprint(corpus.content(name)) for name in SCORED if name in corpus.splits}


def spreads(scores: Sequence[Scores]) -> dict[str, dict[str, Spread]]:
    return {
        split: {name: Spread.of([each[split][name] for each in scores]) for name in metrics}
        for split, metrics in scores[0].items()
    }


def _file(folder: Location, seed: int, split: str) -> Location:
    return folder / f"predictions/seed-{seed}/{split}.jsonl"


def _read_answers(file: Location, count: int) -> list[Answer]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        if len(lines := file.read_bytes().splitlines()) == count:
            return [json.loads(line)["predicted"] for line in lines]
    raise InputError(f"{file} is missing or damaged.")
