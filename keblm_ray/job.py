"""A stage as the driver sees it during a run."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from keblm_ray.cost import Work
from keblm_ray.recipe import key_of
from keblm_ray.stage import Progress, Stage
from keblm_ray.train.resources import Group

log = logging.getLogger(__name__)

State = Literal["waiting", "queued", "starting", "training", "scoring", "done", "reused", "failed"]

HIGH_DATA_WAIT = 0.1
SECONDS_WORTH_A_WARNING = 5


@dataclass
class Job:
    """A stage with its length and its workers, and where it stands."""

    stage: Stage
    steps: int
    group: Group
    state: State
    work: Work | None = None
    """Of the steps that are left, where it has been estimated."""
    progress: Progress | None = None
    error: Exception | None = None
    warned: bool = False

    def refresh(self) -> None:
        """Read what the workers have reported."""
        if self.state not in ("waiting", "queued", "reused"):
            self.progress = Progress.find(self.stage.progress_file)
        if self.progress and not self.warned:
            self._warn_if_starved(self.progress)

    @property
    def step(self) -> int:
        if self.state in ("done", "reused"):
            return self.steps
        return self.progress.step if self.progress else 0

    @property
    def phase(self) -> State:
        if self.state != "starting" or self.progress is None:
            return self.state
        return "training" if self.progress.step < self.steps else "scoring"

    def _warn_if_starved(self, progress: Progress) -> None:
        if (
            progress.data_wait > HIGH_DATA_WAIT
            and progress.seconds_waited > SECONDS_WORTH_A_WARNING
        ):
            name, tasks = self.stage.name, self.stage.objective.tasks_for(self.group.workers)
            log.warning(
                f"{name} has waited for data {progress.data_wait:.0%} of the time. Raise "
                f"{key_of(name)}.data_tasks from {tasks}, and leave a CPU free for each task."
            )
            self.warned = True


Watcher = Callable[[Sequence[Job]], None]
