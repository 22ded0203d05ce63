"""What rank 0 tells the outside, and hears from it, through files in the stage's folder.

`ray.train.report` would make the workers wait for the controller's poll. Here no step waits.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from keblm_ray.runs.curves import CurveWriter
from keblm_ray.runs.stage import Progress, Stage
from keblm_ray.store import repeating

SECONDS_BETWEEN_REPORTS = 1
SECONDS_BETWEEN_CURVES = 60


class Reporter:
    def __init__(self, stage: Stage, progress: Progress) -> None:
        self.stage, self.progress = stage, progress
        self.is_asked_to_pause = False
        self._reported: Progress | None = None
        self.curves = CurveWriter(stage.folder, first_step=progress.step + 1)

    @contextmanager
    def running(self) -> Iterator[None]:
        storing = repeating(self.curves.store, SECONDS_BETWEEN_CURVES)
        with storing, repeating(self._exchange, SECONDS_BETWEEN_REPORTS):
            yield

    def report(self, progress: Progress, lr: float) -> None:
        self.progress = progress
        values = progress.model_dump(include={"loss", "tokens_per_second"})
        values |= {"lr": lr, "data_wait": progress.data_wait}
        self.curves.add(progress.step, "train", values)

    def _exchange(self) -> None:
        self.is_asked_to_pause = self.stage.pause_file.exists()
        progress = self.progress  # The training thread may replace it meanwhile.
        if progress is not self._reported:
            progress.write(self.stage.progress_file)
            self._reported = progress
