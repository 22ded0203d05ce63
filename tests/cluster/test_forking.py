"""Workers that are forked from a server which has made their imports."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from keblm_ray.cluster import fork_request, forking
from keblm_ray.cluster.connection import connected
from keblm_ray.cluster.forking import fork_server
from keblm_ray.cluster.parallel import run_parallel
from keblm_ray.cluster.ray_internals import parse_worker_command
from keblm_ray.model.device import has_usable_gpu
from tests.cluster.leaks import Watch
from tests.cluster.machines import ROOT, is_running, kill, until

pytestmark = pytest.mark.skipif(sys.platform != "linux" or has_usable_gpu(), reason="no forks here")


def servers(parent):
    return [each for each in parent.children() if "keblm_ray.cluster.forking" in each.cmdline()]


@pytest.mark.slow
def test_workers_have_their_imports_and_outlive_a_failed_server():
    def state():
        return os.getppid(), "deepspeed" in sys.modules, os.environ["HOME"]

    with fork_server(), connected():
        [server] = servers(psutil.Process())
        assert run_parallel([state]) == [(server.pid, True, str(Path.home()))]
        server.kill()
        [(parent, has_imported, _)] = run_parallel([state], runtime_env={"env_vars": {"A": "new"}})
        assert (psutil.Process(parent).name(), has_imported) == ("raylet", False)
    assert fork_request.SOCKET_VARIABLE not in os.environ


@pytest.mark.slow
def test_nothing_outlives_a_killed_driver(tmp_path):
    program = """
import os, sys
from keblm_ray.cluster.connection import connected
from keblm_ray.cluster.parallel import run_parallel
from keblm_ray.cluster.forking import fork_server
with fork_server(), connected():
    print(*run_parallel([os.getpid]), flush=True)
    sys.stdin.read()
"""
    command, variables = [sys.executable, "-c", program], os.environ | {"TMPDIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=variables, **pipes) as driver:
        try:
            worker = psutil.Process(int(driver.stdout.readline()))
            [server] = servers(psutil.Process(driver.pid))
            assert worker.ppid() == server.pid
            watch = Watch(driver.pid, tmp_path)
            watch.look()
        finally:
            driver.kill()
    watch.assert_nothing_is_left()
    watch.assert_private()


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_worker_that_hangs_ends_with_the_driver(tmp_path, is_killed):
    """No Ray knows this worker, as none does one that hangs while it exits."""
    (hanging := tmp_path / "hanging.py").write_text(
        "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
    )
    program = """
import subprocess, sys
from keblm_ray.cluster import fork_request
from keblm_ray.cluster.cleanup import process_group
from keblm_ray.cluster.forking import fork_server
with fork_server(), process_group() as group:
    request = [sys.executable, "-I", fork_request.__file__, *sys.argv[1:]]
    subprocess.run(request, check=True, process_group=group)
    sys.stdin.read()
"""
    flags = "--language=PYTHON", "--serialized-runtime-env-context={}"
    command = [sys.executable, "-c", program, hanging, *flags]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as driver:
        worker = psutil.Process(int(driver.stdout.readline()))
        if is_killed:
            driver.kill()
    try:
        until(lambda: not is_running(worker), 10)
    finally:
        kill([worker])


def test_the_modules_that_the_server_imports_exist():
    """A server that fails is silently replaced by Ray's slower start."""
    names = (*forking.IMPORTS_WITHOUT_RAY, *forking.IMPORTS_WITH_RAY)
    assert [name for name in names if name.startswith("keblm") and not find_spec(name)] == []


def test_a_cluster_needs_no_server(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    with fork_server():
        assert not servers(psutil.Process())


def test_a_run_goes_on_without_a_server_that_has_nowhere_to_listen(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/proc/absent")
    with fork_server():
        assert fork_request.SOCKET_VARIABLE not in os.environ


def test_only_a_worker_that_needs_no_more_than_variables_is_forked():
    from ray._private.runtime_env.context import RuntimeEnvContext

    def of(**context):
        own = f"--serialized-runtime-env-context={RuntimeEnvContext(**context).serialize()}"
        return parse_worker_command(["worker.py", "--port=1", "--language=PYTHON", own])

    variables = {"A": json.dumps({"b": "c d"})}
    assert of(env_vars=variables) == (["worker.py", "--port=1"], variables)
    assert of(py_executable="uv run") is of(command_prefix=["cd", "there", "&&"]) is None
