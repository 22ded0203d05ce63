"""Folders and processes that end with their command, and the signals that end it."""

import os
import signal
import subprocess
import sys
import tempfile

import pytest

from keblm_ray.cluster.cleanup import private_temporary_files
from keblm_ray.cluster.signals import STOP_SIGNALS, exiting_on_signals
from tests.cluster.leaks import Watch
from tests.cluster.machines import ROOT

# Its child has left an orphan that keeps writing, which no parent's death would end.
PROGRAM = """
import subprocess, sys, tempfile
from keblm_ray.cluster.cleanup import private_temporary_files, process_group
from keblm_ray.cluster.signals import blocking_signals, exiting_on_signals
with exiting_on_signals(), private_temporary_files(), process_group() as group:
    writer = 'while :; do mkdir -p "$0/a b"; sleep 0.05; done & echo $!'
    with blocking_signals():
        subprocess.run(["bash", "-c", writer, tempfile.mkdtemp()], process_group=group)
    sys.exit(int(input()))
"""


@pytest.mark.parametrize("end", ["0", "3", "SIGKILL", "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"])
def test_nothing_stays_however_a_command_ends(tmp_path, end):
    def with_default_handlers():  # `nohup` and a shell's background jobs ignore some signals.
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    (temporary := tmp_path / "it's $HOME; *").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM],
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(temporary)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=with_default_handlers,
    ) as command:
        watch = Watch(command.pid, temporary)
        watch.add(int(command.stdout.readline()))
        watch.look()
        assert list(watch.modes.values()) == [0o700]
        if end == "SIGKILL":
            os.killpg(command.pid, signal.SIGKILL)
        elif end.startswith("SIG"):
            watch.signal_all(signal.Signals[end])
        else:
            os.write(command.stdin.fileno(), f"{end}\n".encode())
        command.wait(30)
    watch.assert_nothing_is_left()
    statuses = {"0": 0, "3": 3, "SIGKILL": -9, "SIGINT": -2, "SIGTERM": 143, "SIGHUP": 129}
    assert command.returncode == statuses.get(end, 128 + signal.SIGUSR1)


def test_a_command_works_without_a_temporary_folder(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/proc/absent")
    with private_temporary_files():
        assert tempfile.gettempdir() == "/proc/absent"


def test_a_repeated_signal_does_not_cut_the_last_checkpoint_short():
    before = list(map(signal.getsignal, STOP_SIGNALS))
    with exiting_on_signals():
        with pytest.raises(SystemExit, match="143"):
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGUSR1)
    assert list(map(signal.getsignal, STOP_SIGNALS)) == before


def test_a_signal_that_nohup_ignores_stays_ignored():
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with exiting_on_signals():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, earlier)
