"""The supervisor sees stages through to their end whatever happens to their workers.

Each stage gets a thread in the driver. That thread waits for room in the cluster and starts a new
Ray Train group from the stage's checkpoint, again and again, until the stage is done or given up.
"""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from keblm_ray.cluster import cost
from keblm_ray.cluster.capacity import Capacity, WorkerGroup, WorkerSlots
from keblm_ray.cluster.connection import usable_cores
from keblm_ray.cluster.cost import StageEstimate, StepCost, Work
from keblm_ray.cluster.group import WorkerLostError, WorkersUnavailableError, run_group
from keblm_ray.cluster.nodes import Cluster
from keblm_ray.cluster.ray_internals import AbortSignal
from keblm_ray.cluster.signals import SECONDS_TO_STOP
from keblm_ray.errors import GpuMemoryError, InputError, StageError, last_line
from keblm_ray.runs.recipe import key_of
from keblm_ray.runs.stage import Progress, Stage
from keblm_ray.runs.status import DONE, StageStatus, State
from keblm_ray.store import Location, best_effort, check_lease
from keblm_ray.store.transfers import daemon_thread
from keblm_ray.tasks.evaluator import Evaluator
from keblm_ray.train.checkpoint import checkpoint_progress

log = logging.getLogger(__name__)

SECONDS_BETWEEN_POLLS = 0.5
SECONDS_TO_PAUSE, SECONDS_TO_ABORT = SECONDS_TO_STOP, 20
BACKOFF_SECONDS = 15
"""Each repeat of the same fault delays the restart by this much more."""
SECONDS_WORTH_A_RESTART = 60
"""More workers must save this much, for a running stage to stop and take them."""
SECONDS_WORTH_MORE_THREADS = 10
HIGH_DATA_WAIT, SECONDS_WORTH_A_WARNING = 0.1, 5
"""A stage warns once it has waited for data for this share of its time, and for this long."""


@dataclass
class ScheduledStage:
    """Tracks a stage for the driver during a run: its length, its workers and where it stands."""

    stage: Stage
    steps: int
    group: WorkerGroup
    """It is the planned group, and later the one that last started."""
    state: State
    work: Work | None = None
    """Counts the arithmetic of the steps that were left when the run began, if any were."""
    first_step: int = 0
    """The stage was at this step when the run began."""
    tasks: Sequence[Evaluator] = ()
    """The stage may score these tasks while it trains."""
    resumed: Progress = field(default_factory=lambda: Progress(started=0))
    """The current attempt began from this checkpoint."""
    progress: Progress | None = None
    """The current attempt reported this last."""
    waits_for: str | None = None
    restart_times: list[float] = field(default_factory=list)
    last_error: str | None = None
    _warned_topics: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return self.stage.name

    @property
    def steps_left(self) -> int:
        """Counts the steps that were left when the run began."""
        return self.steps - self.first_step

    @property
    def flop_a_step(self) -> float:
        return self.work.flop / self.steps_left if self.work else 0

    @property
    def estimate(self) -> StageEstimate | None:
        """Estimates what is left, at the current attempt's pace, once that has made a step."""
        now, start = self.progress, self.resumed
        if self.state != "starting" or now is None or now.step <= start.step:
            return None
        pace = StepCost((now.seconds - start.seconds) / (now.step - start.step))
        return StageEstimate(self.group.workers, self.steps - now.step, pace)

    @property
    def seconds_left(self) -> float | None:
        return self.estimate.seconds if self.estimate else None

    def refresh(self) -> None:
        """Reads the workers' last report, and passes on its warnings."""
        is_final = self.progress is not None and self.progress.step == self.steps
        if self.state in ("starting", "done") and not is_final:
            self.progress = Progress.find_whole(self.stage.progress_file)
        if not (progress := self.progress):
            return
        share = progress.data_wait
        if share > HIGH_DATA_WAIT and progress.seconds_waited > SECONDS_WORTH_A_WARNING:
            key = f"{key_of(self.name)}.data_tasks"
            tasks = self.stage.objective.tasks_for(self.group.workers, self.group.use_gpu)
            advice = f"Raise {key} from {tasks}, and leave a CPU free for each task."
            self._warn_once("data", f"has waited for data {share:.0%} of the time. {advice}")
        for note in progress.notes:
            self._warn_once(note, note)
        if self.group.use_gpu and progress.device == "cpu":
            self._warn_once("device", "holds GPUs that torch cannot see, and trains on CPUs.")

    def rewind(self) -> None:
        """Goes back to the checkpoint, where the next attempt begins."""
        self.progress = None
        self.resumed = checkpoint_progress(self.stage.checkpoint_file)

    def status(self) -> StageStatus:
        state, progress = self.state, self.progress
        if state == "starting" and progress:
            state = "training" if progress.step < self.steps else "scoring"
        progress = progress or self.resumed
        return StageStatus(
            fingerprint=self.stage.fingerprint,
            state=state,
            step=self.steps if state in DONE else progress.step,
            steps=self.steps,
            workers=str(self.group),
            waits_for=self.waits_for if state == "queued" else None,
            loss=progress.loss,
            tokens_per_second=progress.tokens_per_second if state == "training" else None,
            seconds_left=self.seconds_left,
            restarts=len(self.restart_times),
            restart_times=self.restart_times,
            last_error=self.last_error,
        )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            log.warning("%s %s", self.name, message)


