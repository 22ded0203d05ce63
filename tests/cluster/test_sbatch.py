"""What `cluster/slurm.sbatch` does with a signal. Two short scripts stand in for its commands."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.cluster.leaks import Watch
from tests.cluster.machines import ROOT, is_running, until

# It notes each signal, and ends with a checkpoint once it has had as many as it was told to await.
# Its loop has no $(...), since bash 5.2 loses a signal that comes while it parses one.
DRIVER = """\
#!/usr/bin/env bash
count=0
trap 'echo USR1 >> received; ((++count))' USR1
trap 'echo TERM >> received; ((++count))' TERM
touch received
echo "$2" > started
(($1)) || exit 2
until ((count >= $1)); do
  ((SECONDS < 30)) || exit 3
  sleep 0.05
done
sleep 0.3
touch checkpoint
exit 138
"""
SCONTROL = '#!/usr/bin/env bash\nif [[ -e checkpoint ]]; then echo "$@" > asked; fi\n'

# Bash runs a DEBUG trap before each command. This one has the script signal itself before a chosen
# command, counted from the driver's start, which a signal from outside would hit once in a while.
SIGNAL_BEFORE_COMMAND = """\
unset BASH_ENV
commands=0
signal_once() {{
  if [[ ${{!:-}} ]] && ((++commands == {number})); then
    until {condition}; do sleep 0.02; done
    kill -USR1 $$
  fi
}}
trap signal_once DEBUG
"""
SIGNAL_BEFORE_THE_DRIVER = """\
unset BASH_ENV
touch started
trap 'if [[ $BASH_COMMAND == *keblm* ]]; then trap - DEBUG; kill -USR1 $$; fi' DEBUG
"""


@contextmanager
def job(folder, signals_awaited, restarts=0, preamble=""):
    for name, script in (("keblm", DRIVER), ("scontrol", SCONTROL), ("preamble", preamble)):
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    slurm = {"JOB_ID": "7", "JOB_NUM_NODES": "1", "RESTART_COUNT": str(restarts)}
    variables = {"PATH": f"{folder}:{os.environ['PATH']}", "BASH_ENV": str(folder / "preamble")}
    variables |= {f"SLURM_{name}": value for name, value in slurm.items()}
    command = ["bash", ROOT / "cluster/slurm.sbatch", str(signals_awaited), "a={b: c}"]
    with subprocess.Popen(command, cwd=folder, env=variables, start_new_session=True) as script:
        until((folder / "started").exists, 30)
        yield script


def received(folder):
    return (folder / "received").read_text().split()


def requests(folder):
    return [each.read_text() for each in folder.glob("asked")]


@pytest.mark.parametrize(
    ("sent", "restarts", "is_requeued"),
    [
        (["USR1"], 0, True),
        (["USR1"], 20, False),
        (["TERM"], 0, False),
        (["USR1", "TERM"], 0, False),
        (["TERM", "TERM"], 0, False),
        ([], 0, False),
    ],
)
def test_only_the_time_limit_requeues_and_only_after_the_checkpoint(
    tmp_path, sent, restarts, is_requeued
):
    with job(tmp_path, len(sent), restarts) as script:
        for count, name in enumerate(sent, start=1):
            script.send_signal(signal.Signals[f"SIG{name}"])
            until(lambda count=count: len(received(tmp_path)) == count, 30)
    assert script.returncode == (138 if sent else 2)
    assert (tmp_path / "started").read_text() == "a={b: c}\n"
    assert received(tmp_path) == sent
    assert (tmp_path / "checkpoint").exists() == bool(sent)
    assert requests(tmp_path) == ["requeue 7\n"] * is_requeued


def test_a_signal_before_the_drivers_start_reaches_it(tmp_path):
    """A driver that is slow to set its traps dies of the signal, with the same exit status."""
    with job(tmp_path, 1, preamble=SIGNAL_BEFORE_THE_DRIVER) as script:
        pass
    assert script.returncode == 138


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_signal_right_after_the_drivers_start_reaches_it(tmp_path, number):
    preamble = SIGNAL_BEFORE_COMMAND.format(number=number, condition="[[ -e started ]]")
    with job(tmp_path, 1, preamble=preamble) as script:
        pass
    assert script.returncode == 138
    assert received(tmp_path) == ["USR1"]
    assert requests(tmp_path) == ["requeue 7\n"]


@pytest.mark.parametrize("number", [2, 3, 4])
def test_a_signal_after_the_drivers_end_leaves_its_exit_status(tmp_path, number):
    has_ended = "! kill -0 $! 2>/dev/null && touch checkpoint"
    preamble = SIGNAL_BEFORE_COMMAND.format(number=number, condition=has_ended)
    with job(tmp_path, 0, preamble=preamble) as script:
        pass
    assert (tmp_path / "checkpoint").exists()
    assert script.returncode == 2


def test_the_driver_is_awaited_when_all_of_the_jobs_processes_get_the_signal(tmp_path):
    with job(tmp_path, 1) as script:
        os.killpg(script.pid, signal.SIGTERM)
    assert script.returncode == 138
    assert (tmp_path / "checkpoint").exists()
    assert requests(tmp_path) == []


def test_a_node_outlasts_the_jobs_signal_and_ends_with_its_script(tmp_path):
    (running := tmp_path / "running").touch()
    # Like Ray's processes, this one sets a handler by which it would end.
    ray = """import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
os.mkdir(folder := sys.argv[1].removeprefix("--temp-dir="))
print(folder, flush=True)
time.sleep(60)"""
    node = [sys.executable, "-m", "keblm_ray.cluster.slurm_node", running]
    command = [*node, sys.executable, "-c", ray]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as step:
        private = Path(step.stdout.readline().strip()).parent
        assert private.stat().st_mode & 0o777 == 0o700
        watch = Watch(step.pid, private)
        watch.signal_all(signal.SIGTERM)
        time.sleep(0.5)
        assert all(map(is_running, watch.processes))
        running.unlink()
    assert (step.returncode, private.exists()) == (-signal.SIGTERM, False)
    until(lambda: not any(map(is_running, watch.processes)), 10)
