"""One process starts a private Ray, then a Ray of its own, and then a private one again."""

import os
import subprocess
import sys
from tempfile import TemporaryDirectory

import pytest

PROGRAM = """
import ray
from keblm_ray.cluster.connection import connected

def ask():
    return ray.get(ray.remote(lambda: 7).remote(), timeout=100)

with connected() as cluster:
    assert (cluster.is_private, ask()) == (True, 7)
with ray.init("local", num_cpus=1, include_dashboard=False):
    with connected() as cluster:
        assert not cluster.is_private
    assert ask() == 7
with connected() as cluster:
    assert (cluster.is_private, ask()) == (True, 7)
"""


@pytest.mark.slow
@pytest.mark.cluster
def test_no_ray_is_spoilt_by_the_token_of_the_one_before(tmp_path):
    # These keep the program's own Ray on this machine, as our private one is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with TemporaryDirectory(dir="/tmp") as short:
        variables |= {"HOME": str(tmp_path), "RAY_TMPDIR": short}
        command = [sys.executable, "-c", PROGRAM]
        subprocess.run(command, env=os.environ | variables, check=True, timeout=300)
