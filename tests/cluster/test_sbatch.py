"""What `cluster/slurm.sbatch` does with a signal. Two short scripts stand in for its commands."""

import os
import signal
import subprocess

import pytest

from tests.cluster.machines import ROOT, until

DRIVER = """\
#!/usr/bin/env bash
trap 'sleep 0.3; touch checkpoint; exit 138' USR1 TERM
echo "$2" > started
while [[ $1 == wait ]]; do sleep 0.05; done
exit 2
"""


@pytest.mark.parametrize(
    ("sent", "restarts", "is_requeued"),
    [
        (signal.SIGUSR1, 0, True),
        (signal.SIGUSR1, 20, False),
        (signal.SIGTERM, 0, False),
        (None, 0, False),
    ],
)
def test_only_the_time_limit_requeues_and_only_after_the_checkpoint(
    tmp_path, sent, restarts, is_requeued
):
    scontrol = '#!/usr/bin/env bash\n[[ -e checkpoint ]] && echo "$@" > asked\n'
    for name, script in (("keblm", DRIVER), ("scontrol", scontrol)):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    job = {"JOB_ID": "7", "JOB_NUM_NODES": "1", "RESTART_COUNT": str(restarts)}
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    variables |= {f"SLURM_{name}": value for name, value in job.items()}
    command = ["bash", ROOT / "cluster/slurm.sbatch", "wait" if sent else "fail", "a={b: c}"]
    with subprocess.Popen(command, cwd=tmp_path, env=variables) as script:
        until((tmp_path / "started").exists, 30)
        if sent:
            script.send_signal(sent)
    assert script.returncode == (138 if sent else 2)
    assert (tmp_path / "started").read_text() == "a={b: c}\n"
    assert (tmp_path / "checkpoint").exists() == bool(sent)
    assert [x.read_text() for x in tmp_path.glob("asked")] == ["requeue 7\n"] * is_requeued
