"""The one worker loop. Every worker of every stage runs it."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain

import torch
import torch.distributed as dist

from keblm_ray.model.batch import WorkerBatches
from keblm_ray.model.parameters import load_weights
from keblm_ray.runs.stage import Progress, Stage, StageResult
from keblm_ray.store import best_effort
from keblm_ray.tasks.untuned import UntunedTask
from keblm_ray.train.checkpoint import Background, Checkpoint
from keblm_ray.train.engine import Engine
from keblm_ray.train.fitting import fit_to_device, out_of_memory_at
from keblm_ray.train.learners import HeldOut, Learner, make_learner
from keblm_ray.train.meter import Meter
from keblm_ray.train.reporter import Reporter
from keblm_ray.train.scoring import ScoringSchedule


def train(
    stage: Stage,
    steps: int,
    data: WorkerBatches,
    held_out: HeldOut,
    device: torch.device,
    tasks: Sequence[UntunedTask] = (),
) -> None:
    """Train from the checkpoint, if there is one, then score and save, unless asked to pause."""
    objective, rank, workers = stage.objective, dist.get_rank(), dist.get_world_size()
    learner, first = make_learner(stage, device), next(data)
    notes = fit_to_device(learner, first)
    engine, resumed = _resume(learner, steps)

    start = resumed or Progress(started=time.time())
    if start.step != first.step:  # The last attempt's rank 0 has stored one more. So restart.
        raise RuntimeError(f"The checkpoint is of step {start.step}, the data of {first.step}.")
    meter = Meter(start.model_copy(update={"device": device.type, "notes": notes}))
    reporter, saved_at = Reporter(stage, meter.progress), time.monotonic()
    scoring = ScoringSchedule.of_held_out(held_out, objective.score_every, steps, start, workers)
    task_scoring = [
        (task, ScoringSchedule.of_task(task, len(tasks), steps, start, workers)) for task in tasks
    ]
    with reporter.running() if rank == 0 else nullcontext(), Background() as background:
        for step, own in enumerate(meter.timing(chain([first], data)), start=start.step):
            torch.manual_seed(hash((stage.seed, step, rank)))  # So dropout survives a restart.
            update = objective.update_at(step, steps)
            with out_of_memory_at(engine.examples_in_a_pass(own)):
                meter.add(own, engine.step(own, update))
            done = step + 1
            is_checkpoint_step = done % objective.checkpoint_every == 0
            if done % objective.log_every != 0 and not is_checkpoint_step and done < steps:
                continue

            reporter.report(meter.read(), update.lr)
            if rank == 0 and scoring.take(meter.progress):
                reporter.curves.add(done, "held_out", learner.after(held_out))
                meter.skip()
            if due := [task for task, schedule in task_scoring if schedule.take(meter.progress)]:
                reporter.curves.add(done, "tasks", learner.task_scores(due))
                meter.skip()
            is_late = time.monotonic() - saved_at >= 60 * objective.checkpoint_minutes
            is_late, pause = _as_rank_0_says(device, is_late, reporter.is_asked_to_pause)
            if done < steps and (is_checkpoint_step or is_late or pause):
                checkpoint = Checkpoint(meter.progress, {**engine.weights, **engine.moments()})
                if rank == 0:
                    store_curves = partial(best_effort, reporter.curves.store)
                    background.start(store_curves, checkpoint.snapshot(stage.checkpoint_file))
                if pause:
                    return
                saved_at = time.monotonic()
        background.wait()  # If that checkpoint has failed, the weights replace it.
        if rank == 0:
            scored = [task for task, schedule in task_scoring if schedule.last is not start]
            reporter.curves.add(0, "tasks", learner.task_scores_before(scored))
            reporter.curves.add(steps, "tasks", learner.task_scores(scored))
            _finish(learner, meter.progress, held_out, reporter)


def _resume(learner: Learner, steps: int) -> tuple[Engine, Progress | None]:
    checkpoint = Checkpoint.find(learner.stage.checkpoint_file, Progress)
    update = learner.stage.objective.update_at(checkpoint.progress.step if checkpoint else 0, steps)
    if not checkpoint:
        return Engine(learner, update.optimizer), None
    load_weights(learner.weights, checkpoint.tensors)
    engine = Engine(learner, update.optimizer)
    if update.number:  # An optimizer that has not yet begun has no state.
        engine.load_moments(checkpoint.tensors, update.number)
    return engine, checkpoint.progress


def _as_rank_0_says(device: torch.device, *answers: bool) -> list[bool]:
    """Workers that went by their own clocks would not all enter a checkpoint."""
    shared = torch.tensor(answers, dtype=torch.int32, device=device)
    dist.broadcast(shared, 0)
    return shared.bool().tolist()


def _finish(learner: Learner, progress: Progress, held_out: HeldOut, reporter: Reporter) -> None:
    """The backbone is scored only now, so that no first step, and no restart, waits for it."""
    result = StageResult.of(progress, learner.before(held_out, progress), learner.after(held_out))
    reporter.curves.add(0, "held_out", result.before)
    reporter.curves.add(progress.step, "held_out", result.after)
    learner.describe(held_out)
    learner.save()
    learner.stage.finish(result)
    learner.stage.checkpoint_file.discard()
