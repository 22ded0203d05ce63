"""A stage as the driver sees it during a run."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from keblm_ray.cluster.capacity import Capacity, Group
from keblm_ray.cluster.cost import Work
from keblm_ray.runs.recipe import key_of
from keblm_ray.runs.stage import Progress, Stage
from keblm_ray.runs.status import DONE, StageStatus, State
from keblm_ray.store import Location
from keblm_ray.tasks.untuned import UntunedTask
from keblm_ray.train.checkpoint import checkpoint_progress

log = logging.getLogger(__name__)

HIGH_DATA_WAIT = 0.1
SECONDS_WORTH_A_WARNING = 5


@dataclass
class StageJob:
    """A stage with its length and its workers, and where it stands."""

    stage: Stage
    steps: int
    group: Group
    """As planned, and then as it last started."""
    state: State
    work: Work | None = None
    """Of the steps that were left when the run began. None if there were none."""
    first_step: int = 0
    """The first of those."""
    tasks: Sequence[UntunedTask] = ()
    """Those that it may score on the way."""
    resumed: Progress = field(default_factory=lambda: Progress(started=0))
    """Where the current attempt began."""
    progress: Progress | None = None
    """What the current attempt has reported."""
    waits_for: str | None = None
    restart_times: list[float] = field(default_factory=list)
    last_error: str | None = None
    _warnings: set[str] = field(default_factory=set)

    def refresh(self) -> None:
        """Read what the workers have reported."""
        is_read = self.progress is not None and self.progress.step == self.steps
        if self.state in ("starting", "done") and not is_read:
            self.progress = Progress.find_whole(self.stage.progress_file)
        if progress := self.progress:
            self._warn_if_starved(progress)
            for note in progress.notes:
                self._warn(note, note)
            if self.group.use_gpu and progress.device == "cpu":
                self._warn("device", "holds GPUs that torch cannot see, and trains on CPUs.")

    def rewind(self) -> None:
        """Back to the checkpoint, where the next attempt begins."""
        self.progress = None
        self.resumed = checkpoint_progress(self.stage.checkpoint_file)

    @property
    def seconds_left(self) -> float | None:
        """At the pace of the current attempt, whose workers may not be the last one's."""
        now, start = self.progress, self.resumed
        if self.state != "starting" or now is None or now.step <= start.step:
            return None
        return (self.steps - now.step) * (now.seconds - start.seconds) / (now.step - start.step)

    @property
    def steps_left(self) -> int:
        """When the run began."""
        return self.steps - self.first_step

    @property
    def flop_a_step(self) -> float:
        return self.work.flop / self.steps_left if self.work else 0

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

    def _warn_if_starved(self, progress: Progress) -> None:
        share, seconds = progress.data_wait, progress.seconds_waited
        if share > HIGH_DATA_WAIT and seconds > SECONDS_WORTH_A_WARNING:
            key = key_of(self.stage.name)
            tasks = self.stage.objective.tasks_for(self.group.workers, self.group.use_gpu)
            advice = f"Raise {key}.data_tasks from {tasks}, and leave a CPU free for each task."
            self._warn("data", f"has waited for data {share:.0%} of the time. {advice}")

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warnings:
            self._warnings.add(topic)
            log.warning("%s %s", self.stage.name, message)


def statuses(jobs: Sequence[StageJob], capacity: Capacity) -> dict[str, StageStatus]:
    """Of all of a run's stages. Until the last one trains, it says when that should end."""
    stages = {job.stage.name: job.status() for job in jobs}
    if jobs[-1].state == "waiting":
        stages[jobs[-1].stage.name].run_seconds_left = _seconds_to_the_end(jobs, capacity)
    return stages


def _seconds_to_the_end(jobs: Sequence[StageJob], capacity: Capacity) -> float | None:
    """A stage that has yet to start is taken to do its arithmetic as fast as the fastest so far."""
    rates = [
        job.flop_a_step * job.progress.step / job.progress.seconds / job.group.units
        for job in jobs
        if job.work and job.progress and job.progress.seconds
    ]
    if not rates:
        return None
    running, to_come = [], []
    for job in (job for job in jobs if job.work and job.state != "failed"):
        if job.seconds_left is not None:
            running.append((job.group.workers, job.seconds_left))
        elif job.state != "done":
            flop = job.flop_a_step * (job.steps - max(job.first_step, job.resumed.step))
            to_come.append((job.group.workers, flop / max(rates) / job.group.units))
    return capacity.seconds_in_all(running + to_come)


def stages_in(folder: Location, jobs: Sequence[StageJob]) -> list[Stage]:
    """The jobs' stages, moved there so that trying them out leaves the run as it is."""
    moved: dict[str, Stage] = {}
    for stage in (job.stage for job in jobs):
        adapters = tuple(moved.get(each.name, each) for each in stage.adapters)
        moved[stage.name] = replace(stage, folder=folder / stage.name, adapters=adapters)
    return list(moved.values())


def failures(ended: Sequence[StageJob]) -> str:
    """A line for each job that has failed."""
    failed = (job for job in ended if job.state not in DONE)
    return "\n".join(f"{job.stage.name} failed: {job.last_error}" for job in failed)
