import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from keblm_ray.errors import InputError, StageError
from keblm_ray.store import Location, check_lease, lease, periodically, thread_map
from keblm_ray.store.lease import Lease, hold_lease
from keblm_ray.store.transfers import LeaseLost


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_RENEWALS", 0.05)
    return Location.of(tmp_path)


def test_a_second_driver_is_refused_and_the_first_goes_on(run):
    with hold_lease(run):
        files = run.files()
        with pytest.raises(InputError, match=r"already has a driver: process \d"), hold_lease(run):
            pytest.fail("two drivers")
        assert run.files() == files
    assert run.files() == []


@pytest.mark.parametrize("clock", [-1e6, 1e6])
def test_a_dead_drivers_lease_expires_whatever_its_clock_said(run, monkeypatch, clock):
    assert lease.SECONDS_TO_EXPIRE < 120
    monkeypatch.setattr(lease, "SECONDS_TO_EXPIRE", 0.2)
    Lease(renewed=time.time() + clock).write(dead := run / "drivers/dead.json")
    with hold_lease(run):
        assert not dead.exists()


def test_of_drivers_that_start_together_never_two_go_on(run):
    """All may refuse each other, and then they try again, as their users would."""
    start, end, entered = threading.Barrier(4), threading.Barrier(4), []

    def drive(delay):
        start.wait()
        time.sleep(delay)
        try:
            with hold_lease(run):
                entered.append(1)
                end.wait(60)
        except InputError:
            end.wait(60)

    for spread in (0, 0, 0, 0.001, 0.01, 0.1, 1):
        entered.clear()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(drive, [spread * place for place in range(4)]))
        assert len(entered) <= 1
        if entered and spread:
            break
    assert entered == [1]


@pytest.mark.parametrize("is_main_thread", [True, False])
def test_a_driver_that_was_taken_for_dead_stops(run, is_main_thread):
    def drive():
        with hold_lease(run):
            for _ in range(3000):
                shutil.rmtree(f"{run}/drivers", ignore_errors=True)
                check_lease()
                time.sleep(0.02)
            pytest.fail("it went on")

    with pytest.raises(StageError, match="Another driver has taken over"):
        drive() if is_main_thread else ThreadPoolExecutor(1).submit(drive).result()


def test_a_renewal_that_stalls_past_the_expiry_does_not_bring_its_driver_back(run, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS_TO_EXPIRE", 0.3)
    is_stalled, is_taken, write = threading.Event(), threading.Event(), Lease.write

    def stalling(self, file):
        if threading.current_thread().daemon and not is_stalled.is_set():
            is_stalled.set()
            is_taken.wait(60)
        write(self, file)

    def drive():
        with hold_lease(run):
            for _ in range(1000):
                check_lease()
                time.sleep(0.02)
            pytest.fail("it went on")

    monkeypatch.setattr(Lease, "write", stalling)
    first = ThreadPoolExecutor(1).submit(drive)
    assert is_stalled.wait(60)
    with hold_lease(run):
        is_taken.set()
        assert "Another driver has taken over" in str(first.exception(60))
        assert len(run.files()) == 1


def test_a_driver_that_wakes_up_without_its_lease_writes_nothing_more(run, monkeypatch):
    """No renewal is due, so the writes themselves must find out."""
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_RENEWALS", 600)
    monkeypatch.setattr(lease, "SECONDS_TO_EXPIRE", 0.05)
    (kept := run / "kept").write_bytes(b"the new driver's")

    def stream():
        with kept.writing() as file:
            file.write(b"stale")

    write = partial(kept.write_bytes, b"stale")
    writes = [write, stream, kept.delete, kept.discard, partial(kept.move_to, run / "moved")]
    writes.append(partial(thread_map, kept.write_bytes, [b"stale"]))

    def drive():
        with hold_lease(run):
            time.sleep(0.1)
            (run / "late").write_bytes(b"")  # An expired lease that nobody took is still good.
            shutil.rmtree(f"{run}/drivers")
            for attempt in writes:
                with pytest.raises(LeaseLost):
                    attempt()

    with pytest.raises(StageError, match="Another driver has taken over"):
        drive()
    assert (run.files(), kept.read_bytes()) == (["kept", "late"], b"the new driver's")


def test_periodic_writes_end_with_the_lease(run):
    status, has_written = run / "status", []

    def write():
        status.write_bytes(b"")
        has_written.append(True)

    def drive():
        with hold_lease(run), periodically(write, 0.01):
            try:
                while True:
                    shutil.rmtree(f"{run}/drivers", ignore_errors=True)
                    check_lease()
            finally:
                time.sleep(0.5)  # For a write that had already begun.
                has_written.clear()
                time.sleep(0.1)

    with pytest.raises(StageError, match="Another driver has taken over"):
        drive()
    assert not has_written
