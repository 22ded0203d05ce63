import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from keblm_ray.errors import InputError, StageError
from keblm_ray.store import Location, claim
from keblm_ray.store.claim import Claim, claimed


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "SECONDS_BETWEEN_RENEWALS", 0.05)
    return Location.of(tmp_path)


def test_a_second_driver_is_refused_and_the_first_goes_on(run):
    with claimed(run):
        own = run.files()
        with pytest.raises(InputError, match=r"already has a driver: process \d"), claimed(run):
            pytest.fail("two drivers")
        assert run.files() == own
    assert run.files() == []


@pytest.mark.parametrize("clock", [-1e6, 1e6])
def test_a_dead_drivers_claim_expires_whatever_its_clock_said(run, monkeypatch, clock):
    assert claim.SECONDS_TO_EXPIRE < 120
    monkeypatch.setattr(claim, "SECONDS_TO_EXPIRE", 0.2)
    Claim(renewed=time.time() + clock).write(dead := run / "drivers/dead.json")
    with claimed(run):
        assert not dead.exists()


def test_of_drivers_that_start_together_never_two_go_on(run):
    """All may refuse each other, and then they try again, as their users would."""
    start, end, entered = threading.Barrier(4), threading.Barrier(4), []

    def drive(delay):
        start.wait()
        time.sleep(delay)
        try:
            with claimed(run):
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
        with claimed(run):
            for _ in range(3000):
                (run / "drivers").delete()
                time.sleep(0.02)

    with pytest.raises(StageError, match="Another driver has taken over"):
        drive() if is_main_thread else ThreadPoolExecutor(1).submit(drive).result()


def test_a_renewal_that_stalls_past_the_expiry_does_not_bring_its_driver_back(run, monkeypatch):
    monkeypatch.setattr(claim, "SECONDS_TO_EXPIRE", 0.3)
    is_stalled, is_taken, write = threading.Event(), threading.Event(), Claim.write

    def stalling(self, file):
        if threading.current_thread().daemon and not is_stalled.is_set():
            is_stalled.set()
            is_taken.wait(60)
        write(self, file)

    def drive():
        with claimed(run):
            for _ in range(1000):
                time.sleep(0.02)

    monkeypatch.setattr(Claim, "write", stalling)
    first = ThreadPoolExecutor(1).submit(drive)
    assert is_stalled.wait(60)
    with claimed(run):
        is_taken.set()
        assert "Another driver has taken over" in str(first.exception(60))
        assert len(run.files()) == 1
