"""`status.json` says where a run stands, as its driver last knew it. Reading it needs no Ray."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Literal

from pydantic import BaseModel, Field

from keblm_ray.errors import DamageError, InputError
from keblm_ray.store import Location, periodically
from keblm_ray.store.lease import SECONDS_BETWEEN_RENEWALS, SECONDS_TO_EXPIRE, Lease

State = Literal["waiting", "queued", "starting", "training", "scoring", "done", "reused", "failed"]
DONE: tuple[State, ...] = ("done", "reused")
RENEWALS_AWAITED = 1.5
"""A reader waits for this many renewals to see whether a driver is alive."""


class StageStatus(BaseModel):
    fingerprint: str
    state: State
    step: int
    steps: int
    workers: str
    """The stage has these workers, or has asked for them."""
    waits_for: str | None = None
    loss: float | None = None
    tokens_per_second: float | None = None
    seconds_left: float | None = None
    run_seconds_left: float | None = None
    """All training ends in this time. Only the last stage has it, while it waits."""
    restarts: int = 0
    restart_times: list[float] = Field([])
    last_error: str | None = None


Watcher = Callable[[dict[str, StageStatus]], None]
"""A watcher gets the stages' statuses, twice a second while any stage is at work."""
Terminal = Callable[[Location], AbstractContextManager[Watcher]]
"""A terminal shows a command's progress, and sends all other output to the given log."""


class Status(Lease):
    outcome: Literal["finished", "failed", "stopped"] | None = None
    """This is None while the driver runs, and if it was killed."""
    error: str | None = None
    stages: dict[str, StageStatus] = Field(default_factory=dict)

    @property
    def age(self) -> float:
        return time.time() - self.renewed

    @property
    def is_alive(self) -> bool:
        return self.outcome is None and self.age < SECONDS_TO_EXPIRE


def read_status(run: Location) -> Status:
    if status := Status.find_whole(run / "status.json"):
        return _by_our_clock(status, run / "status.json")
    if (run / "stages").exists() or (run / "status.json").exists():
        raise DamageError(run / "status.json", "`keblm run` writes it again.")
    if (run / "run.json").exists():
        raise InputError(f"`keblm run` has not yet been started on {run}.")
    raise InputError(f"{run} is not a run's folder. Give what --out was.")


def _by_our_clock(status: Status, file: Location) -> Status:
    """Dates the status by this machine's clock, since a live driver's clock may differ."""
    if status.outcome or abs(status.age) < SECONDS_TO_EXPIRE:
        return status
    time.sleep(RENEWALS_AWAITED * SECONDS_BETWEEN_RENEWALS)
    later = Status.find_whole(file) or status
    if later.renewed != status.renewed:
        later.renewed = time.time()
    else:
        later.renewed = min(later.renewed, time.time() - SECONDS_TO_EXPIRE)
    return later


def duration(seconds: float) -> str:
    return str(timedelta(seconds=max(0, round(seconds))))


def describe_time_left(stages: Mapping[str, StageStatus]) -> str:
    """Says when all training ends, unless only one stage is left or none has trained yet."""
    seconds = max((stage.run_seconds_left or 0 for stage in stages.values()), default=0)
    return f"All training ends in about {duration(seconds)}." if seconds else ""


def describe_driver(status: Status) -> str:
    driver, ago = f"The driver, {status.driver},", f"{duration(status.age)} ago"
    match status.outcome:
        case "finished":
            return f"The run finished {ago}."
        case "failed":
            return f"The run failed {ago}. {status.error}"
        case "stopped":
            return f"{driver} was stopped {ago}. The same command resumes."
    if not status.is_alive:
        return f"{driver} is gone: it last reported {ago}. The same command resumes."
    is_preparing = all(stage.state in ("waiting", *DONE) for stage in status.stages.values())
    return f"{driver} is alive{', and no stage is training yet' if is_preparing else ''}."


@contextmanager
def track_status(run: Location) -> Iterator[Status]:
    """Gives the driver a status that is stored periodically, with the last driver's stages."""
    file = run / "status.json"
    earlier = Status.find_whole(file)
    status = Status(stages=earlier.stages if earlier else {})
    for stage in status.stages.values():
        if stage.state not in DONE:
            stage.state, stage.run_seconds_left = "waiting", None

    def renew() -> None:
        status.renewed = time.time()
        status.write(file)

    with periodically(renew, SECONDS_BETWEEN_RENEWALS):
        try:
            yield status
        except Exception as error:
            status.outcome, status.error = "failed", str(error)
            raise
        except BaseException:
            status.outcome = "stopped"
            raise
        status.outcome = "finished"
