"""Each private detail of Ray that we use, on a private Ray. These fail if Ray changes one."""

import inspect
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import ray
import yaml
from ray._common.usage import usage_lib
from ray.autoscaler._private import commands
from ray.autoscaler._private.kuberay import node_provider
from ray.autoscaler._private.util import prepare_config
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.dashboard.modules.usage_stats import usage_stats_head
from ray.experimental.internal_kv import _internal_kv_get

from keblm_ray.cluster import ray_internals
from keblm_ray.cluster.capacity import WorkerGroup
from keblm_ray.cluster.connection import LocalResources, connected
from keblm_ray.cluster.group import WorkerLostError, WorkersUnavailableError, run_group
from keblm_ray.cluster.nodes import check_each_node, max_worker_nodes, read_autoscaler_config
from keblm_ray.cluster.parallel import run_parallel
from keblm_ray.errors import InputError, StageError
from keblm_ray.store import Location
from keblm_ray.store.lease import hold_lease
from tests.cluster.machines import ROOT, until

ONE_WORKER = WorkerGroup(1, {"CPU": 0.25}, 1)


@pytest.fixture(scope="module")
def private_ray(tmp_path_factory):
    too_long_for_a_socket = tmp_path_factory.mktemp("x" * 100)
    with (
        patch.dict(os.environ, RAY_TMPDIR=str(too_long_for_a_socket)),
        patch("keblm_ray.cluster.connection._usable_gpus", return_value=1),
        connected(),
    ):
        assert list(too_long_for_a_socket.glob("keblm-*/ray/session_*/logs"))
        yield
    assert not list(too_long_for_a_socket.iterdir())


def actors():
    """The pid of each that is alive, by its class."""
    alive = (each for each in ray._private.state.actors().values() if each["State"] == "ALIVE")
    return {each["ActorClassName"]: each["Pid"] for each in alive}


def test_a_bootstrap_file_stops_the_search_for_a_cloud(tmp_path):
    """The search itself is replaced, so that nothing is contacted."""
    assert "~/ray_bootstrap_config.yaml" in inspect.getsource(usage_stats_head)
    report = partial(usage_lib.get_cluster_config_to_report, tmp_path / "ray_bootstrap_config.yaml")
    with patch.object(usage_lib, "get_cloud_from_metadata_requests", return_value="") as search:
        report()
        with ray_internals.without_outside_contact(tmp_path):
            report()
    assert search.call_count == 1


def test_only_problems_are_kept_of_the_logs(tmp_path):
    (logs := tmp_path / "ray/session_latest/logs").mkdir(parents=True)
    lines = [f"[2030-01-01 00:00:00,000 {level} 7 7] (raylet) main.cc:1: x\n" for level in "WIEDC"]
    (logs / "raylet.out").write_text("".join(lines))
    (logs / "worker-1.err").write_text(":job_id:01\n\n")
    (logs / "worker-2.err").write_text(":task_name:f\nSegmentation fault\n")
    (logs / "worker-2.out").write_text("printed\n")
    kept = {"raylet.out": lines[2::2], "worker-2.err": ["Segmentation fault\n"]}
    assert ray_internals.error_logs(tmp_path, 2) == kept


