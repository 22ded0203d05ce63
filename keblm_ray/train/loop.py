"""The one worker loop. Every worker of every stage runs it."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain

import torch
import torch.distributed as dist

from keblm_ray.model.batch import Part
from keblm_ray.model.parameters import load_weights
from keblm_ray.periodic import attempt
from keblm_ray.stage import Progress, Stage, StageResult
from keblm_ray.train.checkpoint import Checkpoint
from keblm_ray.train.engine import Engine
from keblm_ray.train.learners import HeldOut, Learner, make_learner
from keblm_ray.train.meter import Meter
from keblm_ray.train.reporter import Reporter
from keblm_ray.train.scoring import ScoringSchedule


def train(
    stage: Stage, steps: int, data: Iterator[list[Part]], held_out: HeldOut, device: torch.device
) -> None:
    """Train from the checkpoint, if there is one, then score and save, unless asked to pause.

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
    start = checkpoint.progress if checkpoint else Progress(started=time.time())
    meter = Meter(start.model_copy(update={"device": device.type}))
    reporter, saved_at = Reporter(stage, meter.progress), time.monotonic()
    scoring = ScoringSchedule(settings.score_every, steps, held_out, last=start)
    with reporter.running() if rank == 0 else nullcontext():
        for step, parts in enumerate(meter.timing(data), start=start.step):
            torch.manual_seed(hash((stage.seed, step, rank)))  # So dropout survives a restart.
            lr, done = settings.lr_at(step, steps), step + 1
            meter.add(parts, engine.step(parts, lr))
            if done % settings.log_every and done % settings.checkpoint_every and done < steps:
                continue

            reporter.report(meter.read(), lr)
            if rank == 0 and scoring.take(meter.progress):
                reporter.plot(done, "held_out", learner.after(held_out))
                meter.skip()
            is_late = time.monotonic() - saved_at >= 60 * settings.checkpoint_minutes
            is_late, pause = _as_rank_0_says(device, is_late, reporter.is_asked_to_pause)
            if done < steps and (done % settings.checkpoint_every == 0 or is_late or pause):
                checkpoint = Checkpoint(meter.progress, {**engine.weights, **engine.moments()})
                if rank == 0:
                    attempt(reporter.store_curves)
                    checkpoint.write(stage.checkpoint_file)
                if pause:
                    return
                saved_at = time.monotonic()
        if rank == 0:
            _finish(learner, meter.progress, held_out, reporter)


def _as_rank_0_says(device: torch.device, *answers: bool) -> list[bool]:
    """Workers that went by their own clocks would not all enter a checkpoint."""
    shared = torch.tensor(answers, dtype=torch.int32, device=device)
    dist.broadcast(shared, 0)
    return shared.bool().tolist()


def _finish(learner: Learner, progress: Progress, held_out: HeldOut, reporter: Reporter) -> None:
    """The backbone is scored only now, so that no first step, and no restart, waits for it."""
    result = StageResult(
        **progress.model_dump(include={"started", "examples", "tokens"}),
        finished=time.time(),
        steps=progress.step,
        tokens_per_second=progress.tokens / progress.seconds,
        data_wait=progress.data_wait,
        before=learner.before(held_out),
        after=learner.after(held_out),
    )
    reporter.plot(0, "held_out", result.before)
    reporter.plot(progress.step, "held_out", result.after)
    learner.describe(held_out)
    learner.save()
    result.write(learner.stage.result_file)
    learner.stage.checkpoint_file.discard()
