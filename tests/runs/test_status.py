import re

import pytest

from keblm_ray.cli.progress import print_status
from keblm_ray.errors import InputError, StageError
from keblm_ray.runs.status import StageStatus, Status, read_status, track_status
from keblm_ray.store import Location


def stage(state, **fields):
    return StageStatus(fingerprint="f", state=state, step=1200, steps=5000, workers="2", **fields)


STAGES = {
    "a": stage("training", loss=1.5, tokens_per_second=12345.6, seconds_left=3725, restarts=2),
    "b": stage("queued", waits_for="2 × 1 GPU", last_error="[red]lost[/red]"),
}


def test_a_live_run(capsys):
    print_status(Status(stages=STAGES))
    out = capsys.readouterr().out
    assert "is alive." in out
    assert re.search(r"a +training +2 +1,200/5,000 +1\.500 +12,346 +1:02:05 +2", out)
    assert "b waits for 2 × 1 GPU.\nThe last error of b: [red]lost[/red]" in out


def test_a_silent_driver_is_gone_and_its_stages_are_not_training(capsys):
    print_status(Status(stages=STAGES, renewed=Status().renewed - 90))
    out = capsys.readouterr().out
    assert "is gone: it last reported 0:01:3" in out
    assert not re.search("training|waits|1:02:05", out)


@pytest.mark.parametrize(
    ("error", "outcome"), [(StageError("x"), "failed"), (KeyboardInterrupt(), "stopped")]
)
def test_a_driver_leaves_its_outcome_and_the_next_one_its_restarts(tmp_path, error, outcome):
    run = Location.of(tmp_path)

    def drive():
        with track_status(run) as status:
            assert read_status(run).is_alive
            status.stages = STAGES
            raise error

    with pytest.raises(type(error)):
        drive()
    assert (read_status(run).outcome, read_status(run).is_alive) == (outcome, False)
    with track_status(run):
        assert [(s.state, s.restarts) for s in read_status(run).stages.values()] == [
            ("waiting", 2),
            ("waiting", 0),
        ]
    assert read_status(run).outcome == "finished"


def test_a_folder_that_is_no_run(tmp_path):
    with pytest.raises(InputError, match="is not a run's folder"):
        read_status(Location.of(tmp_path))


@pytest.mark.parametrize("clock", [-1e4, 1e4])
@pytest.mark.parametrize("is_alive", [True, False])
def test_a_drivers_clock_does_not_decide_whether_it_is_alive(
    tmp_path, monkeypatch, clock, is_alive
):
    run = Location.of(tmp_path)

    def report(_=None):
        Status(renewed=Status().renewed + clock).write(run / "status.json")

    report()
    monkeypatch.setattr("time.sleep", report if is_alive else lambda _: None)
    assert read_status(run).is_alive == is_alive
