"""The KEBLM paper's pretraining of BERT-base in GPU hours. A projection: it times nothing."""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.contenders import random_stages, whole
from benchmarks.lengths import stored_lengths
from benchmarks.workloads import BATCH_SIZES, Workload
from keblm_ray.cluster.cost import Work, training_work
from keblm_ray.objectives.masked_lm import MaskedLM

EXAMPLES = {
    "descriptions": 130_000_000,
    "relations": 484_654,
    "synonyms": 11_800_000,
    "consolidate": 30_000_000,
}
STEPS = 50


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.projection", description=__doc__)
    parser.add_argument("--tflops", type=float, default=360, help="what one GPU sustains")
    parser.add_argument("--core", type=float, default=500_000, help="tokens a second per CPU core")
    options, lengths = parser.parse_args(), stored_lengths()
    with TemporaryDirectory() as folder:
        stages = random_stages(Path(folder), "base")
    for name, examples in EXAMPLES.items():
        stage, size = stages[name], BATCH_SIZES["cuda"][name]
        masked = isinstance(stage.objective, MaskedLM)
        batches = Workload.of(lengths[name], size, STEPS, stage.backbone.tokenizer, masked).drawn
        sample = [training_work(stage, whole(batch)) for batch in batches]
        work = Work(*(np.mean(sample, axis=0) * examples / size).tolist())
        seconds = work.flop / (options.tflops * 1e12)
        line = {
            "stage": name,
            "billion_tokens": round(work.tokens / 1e9, 2),
            "mflop_per_token": round(work.flop / work.tokens / 1e6),
            "projected_gpu_hours": round(seconds / 3600, 2),
            "projected_cores_per_gpu": round(work.tokens / seconds / options.core, 1),
        }
        print(json.dumps(line))


if __name__ == "__main__":
    main()
