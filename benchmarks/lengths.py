"""Measures how many tokens real examples have, and stores histograms of those lengths.

`python -m benchmarks.lengths DATA` writes them to `lengths.json`.

An example is one text, a pair of names, or a triple with its negatives. The texts of one example
are of about one length, which matters to a baseline that groups by length. So a histogram counts
examples by their longest text and by the mean of their others.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.corpus import FOR_MENTIONS, JOINTLY, prepared_plan
from keblm_ray.data.batches import make_steps
from keblm_ray.model.batch import Integers

HISTOGRAMS = Path(__file__).with_name("lengths.json")
SAMPLE = 8192

Lengths = dict[str, Integers]
"""Maps a stage to its lengths, as [examples, texts in an example].

The joint stage has two entries, `pairs` and `triples`.
"""


def real_lengths(data: Path) -> Lengths:
    lengths = {}
    with TemporaryDirectory() as folder:
        stages = {stage.name: stage for stage in prepared_plan(data, Path(folder)).stages}
        stages["mentions"] = prepared_plan(data, Path(folder), stages=FOR_MENTIONS).stages[0]
        joint = prepared_plan(data, Path(folder), stages=JOINTLY).final
        for name, dataset in zip(("pairs", "triples"), joint.datasets, strict=True):
            stages[name] = replace(joint, datasets=(dataset,))
        for name, stage in stages.items():
            size = stage.objective.examples_per_step
            steps = list(make_steps(stage, 0, SAMPLE // size))
            texts = np.concatenate([step.batch.lengths for step in steps])
            lengths[name] = texts.reshape(size * len(steps), -1)
    return lengths


def stored_lengths() -> Lengths:
    lengths = {}
    for name, histogram in json.loads(HISTOGRAMS.read_text()).items():
        longest, others, examples = np.array(histogram["longest, others, examples"]).T
        texts = np.stack([longest, *[others] * (histogram["texts"] - 1)], axis=1)
        lengths[name] = texts.repeat(examples, axis=0)
    return lengths


def histogram(lengths: Integers) -> dict[str, object]:
    texts, longest = lengths.shape[1], lengths.max(axis=1)
    others = np.rint((lengths.sum(axis=1) - longest) / max(1, texts - 1)).astype(int)
    kinds, examples = np.unique(np.stack([longest, others], axis=1), axis=0, return_counts=True)
    return {"texts": texts, "longest, others, examples": np.c_[kinds, examples].tolist()}


if __name__ == "__main__":
    lines = [
        f'"{name}": {json.dumps(histogram(lengths), separators=(",", ":"))}'
        for name, lengths in real_lengths(Path(sys.argv[1])).items()
    ]
    HISTOGRAMS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