def test_kuberay_describes_its_cluster(monkeypatch):
    spec = yaml.safe_load((ROOT / "cluster/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    monkeypatch.setenv("RAY_CLUSTER_NAME", "keblm")
    monkeypatch.setenv("RAY_CLUSTER_NAMESPACE", "default")
    with patch.object(node_provider, "KubernetesHttpApiClient") as client:
        metadata = {"name": "keblm", "namespace": "default"}
        client.return_value.get.return_value = {"metadata": metadata, "spec": spec}
        config = read_autoscaler_config()
    assert sum(node.get("GPU", 0) for node in max_worker_nodes(config)) == 8


def test_the_autoscalers_settings_are_where_ray_up_puts_them_or_where_the_user_says(
    tmp_path, monkeypatch
):
    assert '{"~/ray_bootstrap_config.yaml": remote_config_file.name}' in inspect.getsource(commands)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read_autoscaler_config() is None
    (bootstrap := tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    assert read_autoscaler_config() is None
    aws = prepare_config(yaml.safe_load((ROOT / "cluster/aws.yaml").read_text()))
    bootstrap.write_text(json.dumps(aws))  # `ray up` writes JSON.
    assert read_autoscaler_config()["max_workers"] == 5

    monkeypatch.setenv("KEBLM_AUTOSCALING_CONFIG", str(ROOT / "cluster/local.yaml"))
    assert read_autoscaler_config()["max_workers"] == 3
    for wrong in (tmp_path / "absent.yaml", ROOT / "jobs/runtime-env.yaml"):
        with pytest.raises(InputError, match=f"KEBLM_AUTOSCALING_CONFIG: .* at {wrong}"):
            read_autoscaler_config(str(wrong))


@pytest.mark.slow
@pytest.mark.cluster
def test_a_task_that_the_memory_monitor_kills_is_not_retried_for_ever():
    program = """
import time
from keblm_ray.cluster.connection import connected
from keblm_ray.cluster.parallel import run_parallel
with connected():
    run_parallel([time.sleep], 60)
"""
    variables = os.environ | {"RAY_memory_usage_threshold": "0.01"}
    variables["RAY_task_oom_retry_delay_base_ms"] = "1"
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, timeout=600)
    assert b"StageError: A task was killed at every attempt" in done.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("private_ray")
class TestOnRay:
    def test_it_stays_on_the_loopback_address_and_counts_the_cores_as_we_do(self):
        [node] = ray.nodes()
        assert node["NodeManagerAddress"] == "127.0.0.1"
        assert run_parallel([ray.util.get_node_ip_address]) == ["127.0.0.1"]
        interfaces = [partial(os.getenv, f"{name}_SOCKET_IFNAME") for name in ("GLOO", "NCCL")]
        assert run_parallel(interfaces) in (["lo"] * 2, ["lo0"] * 2)
        assert node["Resources"]["CPU"] == max(2, LocalResources.detect().cpus)
        assert ray_internals.HEAD_RESOURCE in node["Resources"]

    def test_it_has_no_dashboard_no_autoscaler_and_a_minimal_agent(self):
        processes = ray._private.worker.global_worker.node.all_processes
        assert processes.keys() == {"gcs_server", "raylet", "log_monitor"}
        [raylet] = processes["raylet"]
        assert "--minimal" in " ".join(raylet.process.args)

    def test_it_keeps_idle_processes_and_collects_no_metrics(self, tmp_path):
        """By itself, Ray ends a process beyond one for each CPU after a second of idleness."""

        def pid():
            (tmp_path / str(os.getpid())).touch()
            deadline = time.monotonic() + 100
            while len(list(tmp_path.iterdir())) < crowd and time.monotonic() < deadline:
                time.sleep(0.1)
            return os.getpid()

        crowd = int(ray.cluster_resources()["CPU"]) + 2
        pids = set(run_parallel([pid] * crowd, num_cpus=0))
        time.sleep(4)
        assert len(pids) == crowd
        assert all(map(psutil.pid_exists, pids))
        logs = Path(ray._private.worker.global_worker.node.get_logs_dir_path())
        assert logs.is_relative_to(os.environ["RAY_TMPDIR"])
        assert "Disabled stats" in (logs / "raylet.out").read_text()

    def test_a_request_reaches_the_autoscaler(self):
        def requested():
            if is_autoscaler_v2():
                state = get_cluster_resource_state(ray._private.worker.global_worker.gcs_client)
                return str(state.cluster_resource_constraints)
            return str(json.loads(_internal_kv_get("autoscaler_resource_request") or "[]"))

        ray_internals.request_resources("test", [{"rare": 1}], seconds=30)
        until(lambda: "rare" in requested(), 30)

    @pytest.mark.parametrize("fault", ["abort", "kill"])
    def test_a_group_has_no_idle_helpers_and_leaves_nothing_after_a_fault(self, project, fault):
        stage, abort = project.stage("relations"), ray_internals.AbortSignal()
        with ThreadPoolExecutor(1) as pool:
            group = pool.submit(run_group, stage, 0, 10**5, ONE_WORKER, True, abort=abort)
            try:
                until(lambda: group.done() or stage.progress_file.exists())
                running = actors()
                if fault == "kill":
                    psutil.Process(running["RayTrainWorker"]).kill()
                    assert isinstance(group.exception(120), WorkerLostError)
                else:
                    ray_internals.AbortSignal().set()  # No group watches this one.
                    assert not wait([group], timeout=3).done
                    abort.set()
                    assert group.exception(120) is not None
            finally:
                stage.pause_file.write_bytes(b"")  # So that a failed test does not train on.
        own = {"TrainController", "SynchronizationActor", "RayTrainWorker", "SplitCoordinator"}
        # Ray Data's actors serve the whole cluster, and stay.
        lasting = {name for name in running if name.startswith("_") or name.endswith("Tracker")}
        assert running.keys() - lasting == own
        until(lambda: not own & actors().keys(), 60)

    def test_a_group_that_is_not_placed_in_time_is_told_apart(self, project, monkeypatch):
        monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "1")
        unplaceable = WorkerGroup(1, {"CPU": 0.25, "absent": 1}, 1)
        with pytest.raises(WorkersUnavailableError):
            run_group(project.stage("relations"), 0, 1, unplaceable, is_private=True)

    def test_a_group_is_aborted_even_while_it_waits_for_its_workers(self, project, monkeypatch):
        monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "200")
        unplaceable = WorkerGroup(1, {"CPU": 0.25, "absent": 1}, 1)
        stage, abort = project.stage("relations"), ray_internals.AbortSignal()

        def pending():
            return [x for x in ray.util.placement_group_table().values() if x["state"] == "PENDING"]

        with ThreadPoolExecutor(1) as pool:
            group = pool.submit(run_group, stage, 0, 1, unplaceable, True, abort=abort)
            until(pending, 120)
            abort.set()
            assert isinstance(group.exception(60), ray.exceptions.RayActorError)
        assert not pending()

    def test_tasks_keep_to_their_limit(self):
        def job(number, shared):
            start = time.time()
            time.sleep(0.3 / number)
            return number * shared, start, time.time()

        results = run_parallel([partial(job, n) for n in (1, 2, 3)], 10, max_concurrent=1)
        assert [value for value, *_ in results] == [10, 20, 30]
        times = [each for _, *own in results for each in own]
        assert times == sorted(times)

    def test_results_are_in_order_whichever_task_ends_first(self, tmp_path, caplog):
        def last():
            while not (tmp_path / "go").exists():
                time.sleep(0.05)
            return "last"

        caplog.set_level("INFO", "keblm_ray")
        with ThreadPoolExecutor(1) as pool:
            results = pool.submit(
                run_parallel, [last, lambda: "first"], labels=["a", "b"], num_cpus=0
            )
            try:
                until(lambda: "b: done. 1 of 2 are left." in caplog.messages, 120)
            finally:
                (tmp_path / "go").touch()
        assert results.result() == ["last", "first"]

    def test_a_failure_ends_the_wait_unless_the_calls_have_labels(self, tmp_path):
        calls = [partial(int, "x"), (tmp_path / "ran").touch]
        with pytest.raises(ValueError, match="invalid literal"):
            run_parallel(calls, max_concurrent=1)
        assert not (tmp_path / "ran").exists()
        with pytest.raises(StageError, match=r"a failed: ValueError: invalid .*\n1 failed in all"):
            run_parallel(calls, labels=["a", "b"], max_concurrent=1)
        assert (tmp_path / "ran").exists()

    def test_a_task_that_always_dies_ends_with_a_message(self):
        with pytest.raises(StageError, match="died at every attempt"):
            run_parallel([partial(os._exit, 1)], max_retries=0)

    def test_a_task_with_a_gpu_never_gets_the_process_of_another(self):
        assert len(set(run_parallel([os.getpid] * 3, max_concurrent=1, num_gpus=1))) == 3
        assert len(set(run_parallel([os.getpid] * 9, max_concurrent=1))) < 9

    def test_each_node_is_checked_with_its_id(self):
        def fail(node_id):
            raise ValueError("no such thing")

        def is_here(node_id):
            return node_id == ray.get_runtime_context().get_node_id()

        [(name, result)] = check_each_node(is_here).items()
        assert (name.partition(" (")[0], result) == (f"node {ray.nodes()[0]['NodeID'][:6]}", True)
        with pytest.raises(StageError, match="A node could not be checked: no such thing"):
            check_each_node(fail)

    def test_a_lost_lease_ends_the_wait_and_the_tasks(self, tmp_path):
        def take_over():
            (tmp_path / "pid").write_text(str(os.getpid()))
            for _ in range(600):
                shutil.rmtree(tmp_path / "drivers", ignore_errors=True)
                time.sleep(0.5)

        with pytest.raises(StageError, match="taken over"), hold_lease(Location.of(tmp_path)):
            run_parallel([take_over])
        until(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())), 30)


@pytest.mark.slow
@pytest.mark.usefixtures("private_ray")
def test_workers_have_the_priority_of_their_driver():
    assert run_parallel([partial(os.nice, 0)]) == [os.nice(0)]
