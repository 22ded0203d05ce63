"""Describes a fine-tuning or an ablation for its trackers."""

import time
from collections.abc import Iterator, Mapping

from keblm_ray.finetuning.study import Study
from keblm_ray.runs.results import Results
from keblm_ray.store import fingerprint
from keblm_ray.tasks.grid import EXECUTION
from keblm_ray.trackers.record import Point, TrackerRecord, metric_name, plain_settings


def tracker_record(studies: Mapping[str, Study], results: Mapping[str, Results]) -> TrackerRecord:
    """Takes the rows by name. Their curves and scores are sent once there are results."""
    first = next(iter(studies.values()))
    trials = (trial for study in studies.values() for point in study.trials for trial in point)
    record = TrackerRecord(
        name=first.root.name,
        model=fingerprint([trial.folder.name for trial in trials]),
        settings={"task": first.grid.task.task, "model": first.saved.manifest.fingerprint},
    )
    for row, found in list(results.items()):  # Another thread adds to them.
        study, prefix = studies[row], f"{metric_name(row)}/" if len(studies) > 1 else ""
        record.settings |= plain_settings(study.selected[0].task, prefix, {"seed", *EXECUTION})
        for number, (trial, *_) in enumerate(study.trials, 1):
            fixed = type(trial.task).model_fields.keys() - study.grid.keys
            record.settings |= plain_settings(trial.task, f"{prefix}point-{number}.", fixed)
        record.points += _epochs(study, found, prefix)
        for split, scores in found.scores.items():
            for metric in scores.keys() & study.grid.task.metrics:
                record.scores[f"{prefix}{split}/{metric}"] = scores[metric].mean
    return record


def _epochs(study: Study, results: Results, prefix: str) -> Iterator[Point]:
    metric = study.grid.task.metrics[0]
    for number, point in enumerate(results.grid, 1):
        for seed, scores in zip(results.seeds, point.epochs, strict=True):
            trial = f"{prefix}point-{number}-seed-{seed}"
            for epoch, score in enumerate(scores, 1):
                yield Point(trial, "dev", epoch, time.time(), {metric: score})
