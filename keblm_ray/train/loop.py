"""Trains a stage on each of its workers, for `keblm run` and for `keblm check`."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from keblm_ray.errors import (
    GpuMemoryError,
    is_out_of_gpu_memory,
    needs_gpu_memory,
    on_out_of_memory,
)
from keblm_ray.model.batch import MicroBatch, WorkerBatches
from keblm_ray.model.weights import load_weights
from keblm_ray.objectives.base import Update
from keblm_ray.runs.curves import CurveWriter
from keblm_ray.runs.stage import Progress, Stage, StageResult, Timing
from keblm_ray.store import best_effort, periodically
from keblm_ray.tasks.evaluator import Evaluator
from keblm_ray.train.auto_batch_size import fit_to_device
from keblm_ray.train.checkpoint import BackgroundWriter, Checkpoint, checkpoint_progress
from keblm_ray.train.divergence import divergence, require_finite
from keblm_ray.train.engine import Engine
from keblm_ray.train.learners import HeldOut, make_learner
from keblm_ray.train.profiling import process_peak_bytes

Decision = TypeVar("Decision", bool, int)

CHECK_SECONDS = 8
SECONDS_BETWEEN_REPORTS, SECONDS_BETWEEN_CURVES = 1, 60
SECONDS_TO_NOTICE_A_PAUSE = 3
"""If readings lie further apart, each step looks for a pause. Slurm kills a job after 30 s."""
SECONDS_WORTH_A_CHECKPOINT = 60
"""This much training is stored before the last step, since the final scores cannot be paused."""
MOST_SCORINGS = 10
TRAINED_PER_SCORED_TOKEN = {"cpu": 5, "cuda": 60}
"""Each worker trains on this many tokens for one that is scored, since all wait meanwhile. A scored
token costs about half as much, so scoring takes a tenth of the time on CPUs, and 1% on GPUs."""
TOKENS_PER_WORD = 3
"""A word of a biomedical name has this many, with its share of the special tokens."""


def train(
    stage: Stage,
    steps: int,
    data: WorkerBatches,
    held_out: HeldOut,
    device: torch.device,
    tasks: Sequence[Evaluator] = (),
) -> None:
    """Makes one attempt at a stage, from its checkpoint if it has one. All workers must call it."""
    with needs_gpu_memory("for the model and its optimizer"):
        trainer = Trainer(stage, steps, data, device)
    with needs_gpu_memory("between its steps"):
        if stage.is_check:
            trainer.check()
        else:
            trainer.train(held_out, tasks)


class Trainer:
    """Holds one worker's model, engine and data. Only rank 0 scores and writes files."""

    def __init__(self, stage: Stage, steps: int, data: WorkerBatches, device: torch.device) -> None:
        self.stage, self.steps, self.device, self.rank = stage, steps, device, dist.get_rank()
        earlier = checkpoint_progress(stage.checkpoint_file)
        was_int8 = earlier.is_int8 if earlier.device == device.type else None
        self.learner, first = make_learner(stage, device, was_int8), next(data)
        self.data = chain([first], data)
        notes = fit_to_device(self.learner, first)
        start = self._start_engine(first.step)
        is_int8 = bool(self.learner.fused.training_products) if self.learner.may_round else None
        fitted = {"device": device.type, "is_int8": is_int8, "notes": notes}
        self.meter = Meter(start.model_copy(update=fitted), stage)
        self.reporter = Reporter(stage, self.meter)
        self._has_slow_steps = self._has_much_to_lose = False

    def run_steps(self) -> Iterator[Progress]:
        """Trains, and yields at each reading of the loss. In between, no host waits for a GPU."""
        settings = self.stage.objective
        for part in self.meter.timing(self.data):
            # Seeding each step lets dropout survive a restart.
            torch.manual_seed(hash((self.stage.seed, part.step, self.rank)))
            update, done = self._update_at(part.step), part.step + 1
            with on_out_of_memory(GpuMemoryError(self.engine.examples_per_pass(part))):
                self.meter.add(part, self.engine.step(part, update))
            is_due = done % settings.log_every == 0 or done % settings.checkpoint_every == 0
            if is_due or done == self.steps or self._is_last_chance(done) or self._is_pausing():
                progress = self.meter.read()
                point = progress.model_dump(include={"loss", "tokens_per_second"})
                point |= {"lr": update.lr, "data_wait": progress.data_wait}
                self.reporter.curves.add(progress.step, "train", point)
                yield progress

    def train(self, held_out: HeldOut, tasks: Sequence[Evaluator]) -> None:
        """Runs the steps with scores and checkpoints, to the end or until asked to pause."""
        settings, reporter, saved_at = self.stage.objective, self.reporter, time.monotonic()
        schedule = partial(ScoringSchedule, self.steps, self.meter.progress, self.engine.workers)
        tokens = sum(len(batch.ids) for batches in held_out.values() for batch in batches)
        scoring = schedule(tokens, settings.score_every)
        # The tasks share as much time again as the held-out data takes.
        task_scoring = [(t, schedule(len(tasks) * TOKENS_PER_WORD * t.words)) for t in tasks]
        self._has_slow_steps = self.device.type == "cpu"  # The first reading will tell.
        with reporter.running() if self.rank == 0 else nullcontext(), BackgroundWriter() as writer:
            for progress in self.run_steps():
                if self.rank == 0 and not reporter.is_asked_to_pause:
                    due = [task for task, timer in task_scoring if timer.take(progress)]
                    self._score_on_the_way(held_out if scoring.take(progress) else None, due)
                unsaved = time.monotonic() - saved_at
                threads, *decisions = self._from_rank_0(
                    reporter.threads,
                    reporter.is_asked_to_pause,
                    unsaved >= 60 * settings.checkpoint_minutes,
                    unsaved >= SECONDS_WORTH_A_CHECKPOINT,
                    self.meter.seconds_a_step * settings.log_every > SECONDS_TO_NOTICE_A_PAUSE,
                )
                pause, is_late, self._has_much_to_lose, self._has_slow_steps = map(bool, decisions)
                if threads and self.device.type == "cpu":
                    torch.set_num_threads(threads)
                is_due = is_late or pause or progress.step % settings.checkpoint_every == 0
                if (is_due or self._is_last_chance(progress.step)) and progress.step < self.steps:
                    self._checkpoint(writer)
                    if pause:
                        return
                    saved_at = time.monotonic()
            writer.wait()  # If that checkpoint has failed, the weights replace it.
            self.engine.close()
            if self.rank == 0:
                with needs_gpu_memory("for its final scores"):
                    self._finish(held_out, [task for task, timer in task_scoring if timer.taken])

    def check(self) -> None:
        """Runs the steps for some seconds, and stores their timing. The first reading warms up."""
        readings = self.run_steps()
        warm = next(readings)
        for progress in readings:
            if self._from_rank_0(progress.seconds - warm.seconds > CHECK_SECONDS)[0]:
                break
        peak_bytes = torch.tensor(process_peak_bytes(self.device), device=self.device)
        dist.all_reduce(peak_bytes, dist.ReduceOp.MAX)
        if self.rank == 0:
            is_gpu = self.device.type == "cuda"
            tokens, seconds = progress.tokens - warm.tokens, progress.seconds - warm.seconds
            Timing(
                device=torch.cuda.get_device_name(self.device) if is_gpu else "CPU",
                tokens_per_second=tokens / seconds,
                peak_bytes=int(peak_bytes),
                notes=progress.notes,
            ).write(self.stage.timing_file)
            self.learner.save()  # Consolidation's check needs adapters to fuse.
            self.stage.finish(StageResult.of(progress, before={}, after={}))

    def _is_last_chance(self, step: int) -> bool:
        return self._has_much_to_lose and step == self.steps - 1

    def _is_pausing(self) -> bool:
        return self._has_slow_steps and self._from_rank_0(self.reporter.is_asked_to_pause)[0]

    def _update_at(self, step: int) -> Update:
        if self.stage.is_check:  # Its few steps have no time to warm the rate up.
            return Update(0.0, "adamw", step)
        return self.stage.objective.update_at(step, self.steps)

    def _start_engine(self, first_step: int) -> Progress:
        checkpoint = Checkpoint.find(self.stage.checkpoint_file, Progress)
        start = checkpoint.progress if checkpoint else Progress(started=0)
        if start.step != first_step:  # The last attempt's rank 0 has stored one more. So restart.
            raise RuntimeError(f"The checkpoint is of step {start.step}, the data of {first_step}.")
        if checkpoint:  # DeepSpeed copies the weights when it starts.
            load_weights(self.learner.weights, checkpoint.tensors)
        update = self._update_at(start.step)
        self.engine = Engine(self.learner, update.optimizer)
        if checkpoint and update.number:  # An optimizer that has not yet begun has no state.
            self.engine.resume(checkpoint.tensors, update.number)
        return start if checkpoint else Progress(started=time.time())

    def _score_on_the_way(self, held_out: HeldOut | None, tasks: Sequence[Evaluator]) -> None:
        if held_out is None and not tasks:
            return
        progress, curves = self.meter.progress, self.reporter.curves
        try:
            if held_out is not None:
                curves.add(progress.step, "held_out", self.learner.after(held_out))
            curves.add(progress.step, "tasks", self.learner.task_scores(tasks))
        except RuntimeError as error:  # The final scores will have the optimizer's memory too.
            if not is_out_of_gpu_memory(error):
                raise
            note = "leaves out scores on the way, for which its GPU has too little memory."
            progress.notes = [*dict.fromkeys([*progress.notes, note])]
        self.meter.restart_clock()

    def _checkpoint(self, writer: BackgroundWriter) -> None:
        with needs_gpu_memory("for a checkpoint"):
            if self.rank != 0:
                deque(self.engine.state(), maxlen=0)  # Every worker takes part in gathering it.
                return
            checkpoint = Checkpoint.snapshot(self.meter.progress, self.engine.state())

        def write() -> None:
            best_effort(self.reporter.curves.store)
            step = checkpoint.progress.step
            require_finite(checkpoint.tensors.values(), step, self.stage, self.device)
            checkpoint.write(self.stage.checkpoint_file)

        writer.start(write)

    def _finish(self, held_out: HeldOut, tasks: Sequence[Evaluator]) -> None:
        """Scores and saves the stage. The backbone is scored only now, so that no start waits."""
        learner, progress, curves = self.learner, self.meter.progress, self.reporter.curves
        require_finite(learner.weights.values(), progress.step, self.stage, self.device)
        curves.add(0, "tasks", learner.task_scores_before(tasks))
        curves.add(progress.step, "tasks", learner.task_scores(tasks))
        before, after = learner.before(held_out, progress), learner.after(held_out)
        result = StageResult.of(progress, before, after)
        curves.add(0, "held_out", before)
        curves.add(progress.step, "held_out", after)
        learner.describe(held_out)
        learner.save()
        self.stage.finish(result)
        self.stage.checkpoint_file.discard()
        self.stage.threads_file.discard()

    def _from_rank_0(self, *decisions: Decision) -> list[Decision]:
        """Shares rank 0's decisions. By their own clocks, workers would not stop together."""
        shared = torch.tensor(decisions, dtype=torch.int32, device=self.device)
        dist.broadcast(shared, 0)
        return [type(own)(value) for own, value in zip(decisions, shared.tolist(), strict=True)]