class Supervisor:
    """Queues, starts, restarts and resizes the worker groups of a run's stages."""

    def __init__(self, cluster: Cluster, capacity: Capacity) -> None:
        self.cluster, self.capacity = cluster, capacity
        self.slots = WorkerSlots(capacity.workers)
        self._stopping, self._abort_signal = threading.Event(), AbortSignal()
        self._growing: set[str] = set()
        """These stages have been asked to pause, so that they go on with more workers."""

    def run_stages(self, stages: list[ScheduledStage], tick: Callable[[], None]) -> None:
        """Returns when each stage is done or has failed for good. Calls `tick` after each poll."""
        stages = sorted(stages, key=lambda scheduled: -scheduled.group.workers)
        threads = {daemon_thread(partial(self._run, scheduled)): scheduled for scheduled in stages}
        try:
            self._poll(stages)
            for thread in threads:
                thread.start()
            # In Python 3.11, a thread counts as ended once its `join` is interrupted, so we poll.
            while any(thread.is_alive() for thread in threads):
                time.sleep(SECONDS_BETWEEN_POLLS)
                self._poll(stages)
                tick()
        except (KeyboardInterrupt, SystemExit):
            self._pause(threads)
            raise
        finally:
            self._abort(list(threads))
        self._poll(stages)
        tick()

    def _run(self, scheduled: ScheduledStage) -> None:
        """Makes attempts, in the stage's own thread, until the stage or the run ends."""
        name, failures = scheduled.name, Counter[tuple[int, int]]()
        counts = scheduled.stage.objective.worker_counts(scheduled.group.workers)
        with self.slots.request(name, counts):
            while scheduled.state not in ("done", "failed") and not self._stopping.is_set():
                try:
                    self._attempt(scheduled)
                except WorkersUnavailableError:
                    log.info("%s did not get its workers in time, and asks again.", name)
                except Exception as error:  # The other groups go on.
                    if not self._stopping.is_set():
                        self._restart_or_give_up(scheduled, error, failures)
        self._growing.discard(name)

    def _attempt(self, scheduled: ScheduledStage) -> None:
        """Returns when the stage is done, or has paused at a checkpoint."""
        stage = scheduled.stage
        if stage.is_done:
            scheduled.state = "done"
            return
        scheduled.state = "queued"
        scheduled.rewind()
        try:
            scheduled.group = replace(scheduled.group, workers=self._wait_for_slots(scheduled))
            signals = stage.progress_file, stage.pause_file, stage.threads_file
            for leftover in (*signals, *stage.folder.drafts()):
                leftover.delete()
            self._growing.discard(stage.name)
            scheduled.state = "starting"
            run_group(
                stage,
                scheduled.resumed.step,
                scheduled.steps,
                scheduled.group,
                self.cluster.is_private,
                scheduled.tasks,
                self._abort_signal,
            )
        finally:
            self.slots.release(stage.name)

    def _wait_for_slots(self, scheduled: ScheduledStage) -> int:
        while not self._stopping.is_set():
            if workers := self.slots.take(scheduled.name):
                return workers
            wanted = replace(scheduled.group, workers=self.slots.counts[scheduled.name][-1])
            scheduled.waits_for = f"{wanted}: {self._describe_shortage()}"
            self._stopping.wait(SECONDS_BETWEEN_POLLS)
        raise InterruptedError

    def _describe_shortage(self) -> str:
        free = f"there is room for {self.slots.free}"
        if self.slots.live >= self.capacity.workers:
            return f"{free} until other work ends"
        if self.cluster.autoscales:
            return f"{free}, and the autoscaler is asked for more"
        return f"{free} until a lost node is replaced"

    def _restart_or_give_up(
        self, scheduled: ScheduledStage, error: Exception, failures: Counter[tuple[int, int]]
    ) -> None:
        log.debug("%s failed", scheduled.name, exc_info=error)
        is_ours = isinstance(error, StageError | InputError | WorkerLostError)
        cause = str(error) if is_ours else f"{type(error).__name__}: {last_line(error)}"
        scheduled.last_error, repeats = cause, 0
        with suppress(OSError, InputError):
            scheduled.rewind()
        if isinstance(error, GpuMemoryError) and error.examples > 1:
            half = error.examples // 2
            scheduled.stage = scheduled.stage.with_settings(micro_batch_size=half)
            cause += f" It now takes at most {half:,}."
        else:
            # A new checkpoint, or another lost node, makes it a new fault.
            fault = (scheduled.resumed.step, self.cluster.nodes_lost)
            repeats = failures[fault]
            failures[fault] += 1
            is_permanent = isinstance(error, StageError | InputError)
            if is_permanent or repeats >= scheduled.stage.objective.max_restarts:
                scheduled.state = "failed"
                return
        scheduled.restart_times.append(time.time())
        step = scheduled.resumed.step
        log.warning(f"{scheduled.name} restarts from step {step:,}, after {cause}")
        scheduled.state, scheduled.waits_for = "queued", "its restart"
        self._stopping.wait(BACKOFF_SECONDS * repeats)

    def _poll(self, stages: list[ScheduledStage]) -> None:
        """Looks at the lease, the nodes and the stages' progress, and lets stages grow."""
        check_lease()
        live = self.capacity.on_nodes(self.cluster.live_nodes())
        self.slots.update(live.workers, self.cluster.free_gpus() if live.use_gpu else math.inf)
        self.cluster.request_workers([self.capacity.per_worker] * self.slots.missing)
        for scheduled in stages:
            best_effort(scheduled.refresh)
        last = max(stages, key=lambda scheduled: scheduled.seconds_left or 0, default=None)
        for scheduled in stages:
            best_effort(partial(self._grow, scheduled, ends_last=scheduled is last))
        if self.cluster.is_private and not self.capacity.use_gpu:
            best_effort(partial(self._share_cores, stages))

    def _share_cores(self, stages: list[ScheduledStage]) -> None:
        """Gives the cores of the stages that have ended to those that go on, without a restart."""
        left = [scheduled for scheduled in stages if scheduled.state not in (*DONE, "failed")]
        workers = max(1, sum(scheduled.group.workers for scheduled in left))
        threads = min(int(self.capacity.cpus), usable_cores()) // workers
        for scheduled in left:
            is_long = (scheduled.seconds_left or 0) > SECONDS_WORTH_MORE_THREADS
            if is_long and threads > scheduled.group.threads:
                scheduled.stage.threads_file.write_bytes(str(threads).encode())
                scheduled.group = replace(scheduled.group, threads=threads)
                log.debug("%s goes on with %d threads.", scheduled.name, threads)

    def _grow(self, scheduled: ScheduledStage, ends_last: bool) -> None:
        """Pauses a stage that can now get its planned share, or idle GPUs if it ends last."""
        name, seconds_left, progress = scheduled.name, scheduled.seconds_left, scheduled.progress
        if seconds_left is None or not progress or name in self._growing:
            return
        stage, beyond = scheduled.stage, []
        if ends_last and scheduled.group.use_gpu and not self._growing:
            busy_gpus = progress.tokens // (progress.step * cost.TOKENS_WORTH_A_GPU)
            beyond = stage.objective.worker_counts(min(busy_gpus, self.slots.live))
        workers = self.slots.could_grow(name, beyond)
        restart = SECONDS_WORTH_A_RESTART + cost.compile_seconds(stage)
        if workers and seconds_left * (1 - scheduled.group.workers / workers) > restart:
            stage.pause_file.write_bytes(b"")
            self.slots.raise_request(name, workers)
            self._growing.add(name)
            log.info("%s stops at a checkpoint, to go on with %d workers.", name, workers)

    def _pause(self, threads: dict[threading.Thread, ScheduledStage]) -> None:
        """Lets each stage that trains store a checkpoint. Ctrl-C ends the wait."""
        self._stopping.set()
        training = [thread for thread in threads if thread.is_alive() and threads[thread].progress]
        for thread in training:
            best_effort(partial(threads[thread].stage.pause_file.write_bytes, b""))
        try:
            if training:
                log.warning(f"Stopping at a checkpoint, in at most {SECONDS_TO_PAUSE} s.")
        finally:  # The terminal may be closed, or Ctrl-C may have ended the `tee` that we print to.
            _wait_for(training, SECONDS_TO_PAUSE)

    def _abort(self, threads: list[threading.Thread]) -> None:
        """Ends the groups, since a thread inside Ray 2.61 at its shutdown ends the process."""
        if any(thread.is_alive() for thread in threads):
            self._stopping.set()
            self._abort_signal.set()
            _wait_for(threads, SECONDS_TO_ABORT)


