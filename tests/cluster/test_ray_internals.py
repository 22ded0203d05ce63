"""Each private detail of Ray that we use, on a private Ray. These fail if Ray changes one."""

import inspect
import json
import os
import subprocess
import sys
import threading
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
from ray.autoscaler._private.kuberay import node_provider
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.dashboard.modules.usage_stats import usage_stats_head
from ray.experimental.internal_kv import _internal_kv_get

from keblm_ray.cluster import ray_internals
from keblm_ray.cluster.allotment import Allotment
from keblm_ray.cluster.capacity import Group
from keblm_ray.cluster.connection import connected
from keblm_ray.cluster.fan_out import fan_out
from keblm_ray.cluster.group import WorkerLostError, WorkersUnavailableError, run_group
from keblm_ray.cluster.nodes import most_workers
from tests.cluster.machines import ROOT, until

ONE_WORKER = Group(1, {"CPU": 0.25}, 1)


@pytest.fixture(scope="module")
def private_ray(tmp_path_factory):
    too_long_for_a_socket = tmp_path_factory.mktemp("x" * 100)
    with patch.dict(os.environ, RAY_TMPDIR=str(too_long_for_a_socket)), connected():
        assert list(too_long_for_a_socket.glob("ray/session_*/logs"))
        yield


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
        with ray_internals.kept_to_this_machine(tmp_path):
            report()
    assert search.call_count == 1


def test_kuberay_describes_its_cluster(monkeypatch):
    spec = yaml.safe_load((ROOT / "cluster/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    monkeypatch.setenv("RAY_CLUSTER_NAME", "keblm")
    monkeypatch.setenv("RAY_CLUSTER_NAMESPACE", "default")
    with patch.object(node_provider, "KubernetesHttpApiClient") as client:
        metadata = {"name": "keblm", "namespace": "default"}
        client.return_value.get.return_value = {"metadata": metadata, "spec": spec}
        config = ray_internals.autoscaler_config("no such session")
    assert sum(node.get("GPU", 0) for node in most_workers(config)) == 8


def test_the_autoscalers_settings_are_found_by_the_command_line_that_ray_gives_it(tmp_path):
    (tmp_path / "scaling.yaml").write_text("max_workers: 7")
    with patch.object(ray._private.services, "start_ray_process") as start:
        ray._private.services.start_monitor(
            "127.0.0.1:1", str(tmp_path / "session_x/logs"), autoscaling_config="scaling.yaml"
        )
    flags = [word for word in start.call_args.args[0] if word.startswith("--")]
    command = [sys.executable, "-c", "input()", *flags]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE) as monitor:
        assert ray_internals.autoscaler_config("session_x") == {"max_workers": 7}
        assert ray_internals.autoscaler_config("session_y") is None
        monitor.communicate(b"\n")


@pytest.mark.slow
@pytest.mark.usefixtures("private_ray")
class TestOnRay:
    def test_it_stays_on_the_loopback_address_and_counts_the_cores_as_we_do(self):
        [node] = ray.nodes()
        assert node["NodeManagerAddress"] == "127.0.0.1"
        assert fan_out([ray.util.get_node_ip_address]) == ["127.0.0.1"]
        assert node["Resources"]["CPU"] == max(2, Allotment.here().cpus)
        assert ray_internals.HEAD in node["Resources"]

    def test_it_keeps_idle_processes_and_collects_no_metrics(self):
        """By itself, Ray ends a process beyond one for each CPU after a second of idleness."""

        def pid():
            time.sleep(3)
            return os.getpid()

        crowd = int(ray.cluster_resources()["CPU"]) + 2
        pids = set(fan_out([pid] * crowd, num_cpus=0))
        time.sleep(4)
        assert len(pids) == crowd
        assert all(map(psutil.pid_exists, pids))
        logs = Path(ray._private.worker.global_worker.node.get_logs_dir_path())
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
        stage = project.stage("relations")
        with ThreadPoolExecutor(1) as pool:
            group = pool.submit(run_group, stage, 0, 10**5, ONE_WORKER, is_private=True)
            try:
                until(lambda: group.done() or stage.progress_file.exists())
                running = actors()
                if fault == "kill":
                    psutil.Process(running["RayTrainWorker"]).kill()
                    assert isinstance(group.exception(120), WorkerLostError)
                else:
                    ray_internals.abort_group(threading.current_thread())  # It has no group.
                    assert not wait([group], timeout=3).done
                    ray_internals.abort_group(*pool._threads)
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
        unplaceable = Group(1, {"CPU": 0.25, "absent": 1}, 1)
        with pytest.raises(WorkersUnavailableError):
            run_group(project.stage("relations"), 0, 1, unplaceable, is_private=True)

    def test_a_fan_out_keeps_to_its_limit(self):
        def job(number, shared):
            start = time.time()
            time.sleep(0.3 / number)
            return number * shared, start, time.time()

        results = fan_out([partial(job, n) for n in (1, 2, 3)], 10, at_once=1)
        assert [value for value, *_ in results] == [10, 20, 30]
        times = [each for _, *own in results for each in own]
        assert times == sorted(times)

    def test_a_fan_out_gives_results_in_order_whichever_ends_first(self, tmp_path):
        def last():
            while not (tmp_path / "1").exists():
                time.sleep(0.05)
            return "last"

        def note(index, failure):
            (tmp_path / str(index)).touch()

        assert fan_out([last, lambda: "first"], on_end=note, num_cpus=0) == ["last", "first"]

    def test_a_failure_ends_a_fan_out_unless_someone_listens(self):
        jobs, ended = [partial(int, "x"), os.getpid], {}
        with pytest.raises(ValueError, match="invalid literal"):
            fan_out(jobs)
        assert len(fan_out(jobs, on_end=ended.__setitem__)) == 1
        assert (type(ended[0]), ended[1]) == (ValueError, None)


@pytest.mark.slow
@pytest.mark.usefixtures("private_ray")
def test_workers_have_the_priority_of_their_driver():
    assert fan_out([partial(os.nice, 0)]) == [os.nice(0)]