class Meter:
    """Adds up the workers' steps, and stops training at a loss that is not finite."""

    def __init__(self, progress: Progress, stage: Stage) -> None:
        self.progress, self.stage, self.seconds_a_step = progress, stage, 0.0
        self._reset()

    def timing(self, data: WorkerBatches) -> WorkerBatches:
        """Yields `data`, and notes how long each batch takes to come."""
        asked = time.monotonic()
        for part in data:
            self._waited += time.monotonic() - asked
            yield part
            asked = time.monotonic()

    def add(self, part: MicroBatch, loss: Tensor) -> None:
        """Notes one step. The loss stays on its device until `read`."""
        self._losses.append(loss)
        self._examples += part.examples
        self._tokens += len(part.batch.ids)

    def restart_clock(self) -> None:
        """Leaves the time since the last `read` out of the training time."""
        self._read_at = time.monotonic()

    def read(self) -> Progress:
        """Sums over the workers, all of which must call it, and all of which raise together."""
        last, local = self.progress, torch.stack(self._losses).double()
        sums = torch.cat([local, local.new_tensor([self._examples, self._tokens, self._waited])])
        dist.all_reduce(sums)
        *losses, examples, tokens, waited = sums.tolist()
        for step, loss in enumerate(losses, start=last.step + 1):
            if not math.isfinite(loss):
                problem = f"the loss or its gradient is not finite at step {step}"
                raise divergence(problem, self.stage, local.device, has_trained=step > 1)

        seconds = time.monotonic() - self._read_at
        self.seconds_a_step = seconds / len(losses)
        self.progress = Progress(
            **last.model_dump(include={"started", "device", "is_int8", "notes"}),
            step=last.step + len(losses),
            examples=last.examples + int(examples),
            tokens=last.tokens + int(tokens),
            seconds=last.seconds + seconds,
            seconds_waited=last.seconds_waited + waited / dist.get_world_size(),
            loss=sum(losses) / len(losses),
            tokens_per_second=tokens / seconds,
        )
        self._reset()
        return self.progress

    def _reset(self) -> None:
        self._losses: list[Tensor] = []
        self._examples, self._tokens, self._waited = 0, 0, 0.0
        self.restart_clock()


