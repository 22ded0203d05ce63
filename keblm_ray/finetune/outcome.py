"""What a fine-tuning leaves for people and programs to read."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np

from keblm_ray.errors import InputError
from keblm_ray.evaluation.significance import paired_gains, units_of
from keblm_ray.linking.evidence import Evidence
from keblm_ray.runs.results import Results, Spread
from keblm_ray.store import Location, fingerprint
from keblm_ray.tasks.base import Task
from keblm_ray.tasks.labelled import SCORED, Answer, Corpus

SplitScores = dict[str, dict[str, float]]
"""By split, and then by metric."""
BySeed = dict[int, dict[str, list[Answer]]]
"""Answers by seed, and then by split."""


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
            problem = f"{folder} was scored on other {odd[0]} examples, or another dictionary."
            raise InputError(problem)
        answers: BySeed = {seed: {} for seed in results.seeds}
        for seed, split in product(results.seeds, ours):
            file = _file(folder, seed, split)
            answers[seed][split] = _read_answers(file, len(corpus.splits[split]))
        return cls(results, answers)

    def compare(self, baseline: "Outcome", task: Task, corpus: Corpus) -> None:
        self.results.baseline = baseline.results.model
        for split, scores in self.results.scores.items():
            ours, theirs = (
                np.stack([task.counts(corpus, split, each[split]) for each in side.values()])
                for side in (self.answers, baseline.answers)
            )
            unit, units = units_of(corpus.splits[split])
            gains = paired_gains(ours, theirs, units, task.measure)
            self.results.gains[split] = {metric: gains[metric] for metric in scores}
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


def spreads(scores: Sequence[SplitScores]) -> dict[str, dict[str, Spread]]:
    return {
        split: {name: Spread.of([each[split][name] for each in scores]) for name in metrics}
        for split, metrics in scores[0].items()
    }


def with_evidence(scores: SplitScores, evidence: dict[str, Evidence]) -> Mapping[str, object]:
    """As `evaluate` prints them, and `scores.json` holds them."""
    return {s: evidence[s].beside(own) if s in evidence else own for s, own in scores.items()}


def _file(folder: Location, seed: int, split: str) -> Location:
    return folder / f"predictions/seed-{seed}/{split}.jsonl"


def _read_answers(file: Location, count: int) -> list[Answer]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        lines = file.read_bytes().splitlines()
        if len(lines) == count:
            return [json.loads(line)["predicted"] for line in lines]
    raise InputError(f"{file} is missing, damaged or out of date. Run its command again.")