def _wait_for(threads: Sequence[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(thread.is_alive() for thread in threads) and time.monotonic() < deadline:
        time.sleep(SECONDS_BETWEEN_POLLS / 5)


def stage_statuses(stages: Sequence[ScheduledStage], capacity: Capacity) -> dict[str, StageStatus]:
    """Returns the status of all of a run's stages. While the last waits, it has the run's end."""
    statuses = {scheduled.name: scheduled.status() for scheduled in stages}
    if stages[-1].state == "waiting":
        statuses[stages[-1].name].run_seconds_left = _run_seconds_left(stages, capacity)
    return statuses


def _run_seconds_left(stages: Sequence[ScheduledStage], capacity: Capacity) -> float | None:
    """For stages that have not started, the estimate uses the best FLOP/s measured so far."""
    rates = [
        scheduled.flop_a_step * progress.step / progress.seconds / scheduled.group.units
        for scheduled in stages
        if scheduled.work and (progress := scheduled.progress) and progress.seconds
    ]
    if not rates:
        return None
    running, to_come = [], []
    for scheduled in stages:
        if scheduled.work and (estimate := scheduled.estimate):
            running.append(estimate)
        elif scheduled.work and scheduled.state not in ("done", "failed"):
            steps = scheduled.steps - max(scheduled.first_step, scheduled.resumed.step)
            pace = StepCost(scheduled.flop_a_step / (max(rates) * scheduled.group.units))
            to_come.append(StageEstimate(scheduled.group.workers, steps, pace))
    return cost.run_seconds(running + to_come, capacity)


def describe_failures(ended: Sequence[ScheduledStage]) -> str:
    failed = (scheduled for scheduled in ended if scheduled.state not in DONE)
    return "\n".join(f"{scheduled.name} failed: {scheduled.last_error}" for scheduled in failed)


def relocate_stages(folder: Location, stages: Sequence[ScheduledStage]) -> list[Stage]:
    """Returns the stages with folders below this one, where a trial leaves the run untouched."""
    moved: dict[str, Stage] = {}
    for stage in (scheduled.stage for scheduled in stages):
        adapters = tuple(moved.get(adapter.name, adapter) for adapter in stage.adapters)
        finder = stage.finder and moved.get(stage.finder.name, stage.finder)
        moved[stage.name] = replace(
            stage, folder=folder / stage.name, adapters=adapters, finder=finder
        )
    return list(moved.values())
