"""Defines all that a tracker gets, and leaves out of it whatever could be the user's text."""

import re
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple, Protocol, get_args, get_origin

from pydantic import Field

from keblm_ray.config.settings import Settings
from keblm_ray.store import Location, Record, fingerprint

PROJECT = "keblm-ray"
"""This names the experiment or project, unless the tracker's own variables name another."""

Outcome = Literal["finished", "failed", "stopped"]
Value = bool | int | float | str


class Point(NamedTuple):
    """Holds what was measured together at one step of a stage or of a trial."""

    stage: str
    section: str
    step: int
    time: float
    values: dict[str, float]

    @property
    def place(self) -> tuple[str, str, int]:
        """Tells the point apart. A step that a restart has done again has the same place."""
        return self.stage, self.section, self.step

    @property
    def metrics(self) -> dict[str, float]:
        prefix = f"{self.stage}/{self.section}"
        return {metric_name(f"{prefix}/{key}"): value for key, value in self.values.items()}


class TrackerRecord(Record):
    """Holds the content of `trackers/record.json`."""

    name: str
    model: str
    """Other settings or data give another fingerprint here, and so another run in the tracker."""
    token: str = ""
    """It is drawn once for the folder, since two people may train the same model."""
    settings: dict[str, Value]
    curves: dict[str, str] = Field({})
    """Each stage's TensorBoard files are at this path within the run's folder."""
    points: list[Point] = Field([])
    """A fine-tuning has no such files, and lists its points."""
    scores: dict[str, float] = Field({})
    outcome: Outcome | None = None

    @property
    def id(self) -> str:
        return fingerprint(self.token, self.model)


class Tracker(Protocol):
    def send(self, record: TrackerRecord, points: list[Point]) -> None:
        """Sends what the tracker lacks, and ends its run if the record has an outcome."""


def record_file(root: Location) -> Location:
    return root / "trackers/record.json"


def error_file(root: Location, tracker: str) -> Location:
    """Returns the file that has the cause, for as long as a tracker fails."""
    return root / f"trackers/{tracker}-error.txt"


def metric_name(name: str) -> str:
    """Returns a name that both trackers accept, though a task's file may have any."""
    return re.sub(r"[^\w/-]", "_", name)


def plain_settings(
    settings: Settings, prefix: str = "", without: Collection[str] = ()
) -> dict[str, Value]:
    """Returns numbers, switches and fixed choices, by dotted key.

    Any other value may be a path, or come from the data as a filter or a column's name does. The
    choice is by type, so that it also covers new keys and those of plugins.
    """
    plain: dict[str, Value] = {}
    for key, field in type(settings).model_fields.items():
        value = None if key in without else getattr(settings, key)
        if isinstance(value, Settings):
            plain |= plain_settings(value, f"{prefix}{key}.", without)
        elif isinstance(value, int | float) or (value and value in [*_choices(field.annotation)]):
            plain[f"{prefix}{key}"] = value
    return plain


def _choices(annotation: object) -> Iterator[object]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    else:
        for inner in get_args(annotation):
            yield from _choices(inner)
