"""Times `keblm run` against a bare training loop on the same batches. Prints JSON Lines.

The recipe has one adapter, so that each stage has all the cores, as the bare loop does.
"""

import argparse
import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

import torch

from benchmarks import contenders, measure
from benchmarks.corpus import DATA_HELP, prepared_plan
from benchmarks.workloads import BATCH_SIZES, tokens
from keblm_ray.data.batches import make_steps
from keblm_ray.pretrain.plan import Plan
from keblm_ray.runs.stage import Stage
from keblm_ray.train.learners import make_learner
from keblm_ray.train.profiling import seconds

STEPS = {"cpu": (16, 6), "cuda": (500, 350)}
"""On each device, the adapter trains for the first number of steps, and the fusion the second."""


def real_job(plan: Plan) -> dict[str, dict[str, float]]:
    """Runs `keblm run`, and returns each stage's rate, wait for data and time to its first step."""
    for stage in plan.stages:
        stage.folder.delete()
    command = [sys.executable, "-m", "keblm_ray", "run", str(plan.run.root / "recipe.yaml")]
    since, figures = time.time(), {}
    subprocess.run(command, check=True, stdout=sys.stderr)
    for stage in plan.stages:
        result = stage.result()
        figures[stage.name] = result.model_dump(include={"tokens_per_second", "data_wait"})
        figures[stage.name]["seconds_to_first_step"] = result.started - since
        since = result.finished
    return figures


def bare_loop(stage: Stage, device: torch.device) -> float:
    """Returns tokens a second without Ray and DeepSpeed."""
    batches = [step.batch for step in make_steps(stage, 0, stage.result().steps)]
    loop = contenders.training(make_learner(stage, device))
    if device.type == "cuda" or stage.objective.compile:  # The job then makes a trial pass too.
        loop.run(batches[:2])
    return tokens(*batches) / seconds(partial(loop.run, batches), device)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pipeline", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=DATA_HELP)
    parser.add_argument("--backbone", default="google-bert/bert-base-uncased")
    parser.add_argument("--objective", choices=contenders.ADAPTERS, default="descriptions")
    parser.add_argument("--repeats", type=int, choices=range(1, 100), metavar="N", default=3)
    parser.add_argument("--compile", action="store_true", help="in the job and in the bare loop")
    options, device = parser.parse_args(), measure.best_device()

    def settings(name: str, steps: int) -> str:
        size = BATCH_SIZES[device.type][name]
        keys = f"batch_size: {size}, steps: {steps}, compile: {options.compile}"
        return f"{keys}, workers: 1, held_out: {{limit: 4}}"

    name, (adapter_steps, fusion_steps) = options.objective, STEPS[device.type]
    candidates = ", candidates: 16" if name == "synonyms" else ""
    overrides = (
        f"adapters={{{name}: {{objective: {name}, {settings(name, adapter_steps)}{candidates}}}}}",
        f"consolidate={{sources: [pubmed], replay: 0, {settings('consolidate', fusion_steps)}}}",
    )
    with TemporaryDirectory() as folder:
        plan = prepared_plan(options.data, Path(folder), options.backbone, *overrides)
        plan.run.write_recipe(plan.recipe)
        repeats = [
            (real_job(plan), {s.name: measure.afresh(bare_loop, s, device) for s in plan.stages})
            for _ in range(options.repeats)
        ]

    for stage in plan.stages:
        jobs = [job[stage.name] for job, _ in repeats]
        bare = [loop[stage.name] for _, loop in repeats]
        ratios = [job["tokens_per_second"] / rate for job, rate in zip(jobs, bare, strict=True)]
        line = {
            "stage": stage.name,
            **{key: round(median(job[key] for job in jobs), 3) for key in sorted(jobs[0])},
            "vs_bare_loop": round(mean(ratios), 3),
            "repeats": [round(ratio, 3) for ratio in ratios],
            "device": measure.device_name(device),
        }
        print(json.dumps(line))


if __name__ == "__main__":
    main()
