"""Follows one folder for one tracker, until its standard input is closed.

That happens when the driver has finished, and also if it is killed. The exit status says whether
the tracker then has everything.
"""

import math
import os
import signal
import sys
import threading
from collections import defaultdict
from functools import cached_property, partial

from keblm_ray.errors import printable, without_secrets
from keblm_ray.runs.curves import event_files, read_events
from keblm_ray.store import Location, best_effort
from keblm_ray.trackers.processes import SECONDS_BETWEEN_ROUNDS, seconds_to_finish
from keblm_ray.trackers.record import Point, Tracker, TrackerRecord, error_file, record_file

LONGEST_ERROR = 400


class Sender:
    """Reads each of the folder's curve files once, and hands a tracker all points so far."""

    def __init__(self, name: str, root: Location) -> None:
        self.name, self.root = name, root
        self._points: dict[Location, dict[tuple[str, str, int], Point]] = defaultdict(dict)
        self._read_files: set[Location] = set()

    def send(self, is_last: bool) -> bool:
        """Makes one round, and returns whether it succeeded."""
        try:
            tracker, record = self._tracker, TrackerRecord.read(record_file(self.root))
            outcome = (record.outcome or "stopped") if is_last else None
            points = [*record.points]
            for stage, folder in record.curves.items():
                points += self._points_of(stage, self.root / folder)
            if points or record.scores:  # A command that never trained leaves no empty run.
                tracker.send(record.model_copy(update={"outcome": outcome}), points)
        except Exception as error:  # The libraries raise every kind.
            cause = printable(without_secrets(str(error) or repr(error)))[:LONGEST_ERROR]
            best_effort(partial(error_file(self.root, self.name).write_bytes, cause.encode()))
            return False
        error_file(self.root, self.name).discard()
        return True

    @cached_property
    def _tracker(self) -> Tracker:
        if self.name == "mlflow":
            from keblm_ray.trackers.to_mlflow import MlflowTracker

            return MlflowTracker()
        from keblm_ray.trackers.to_wandb import WandbTracker

        return WandbTracker(self.root / "trackers")

    def _points_of(self, stage: str, folder: Location) -> list[Point]:
        files = [file for file in event_files(folder) if file not in self._read_files]
        for event in read_events(files):
            # Step 0 has the backbone's scores, which are measured last and sent as final scores.
            if event.step and (scalars := event.summary.value):
                section = scalars[0].tag.partition("/")[0]
                values = {one.tag.partition("/")[2]: one.simple_value for one in scalars}
                point = Point(stage, section, event.step, event.wall_time, values)
                self._points[folder][point.place] = point
        self._read_files.update(files)
        return sorted(self._points[folder].values(), key=lambda point: point.step)


def main() -> None:
    sender = Sender(sys.argv[1], Location.of(os.environ["KEBLM_TRACKED"]))
    ended = threading.Event()

    def wait_for_driver() -> None:
        os.read(0, 1)
        ended.set()
        signal.alarm(math.ceil(seconds_to_finish()) + 1)  # A killed driver cannot end us.

    threading.Thread(target=wait_for_driver, daemon=True).start()
    while not ended.is_set():
        sender.send(is_last=False)
        ended.wait(SECONDS_BETWEEN_ROUNDS)
    sys.exit(0 if sender.send(is_last=True) else 1)


if __name__ == "__main__":
    main()
