"""The one worker loop. Every worker of every stage runs it."""

import time
from collections.abc import Iterator
from itertools import chain

import torch
import torch.distributed as dist

from keblm_ray.model.batch import Part
from keblm_ray.stage import Progress, Stage, StageResult
from keblm_ray.train.checkpoint import Checkpoint
from keblm_ray.train.engine import Engine
from keblm_ray.train.learners import HeldOut, load_weights, make_learner
from keblm_ray.train.meter import Meter


def train(
    stage: Stage, steps: int, data: Iterator[list[Part]], held_out: HeldOut, device: torch.device
) -> None:
    """Train from the checkpoint, if there is one, then score and save.

    `data` gives this worker's parts of each step that is left.
    """
    settings, rank = stage.objective, dist.get_rank()
    learner = make_learner(stage, device)
    checkpoint = Checkpoint.read(stage.checkpoint_file) if stage.checkpoint_file.exists() else None
    if checkpoint:
        load_weights(learner.weights, checkpoint.tensors)
    engine = Engine(learner)
    if checkpoint:
        engine.load_moments(checkpoint.tensors, checkpoint.progress.step)

    data = chain([next(data)], data)  # The clock starts when the first batch is here.
    meter = Meter(
        checkpoint.progress if checkpoint else Progress(started=time.time()), stage.progress_file
    )
    meter.write()
    for step, parts in enumerate(meter.timing(data), start=meter.progress.step):
        torch.manual_seed(hash((stage.seed, step, rank)))  # So dropout, too, survives a restart.
        meter.add(parts, engine.step(parts, settings.lr_at(step, steps)))

        done = step + 1
        if done % settings.checkpoint_every == 0 and done < steps:
            checkpoint = Checkpoint(meter.read(), {**engine.weights, **engine.moments()})
            if rank == 0:
                checkpoint.write(stage.checkpoint_file)
        elif done % settings.log_every == 0 or done == steps:
            meter.read()
    finished = time.time()
    meter.write()

    if rank == 0:
        # The backbone is scored only now, so that no first step, and no restart, waits for it.
        progress = meter.progress
        result = StageResult(
            **progress.model_dump(include={"started", "examples", "tokens"}),
            finished=finished,
            steps=steps,
            tokens_per_second=progress.tokens / progress.seconds,
            data_wait=progress.data_wait,
            before=learner.before(held_out),
            after=learner.after(held_out),
        )
        learner.save()
        result.write(stage.result_file)
        stage.checkpoint_file.delete()
