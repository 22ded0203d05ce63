"""A lease gives a folder one driver at a time, on any file system.

A driver keeps a file of its own in `drivers/`, and renews it. It writes first and looks for others
afterwards, so of two that start together, at least one sees the other. Machines need not agree on
the time: a lease has expired when a newcomer has watched it stay the same.

A driver that only stalled may wake up without its lease. Every write through a `Location` then
raises `LeaseLost`, and so does `check_lease`, which loops that write nothing for long must call.
"""

import logging
import os
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from pydantic import Field

from keblm_ray.errors import InputError, StageError
from keblm_ray.store.location import Location
from keblm_ray.store.record import Record
from keblm_ray.store.transfers import (
    LeaseLost,
    best_effort,
    periodically,
    without_retries,
    write_guard,
)

log = logging.getLogger(__name__)

SECONDS_BETWEEN_RENEWALS = 3.0
SECONDS_TO_EXPIRE = 30.0


class Lease(Record):
    """States that a driver is still alive."""

    driver: str = Field(default_factory=lambda: f"process {os.getpid()} on {socket.gethostname()}")
    renewed: float = Field(default_factory=time.time)


def reserve_folder(mark: Location, record: Record, entries: Sequence[str], owner: str) -> None:
    """Marks a folder as ours, unless writing `entries` would overwrite something of the user's.

    The folder is closed to those whom the mark's `umask` keeps out.
    """
    root = mark.parent
    try:
        is_ours = Record.find(mark) is not None
        if not is_ours and (taken := [entry for entry in entries if (root / entry).exists()]):
            raise InputError(
                f"{root} is not {owner}'s folder, since there is no {mark}, and {owner} would "
                f"overwrite its {taken[0]}. Choose another --out."
            )
        root.protect_folder()
        if not is_ours:
            with without_retries():
                record.write(mark)
    except OSError as error:
        raise InputError(f"--out: cannot write to {root}: {error}") from None


@contextmanager
def hold_lease(folder: Location) -> Iterator[None]:
    """Makes this thread the folder's only driver, or refuses if another driver is alive."""
    file = folder / "drivers" / f"{uuid.uuid4().hex}.json"
    _wait_for_expiry(file)
    held = _HeldLease(file)
    Lease().write(file)
    outer_guard = write_guard.set(held.check)
    try:
        if others := _other_leases(file):
            raise _refusal(folder, others)
        with periodically(held.renew, SECONDS_BETWEEN_RENEWALS):
            yield
    except LeaseLost:
        raise StageError(f"Another driver has taken over {folder}, so this one stops.") from None
    finally:
        write_guard.reset(outer_guard)
        file.discard()


def check_lease() -> None:
    """Stops this thread if it has lost its lease. While renewals succeed, it makes no request."""
    best_effort(write_guard.get())


@dataclass
class _HeldLease:
    file: Location
    renewed: float = field(default_factory=time.time)
    """Unlike a monotonic clock, this time counts a machine's sleep."""
    is_lost: bool = False

    def check(self) -> None:
        """Raises `LeaseLost` if the lease is lost, and asks the store if it may have expired."""
        may_be_lost = not self.is_lost and time.time() - self.renewed > SECONDS_TO_EXPIRE
        if may_be_lost and (not self.file.exists() or _other_leases(self.file)):
            self.is_lost = True
        if self.is_lost:
            raise LeaseLost

    def renew(self) -> None:
        started = time.time()
        if self.file.exists():
            Lease().write(self.file)
        else:
            self.is_lost = True
        self.check()  # A write that stalled may have brought back a file that a newcomer deleted.
        self.renewed = started


def _wait_for_expiry(file: Location) -> None:
    """Deletes the other drivers' leases once they have expired, and refuses if one is renewed."""
    if not (first := _other_leases(file)):
        return
    log.warning(f"Waiting up to {SECONDS_TO_EXPIRE:g} s to see if the last driver is still alive.")
    deadline = time.monotonic() + SECONDS_TO_EXPIRE
    while (now := _other_leases(file)) and time.monotonic() < deadline:
        if live := {name: lease for name, lease in now.items() if lease != first.get(name)}:
            raise _refusal(file.parent.parent, live)
        time.sleep(SECONDS_BETWEEN_RENEWALS / 3)
    for name in first:
        (file.parent / name).delete()


def _other_leases(file: Location) -> dict[str, Lease]:
    names = (name for name in file.parent.files() if name != file.name)
    leases = {name: Lease.find_whole(file.parent / name) for name in names}
    return {name: lease for name, lease in leases.items() if lease}


def _refusal(folder: Location, leases: dict[str, Lease]) -> InputError:
    drivers = ", ".join(lease.driver for lease in leases.values())
    return InputError(f"{folder} already has a driver: {drivers}. Wait for it, or stop it.")
