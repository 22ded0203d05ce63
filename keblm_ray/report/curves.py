"""A stage's history, read back from the TensorBoard files that its workers stored."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tensorboardX.proto.event_pb2 import Event

from keblm_ray.storage import Location

Curve = dict[int, float]
"""By step."""


@dataclass
class Attempt:
    """One worker group's time, from its first step to the last that it reported."""

    started: float
    ended: float


@dataclass
class History:
    attempts: list[Attempt] = field(default_factory=list)
    curves: dict[str, Curve] = field(default_factory=lambda: defaultdict(dict))
    """By tag, without the steps that a restart did again."""


def read_history(stage: Location) -> History:
    history = History()
    files = [stage / name for name in stage.files() if name.startswith("events.")]
    with ThreadPoolExecutor(16) as pool:  # There is a file for each minute.
        events = [each for own in pool.map(Location.read_bytes, files) for each in _events(own)]
    for event in events:
        if event.HasField("session_log"):
            history.attempts.append(Attempt(event.wall_time, event.wall_time))
            for tag, curve in history.curves.items():
                history.curves[tag] = {step: x for step, x in curve.items() if step < event.step}
        for value in event.summary.value:
            history.curves[value.tag][event.step] = value.simple_value
            if history.attempts and value.tag.startswith("train/"):
                history.attempts[-1].ended = event.wall_time
    return history


def _events(content: bytes) -> Iterator[Event]:
    """Each record is its length in 8 bytes, a checksum in 4, the event, and another checksum."""
    start = 12
    while (end := start + int.from_bytes(content[start - 12 : start - 4], "little")) < len(content):
        yield Event.FromString(content[start:end])
        start = end + 16
