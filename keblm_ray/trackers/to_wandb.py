"""Sends a record to Weights & Biases, online or offline.

W&B numbers a run's rows, and tells a resumed run only how many it has. So the rows are first stored
in the order of sending, and a resumed run goes on from that number.
"""

import os
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import Field

from keblm_ray.store import Location, Record
from keblm_ray.trackers.record import PROJECT, Point, TrackerRecord, metric_name

NOTHING_CAPTURED: dict[str, Any] = {
    "console": "off",
    "disable_code": True,
    "save_code": False,
    "disable_git": True,
    "host": "",
    "label_disable": True,
    "sagemaker_disable": True,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
"""By default, W&B also sends the console, code, commit, command line, packages and machine."""
OTHER_RUNS_VARIABLES = (
    *("WANDB_SERVICE", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH", "WANDB_LAUNCH"),
    *("WANDB_CONFIG_PATHS", "WANDB_RESUME"),
)
"""These would tie our run to one of the program that has called us."""
EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}
SECONDS_TO_CONNECT = 20


class Rows(Record):
    points: list[Point] = Field([])


class WandbTracker:
    def __init__(self, folder: Location) -> None:
        # Without the second, W&B asks Kubernetes for the pod's image.
        os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_DOCKER="")
        for name in OTHER_RUNS_VARIABLES:
            os.environ.pop(name, None)
        import wandb

        self.folder, self.settings = folder, wandb.Settings(**NOTHING_CAPTURED)
        self.settings.init_timeout = SECONDS_TO_CONNECT
        self.user_settings = wandb.setup(self.settings).settings
        self.settings.root_dir = str(Path(self.user_settings.root_dir).resolve())
        self._run: Any = None

    def send(self, record: TrackerRecord, points: list[Point]) -> None:
        file = self.folder / f"wandb-{record.id}.json"
        rows = Rows.find_whole(file) or Rows()
        known = {point.place for point in rows.points}
        if new := [point for point in points if point.place not in known]:
            rows.points += new
            rows.write(file)

        if not self._run or self._run.id != record.id:
            self._run = self._open(record)
        run, first = self._run, self._run.step
        for stage in {point.stage for point in rows.points[first:]}:
            run.define_metric(metric_name(stage) + "/*", step_metric=_step_name(stage))
        for number, point in enumerate(rows.points[first:], first):
            run.log(point.metrics | {_step_name(point.stage): point.step}, number, commit=True)
        run.summary.update({metric_name(name): value for name, value in record.scores.items()})
        if record.outcome:
            run.finish(EXIT_CODES[record.outcome])

    def _open(self, record: TrackerRecord) -> Any:
        """Resumes the run. Offline, it is written anew, so that one folder has all of it."""
        import wandb

        is_offline = self.user_settings.mode in ("offline", "dryrun")
        # In the working folder, W&B would add all of a `config-defaults.yaml` to the settings.
        with TemporaryDirectory(prefix="keblm-") as empty, chdir(empty):
            run = wandb.init(
                project=self.user_settings.project or PROJECT,
                name=self.user_settings.run_name or record.name,
                id=record.id,
                config=record.settings,
                resume=None if is_offline else "allow",
                reinit="finish_previous",
                settings=self.settings,
            )
        folder = Path(run.settings.sync_dir)
        for earlier in folder.parent.glob(f"offline-run-*-{record.id}*"):
            if earlier != folder:
                shutil.rmtree(earlier)
        return run


def _step_name(stage: str) -> str:
    return f"{metric_name(stage)}/step"
