"""What rank 0 tells the outside, and hears from it, through files in the stage's folder.

`ray.train.report` would make the workers wait for the controller's poll. Here no step waits.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from keblm_ray.periodic import repeating
from keblm_ray.stage import Progress, Stage

SECONDS_BETWEEN_REPORTS = 1
SECONDS_BETWEEN_CURVES = 60


class Reporter:
    def __init__(self, stage: Stage, progress: Progress) -> None:
        self.stage, self.progress = stage, progress
        self.is_asked_to_pause = False
        self._reported: Progress | None = None
        # After a START, TensorBoard hides what an earlier attempt did past its checkpoint.
        start = SessionLog(status=SessionLog.START)
        self._events = [Event(wall_time=time.time(), step=progress.step + 1, session_log=start)]
        self._lock = threading.Lock()

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            repeating(self.store_curves, SECONDS_BETWEEN_CURVES),
            repeating(self._exchange, SECONDS_BETWEEN_REPORTS),
        ):
            yield

    def report(self, progress: Progress, lr: float) -> None:
        self.progress = progress
        values = progress.model_dump(include={"loss", "tokens_per_second"})
        self.plot(progress.step, "train", values | {"lr": lr, "data_wait": progress.data_wait})

    def plot(self, step: int, section: str, values: dict[str, float]) -> None:
        scalars = [Summary.Value(tag=f"{section}/{k}", simple_value=x) for k, x in values.items()]
        self._events.append(Event(wall_time=time.time(), step=step, summary=Summary(value=scalars)))

    def store_curves(self) -> None:
        """The new events, in a file of their own: an object store cannot append."""
        with self._lock, TemporaryDirectory(prefix="keblm-") as folder:
            events = self._events[:]
            if not any(event.HasField("summary") for event in events):
                return
            with closing(RecordWriter(local := f"{folder}/events")) as writer:
                for event in (Event(wall_time=time.time(), file_version="brain.Event:2"), *events):
                    writer.write(event.SerializeToString())
            # TensorBoard reads the files in the order of their names.
            stored = self.stage.folder / f"events.out.tfevents.{time.time_ns()}"
            stored.write_bytes(Path(local).read_bytes(), patient=False)
            del self._events[: len(events)]

    def _exchange(self) -> None:
        self.is_asked_to_pause = self.stage.pause_file.exists()
        if (progress := self.progress) is not self._reported:
            progress.write(self.stage.progress_file, patient=False)
            self._reported = progress
