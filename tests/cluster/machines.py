"""A real head, real raylets and an S3 server, all on the loopback address."""

import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import requests
import yaml

from keblm_ray.cluster.nodes import CONFIG_VARIABLE

ROOT = Path(__file__).parents[2]
RAY = str(Path(sys.executable).with_name("ray"))


def until(condition, seconds=400, unless=lambda: None):
    """`unless` may raise, to end the wait."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        unless()
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.3)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Store:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        command = [sys.executable, "-m", "tests.cluster.s3", str(self.port), str(folder)]
        self.process = subprocess.Popen(command, cwd=ROOT, env=os.environ | self.environment)
        until(lambda: listens(self.port))
        requests.put(f"http://127.0.0.1:{self.port}/bucket", timeout=60).raise_for_status()

    @contextmanager
    def set_to(self, rule, pattern):
        """One of the rules in `s3.py`. Gives a function that lists the paths that it has hit."""
        hits = self.folder / f"{rule}.hits"
        hits.write_text("")
        (self.folder / rule).write_text(pattern)
        try:
            yield lambda: hits.read_text().splitlines()
        finally:
            (self.folder / rule).unlink()

    def with_the_shipped_policy(self):
        policy = (ROOT / "cluster/iam/aws-node.json").read_text()
        return self.set_to("policy", policy.replace("YOUR_BUCKET", "bucket"))


class Cluster:
    def __init__(self, folder, store, autoscaling):
        self.folder, self.token = folder, secrets.token_hex(16)
        self._known = set()
        port, self.dashboard = free_port(), free_port()
        self.address = f"127.0.0.1:{port}"
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks which cloud this is.
        self.environment = os.environ | store.environment
        self.environment |= {
            "HOME": str(folder),
            "PATH": f"{Path(RAY).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": f"{Path(__file__).with_name('site')}{os.pathsep}{ROOT}",
            "GLOO_SOCKET_IFNAME": "lo",
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{self.dashboard}",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAY_enable_metrics_collection": "0",
            "RAY_worker_niceness": "0",  # On two cores, the rest of the cluster would starve them.
        }
        del self.environment["DS_ACCELERATOR"]
        flags = [f"--port={port}", f"--dashboard-port={self.dashboard}", "--num-cpus=0"]
        flags += ["--num-gpus=0", "--object-store-memory=200000000", f"--temp-dir={folder}"]
        flags += ["--dashboard-agent-listen-port=0", f"--ray-client-server-port={free_port()}"]
        if autoscaling:
            config = yaml.safe_load((ROOT / "cluster/local.yaml").read_text())
            config["provider"]["gcs_address"] = self.address
            (folder / "local.yaml").write_text(yaml.safe_dump(config))
            flags.append(f"--autoscaling-config={folder / 'local.yaml'}")
            self.environment |= {
                "RAY_FAKE_CLUSTER": "1",
                CONFIG_VARIABLE: str(folder / "local.yaml"),
            }
        self.start(RAY, "start", "--head", "--block", "--node-ip-address=127.0.0.1", *flags)

    def start(self, *command, log=None):
        with (log or self.folder / "cluster.log").open("ab") as file:
            process = psutil.Popen(
                command, env=self.environment, cwd=ROOT, stdout=file, stderr=file
            )
        self._known.add(process)
        return process

    def wait(self):
        until(lambda: listens(self.dashboard) and self.nodes(), 200)

    def add_node(self, cpus=0, gpus=0, prefix=()):
        before = len(self.nodes())
        raylet = [sys.executable, "-m", "tests.cluster.raylet", self.address, str(cpus), str(gpus)]
        self.start(*prefix, *raylet)
        until(lambda: len(self.nodes()) > before)

    def remove_node_of(self, pid):
        """Without warning, as a spot machine goes."""
        raylet = next(p for p in psutil.Process(pid).parents() if p.name() == "raylet")
        kill([raylet, *raylet.children(recursive=True)])

    def ask(self, path):
        headers = {"Authorization": f"Bearer {self.token}"}
        try:
            answer = requests.get(f"http://127.0.0.1:{self.dashboard}/{path}", headers=headers)
        except requests.ConnectionError:  # A cluster that has just started may reset it.
            return None
        return answer.json() if answer.ok else None

    def alive(self, kind):
        rows = until(lambda: self.ask(f"api/v0/{kind}?limit=9999"))["data"]["result"]["result"]
        return [row for row in rows if row["state"] not in ("DEAD", "REMOVED")]

    def nodes(self):
        return self.alive("nodes")

    def gpus(self):
        return sum(node["resources_total"].get("GPU", 0) for node in self.nodes())

    def training(self):
        """What a driver has started and Ray still has, beside Ray's own lasting actors."""
        ours = ("TrainController", "RayTrainWorker", "SplitCoordinator", "PlacementGroupCleaner")
        actors = [actor for actor in self.alive("actors") if actor["class_name"] in ours]
        return actors + self.alive("placement_groups")

    def processes(self):
        """Those that we started, and their descendants, also once these are orphans."""
        for process in [each for each in self._known if is_running(each)]:
            with suppress(psutil.NoSuchProcess):
                self._known.update(process.children(recursive=True))
        return [each for each in self._known if is_running(each)]

    def stop(self):
        while running := self.processes():
            kill(running)
            time.sleep(0.2)
