"""Projects the KEBLM paper's pretraining of BERT-base, as `keblm plan --hardware` would.

It takes the paper's numbers of examples and `jobs/paper.yaml`'s batches, and times nothing.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from benchmarks.contenders import random_stages, whole
from benchmarks.lengths import stored_lengths
from benchmarks.workloads import Workload
from keblm_ray.cluster.capacity import Capacity
from keblm_ray.cluster.cost import (
    CARDS,
    Hardware,
    StageEstimate,
    StepWork,
    resolve_compile,
    run_seconds,
    total_work,
    training_work,
)
from keblm_ray.runs.stage import Stage

RECIPE = Path(__file__).parents[1] / "jobs/paper.yaml"
EXAMPLES = {
    "descriptions": 130_000_000,
    "relations": 484_654,
    "synonyms": 11_800_000,
    "consolidate": 30_000_000,
}
SAMPLED_STEPS = 10


def sample_of(stage: Stage) -> list[StepWork]:
    size, masked = stage.objective.batch_size, stage.objective.loss.masked_share > 0
    lengths, tokenizer = stored_lengths()[stage.name], stage.backbone.tokenizer
    batches = Workload.of(lengths, size, SAMPLED_STEPS, tokenizer, masked).drawn
    return [StepWork(size, training_work(stage, whole(batch))) for batch in batches]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.projection", description=__doc__)
    parser.add_argument("--hardware", type=Hardware.parse, default="8xH100")
    parser.add_argument("--int8", action="store_true", help="as the key does; not the paper's way")
    options = parser.parse_args()
    hardware, recipe = options.hardware, yaml.safe_load(RECIPE.read_text())
    keys = recipe["adapters"] | {"consolidate": recipe["consolidate"]}
    with TemporaryDirectory() as folder:
        made = random_stages(Path(folder), "base")
    made = {name: made[name].with_settings(int8=options.int8) for name in EXAMPLES}
    stages = [made[name].with_settings(batch_size=keys[name]["batch_size"]) for name in EXAMPLES]
    samples = {stage.name: sample_of(stage) for stage in stages}
    steps = {stage.name: EXAMPLES[stage.name] // stage.objective.batch_size for stage in stages}
    work = {name: total_work(samples[name], steps[name]) for name in EXAMPLES}
    capacity = Capacity.of_gpus(hardware.gpus)
    groups = capacity.groups(stages[:-1], work) | capacity.groups(stages[-1:], work)
    estimates, flop_a_minute = [], 60e12 * CARDS[hardware.name].tflops
    for stage in stages:
        stage_work, workers = work[stage.name], groups[stage.name].workers
        settled = resolve_compile(stage, stage_work, workers)
        cost = hardware.step_cost(settled, samples[stage.name], workers)
        estimates.append(projected := StageEstimate(workers, steps[stage.name], cost))
        line = {
            "stage": stage.name,
            "billion_tokens": round(stage_work.tokens / 1e9, 2),
            "gpus": workers,
            "projected_minutes": round(projected.seconds / 60, 1),
            "minutes_of_exact_products": round(stage_work.flop / workers / flop_a_minute, 1),
            "projected_peak_gb": round(cost.peak_bytes / 1e9, 1),
            "million_tokens_per_second": round(stage_work.tokens / projected.seconds / 1e6, 1),
        }
        print(json.dumps(line))
    seconds = run_seconds(estimates, capacity)
    print(json.dumps({"hardware": str(hardware), "projected_minutes": round(seconds / 60, 1)}))


if __name__ == "__main__":
    main()
