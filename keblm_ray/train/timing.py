"""What a worker does for `keblm check`: a few of a stage's real steps, at a rate of zero."""

import resource
import sys
import time
from itertools import chain, islice

import torch
import torch.distributed as dist

from keblm_ray.model.batch import WorkerBatches
from keblm_ray.objectives.base import Update
from keblm_ray.runs.stage import Progress, Stage, StageResult, Timing
from keblm_ray.train.engine import Engine
from keblm_ray.train.fitting import fit_to_device, out_of_memory_at
from keblm_ray.train.learners import make_learner
from keblm_ray.train.meter import Meter

UNTIMED_STEPS, SECONDS = 2, 8


def time_steps(stage: Stage, steps: int, data: WorkerBatches, device: torch.device) -> None:
    """Times whole rounds of replay, for some seconds or until `steps`. The weights are stored, so
    that consolidation has adapters to fuse."""
    learner, first = make_learner(stage, device), next(data)
    notes = fit_to_device(learner, first)
    engine, data = Engine(learner), chain([first], data)

    def run(meter: Meter, count: int) -> Progress:
        for own in meter.timing(islice(data, count)):
            with out_of_memory_at(engine.examples_in_a_pass(own)):
                meter.add(own, engine.step(own, Update(0.0, "adamw", own.step)))
        return meter.read()

    run(Meter(Progress(started=0)), UNTIMED_STEPS)
    meter, a_round = Meter(Progress(started=time.time())), 2 * max(1, len(stage.adapters))
    for _ in range((steps - UNTIMED_STEPS) // a_round):
        progress = run(meter, a_round)
        if _most(progress.seconds, device) > SECONDS:
            break
    timing = Timing(
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        tokens_per_second=progress.tokens / progress.seconds,
        peak_bytes=int(_most(_peak_bytes(device), device)),
        notes=notes,
    )
    if dist.get_rank() == 0:
        learner.save()
        timing.write(stage.timing_file)
        stage.finish(StageResult.of(progress, before={}, after={}))


def _most(own: float, device: torch.device) -> float:
    """Over all workers."""
    shared = torch.tensor(own, dtype=torch.float64, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.item()


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