class Reporter:
    """Writes rank 0's progress and curves to the stage's folder, and reads the driver's wishes.

    It works in threads. `ray.train.report` would make the workers wait for the controller's poll.
    """

    def __init__(self, stage: Stage, meter: Meter) -> None:
        self.stage, self.meter = stage, meter
        self.is_asked_to_pause, self.threads = False, 0
        self._written: Progress | None = None
        self.curves = CurveWriter(stage.folder, first_step=meter.progress.step + 1)

    @contextmanager
    def running(self) -> Iterator[None]:
        storing = periodically(self.curves.store, SECONDS_BETWEEN_CURVES)
        with storing, periodically(self._exchange, SECONDS_BETWEEN_REPORTS):
            yield

    def _exchange(self) -> None:
        self.is_asked_to_pause = self.stage.pause_file.exists()
        if self.stage.threads_file.exists():
            self.threads = int(self.stage.threads_file.read_bytes())
        progress = self.meter.progress  # The training thread may replace it meanwhile.
        if progress is not self._written:
            progress.write(self.stage.progress_file)
            self._written = progress


@dataclass
class ScoringSchedule:
    """Decides when a stage stops for a point on its curve of held-out scores, or of a task's."""

    steps: int
    last: Progress
    workers: int
    tokens: int
    """One scoring reads this many."""
    every: int | None = None
    """So many steps lie between two scorings. By default, one waits until it costs little."""
    taken: int = 0

    def take(self, now: Progress) -> bool:
        """Returns whether to score now. The last step is scored anyway."""
        steps, tokens = now.step - self.last.step, now.tokens - self.last.tokens
        price = TRAINED_PER_SCORED_TOKEN[now.device or "cpu"] * self.tokens
        is_cheap = steps * MOST_SCORINGS >= self.steps and tokens / self.workers >= price
        is_due = (steps >= self.every if self.every else is_cheap) and now.step < self.steps
        if is_due:
            self.last, self.taken = now, self.taken + 1
        return is_due
