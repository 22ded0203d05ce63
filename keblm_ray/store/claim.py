"""One driver at a time for each run, on any file system.

A driver keeps a file of its own in `drivers/`, and renews it. It writes first and looks for others
afterwards, so of two that start together, at least one sees the other. Machines need not agree on
the time: a claim has expired when a newcomer has watched it stay the same.
"""

import ctypes
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from pydantic import Field

from keblm_ray.errors import InputError, StageError
from keblm_ray.store.location import Location
from keblm_ray.store.periodic import repeating
from keblm_ray.store.record import Record
from keblm_ray.store.retrying import without_retries

log = logging.getLogger(__name__)

SECONDS_BETWEEN_RENEWALS = 3.0
SECONDS_TO_EXPIRE = 30.0


class Claim(Record):
    driver: str = Field(default_factory=lambda: f"process {os.getpid()} on {socket.gethostname()}")
    renewed: float = Field(default_factory=time.time)


def take_folder(mark: Location, record: Record, entries: Sequence[str], owner: str) -> None:
    """Marks a folder as ours, unless writing `entries` would overwrite something of the user's."""
    root = mark.parent
    try:
        if Record.find(mark):
            return
        if taken := [entry for entry in entries if (root / entry).exists()]:
            raise InputError(
                f"{root} is not {owner}'s folder, since there is no {mark}, and {owner} would "
                f"overwrite its {taken[0]}. Choose another --out."
            )
        with without_retries():
            record.write(mark)
    except OSError as error:
        raise InputError(f"--out: cannot write to {root}: {error}") from None


class ClaimLost(BaseException):
    """Like Ctrl-C, it is raised wherever the driver is, and no handler of errors holds it up."""


@contextmanager
def claimed(run: Location) -> Iterator[None]:
    """Refuses a live run. A driver that was taken for dead, and is not, stops when it notices."""
    own = run / "drivers" / f"{uuid.uuid4().hex}.json"
    _outwait_others(own)
    Claim().write(own)
    try:
        if others := _others(own):
            raise _refusal(run, others)
        with repeating(_Renewal(own, threading.get_ident()).renew, SECONDS_BETWEEN_RENEWALS):
            yield
    except ClaimLost:
        raise StageError(f"Another driver has taken over {run}, so this one stops.") from None
    finally:
        own.discard()


@dataclass
class _Renewal:
    own: Location
    driver: int
    """Its thread."""
    renewed: float = field(default_factory=time.time)
    is_lost: bool = False

    def renew(self) -> None:
        if self.is_lost:
            return
        now = time.time()
        if is_there := self.own.exists():
            Claim().write(self.own)
        # After a stall, that write may have brought back a claim that a newcomer had deleted.
        is_late = time.time() - self.renewed > SECONDS_TO_EXPIRE
        if not is_there or (is_late and _others(self.own)):
            self.is_lost = True
            # Unlike a signal, this reaches a driver that is not the main thread.
            thread, error = ctypes.c_ulong(self.driver), ctypes.py_object(ClaimLost)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)
        self.renewed = now


def _outwait_others(own: Location) -> None:
    if not (first := _others(own)):
        return
    log.warning(f"Waiting up to {SECONDS_TO_EXPIRE:g} s to see if the last driver is still alive.")
    deadline = time.monotonic() + SECONDS_TO_EXPIRE
    while (now := _others(own)) and time.monotonic() < deadline:
        if live := {name: claim for name, claim in now.items() if claim != first.get(name)}:
            raise _refusal(own.parent.parent, live)
        time.sleep(SECONDS_BETWEEN_RENEWALS / 3)
    for name in first:
        (own.parent / name).delete()


def _others(own: Location) -> dict[str, Claim]:
    names = (name for name in own.parent.files() if name != own.name)
    claims = {name: Claim.find_whole(own.parent / name) for name in names}
    return {name: claim for name, claim in claims.items() if claim}


def _refusal(run: Location, claims: dict[str, Claim]) -> InputError:
    drivers = ", ".join(claim.driver for claim in claims.values())
    return InputError(f"{run} already has a driver: {drivers}. Wait for it, or stop it.")
