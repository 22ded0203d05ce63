"""Writes a stage's curves as TensorBoard files in its folder, and reads them for the report."""

import io
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from tempfile import NamedTemporaryFile

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from keblm_ray.store import Location, thread_map

Curve = dict[int, float]
"""A curve has a value for some of the steps."""


class CurveWriter:
    """Collects the curves of one attempt at a stage."""

    def __init__(self, folder: Location, first_step: int) -> None:
        self.folder, self._lock = folder, threading.Lock()
        # After a START, TensorBoard hides what an earlier attempt did past its checkpoint.
        start = SessionLog(status=SessionLog.START)
        self._events = [Event(wall_time=time.time(), step=first_step, session_log=start)]

    def add(self, step: int, section: str, values: dict[str, float]) -> None:
        scalars = [
            Summary.Value(tag=f"{section}/{key}", simple_value=values[key]) for key in values
        ]
        if scalars:
            event = Event(wall_time=time.time(), step=step, summary=Summary(value=scalars))
            self._events.append(event)

    def store(self) -> None:
        """Writes the new events to a file of their own, since an object store cannot append."""
        with self._lock:
            events, content = self._events[:], io.BytesIO()
            if not any(event.HasField("summary") for event in events):
                return
            for event in (Event(wall_time=time.time(), file_version="brain.Event:2"), *events):
                RecordWriter(content).write(event.SerializeToString())
            # TensorBoard reads the files in the order of their names.
            file = self.folder / f"events.out.tfevents.{time.time_ns()}"
            file.write_bytes(content.getvalue())
            del self._events[: len(events)]


@dataclass
class Attempt:
    """Holds the Unix times of one worker group's first step, and of the last that it reported."""

    started: float
    ended: float


@dataclass
class Curves:
    attempts: list[Attempt] = field(default_factory=list)
    by_tag: dict[str, Curve] = field(default_factory=lambda: defaultdict(dict))
    """Where a restart did some steps again, only its values are here."""


def event_files(folder: Location) -> list[Location]:
    """Lists a stage's files in the order of writing. None of them ever changes."""
    return [folder / name for name in folder.files() if name.startswith("events.")]


def read_events(files: Sequence[Location]) -> list[Event]:
    # There is a file for each minute, and the library reads only local ones.
    with NamedTemporaryFile(prefix="keblm-") as joined:
        joined.writelines(thread_map(Location.read_bytes, files))
        joined.flush()
        return list(LegacyEventFileLoader(joined.name).Load())


def read_curves(folder: Location) -> Curves:
    curves = Curves()
    for event in read_events(event_files(folder)):
        if event.HasField("session_log"):
            curves.attempts.append(Attempt(event.wall_time, event.wall_time))
            for tag, curve in curves.by_tag.items():
                curves.by_tag[tag] = {step: curve[step] for step in curve if step < event.step}
        for value in event.summary.value:
            curves.by_tag[value.tag][event.step] = value.simple_value
            if curves.attempts and value.tag.startswith("train/"):
                curves.attempts[-1].ended = event.wall_time
    return curves
