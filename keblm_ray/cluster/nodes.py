"""Counts the cluster's present and possible nodes, asks for more, and runs checks on them."""

import logging
import math
import os
import time
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar

import ray
import yaml

from keblm_ray.cluster.parallel import run_parallel
from keblm_ray.cluster.ray_internals import HEAD_RESOURCE, kuberay_config, request_resources
from keblm_ray.errors import InputError, StageError, last_line
from keblm_ray.store import Location, check_lease

log = logging.getLogger(__name__)

SECONDS_A_REQUEST_LASTS = 60
MINUTES_TO_LAUNCH = 20
CONFIG_VARIABLE = "KEBLM_AUTOSCALING_CONFIG"
"""For a head that is started by hand, this names the file of its `--autoscaling-config`."""
Result = TypeVar("Result")
AutoscalerConfig = dict[str, Any]
Resources = dict[str, float]


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: int

    @classmethod
    def of(cls, resources: Resources) -> Self:
        return cls(resources.get("CPU", 0), int(resources.get("GPU", 0)))

    @property
    def resources(self) -> Resources:
        return {name: n for name, n in (("CPU", self.cpus), ("GPU", self.gpus)) if n}

    def __str__(self) -> str:
        return " and ".join(f"{amount:g} {name}" for name, amount in self.resources.items())


class Cluster:
    """Gives the driver its view of the Ray cluster to which it is connected."""

    def __init__(self, is_private: bool) -> None:
        self.is_private = is_private
        """This is true if this process started the cluster, on this machine alone."""
        self.nodes_lost = 0
        self._shared_paths: dict[str, str] = {}
        self._checked_ids = {ray.get_runtime_context().get_node_id()}
        self._requester, self._requested, self._requested_at = f"keblm-{uuid.uuid4().hex}", 0, 0.0

    @property
    def autoscales(self) -> bool:
        return self._autoscaler_config is not None

    def max_nodes(self) -> list[Node]:
        """Returns the nodes that there are once an autoscaler has added all that it may."""
        live = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if self._autoscaler_config is None:
            return list(map(Node.of, live))
        heads = [resources for resources in live if HEAD_RESOURCE in resources]
        return list(map(Node.of, heads + max_worker_nodes(self._autoscaler_config)))

    def live_nodes(self) -> list[Node]:
        """Returns the nodes that are up, and refuses a new one that lacks a required file."""
        nodes = ray.nodes()
        live = {node["NodeID"]: Node.of(node["Resources"]) for node in nodes if node["Alive"]}
        self.nodes_lost = len(nodes) - len(live)
        for node_id in live.keys() - self._checked_ids if self._shared_paths else ():
            # The node has gone, or is asked next time.
            with suppress(ray.exceptions.RayError, OSError, StageError):
                self._check_shared_paths(node_ids=[node_id], num_cpus=0)
                self._checked_ids.add(node_id)
        return list(live.values())

    def memory_of_largest_node(self) -> float:
        """Returns the bytes that the live node with the most CPUs was given, if one has CPUs.

        In a container or a Slurm job, that is its share of the host.
        """
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        largest = max(nodes, key=lambda resources: resources.get("CPU", 0))
        if not largest.get("CPU"):
            return math.inf
        return largest["memory"] + largest["object_store_memory"]

    def free_gpus(self) -> int:
        return int(ray.available_resources().get("GPU", 0))

    def require_shared(self, files: Mapping[str, Location]) -> None:
        """Refuses a local file, by its key, that the other nodes do not see at the same path."""
        self._shared_paths = {key: file.path for key, file in files.items() if file.is_local}
        has_cpus = any(node.cpus for node in self.live_nodes())
        if not has_cpus and self._shared_paths and self.autoscales:
            self._check_shared_paths()  # This task's CPU makes the autoscaler launch a node.

    def request_workers(self, bundles: list[Resources]) -> None:
        """Keeps the autoscaler aware of resources that no task or group has asked for yet."""
        is_due = bundles and time.monotonic() - self._requested_at > SECONDS_A_REQUEST_LASTS / 3
        if self.autoscales and (is_due or len(bundles) != self._requested):
            request_resources(self._requester, bundles, SECONDS_A_REQUEST_LASTS)
            self._requested, self._requested_at = len(bundles), time.monotonic()

    def model_task_options(self, models: int, use_gpu: bool = True) -> dict[str, Any]:
        """Returns the options with which `run_parallel` runs this many models at one time.

        Each model gets a GPU, or else its share of the cores.
        """
        nodes, options = self.max_nodes(), {"max_concurrent": models, "max_retries": 3}
        if use_gpu and any(node.gpus for node in nodes):
            return options | {"num_gpus": 1, "num_cpus": 0, "torch_threads": 1}
        cpus = [node.cpus for node in nodes]
        threads = max(1, int(min(sum(cpus) / models, max(cpus))))
        return options | {"num_cpus": threads, "torch_threads": threads}

    @cached_property
    def _autoscaler_config(self) -> AutoscalerConfig | None:
        if self.is_private:
            return None
        read = partial(read_autoscaler_config, os.environ.get(CONFIG_VARIABLE))
        [config] = run_parallel([read], num_cpus=0, resources={HEAD_RESOURCE: 0.001})
        if config is None:
            log.info(
                "Only the nodes that are up are counted. If the cluster has an autoscaler, set "
                f"{CONFIG_VARIABLE} to the path of its settings on the head."
            )
        return config

    def _check_shared_paths(self, **options: Any) -> None:
        [key] = run_parallel([partial(_first_missing, self._shared_paths)], **options)
        if key:
            raise InputError(
                f"{key}: another node of the cluster does not see {self._shared_paths[key]}. "
                "Use a URI, such as s3://bucket/folder, or a folder that all nodes mount."
            )


def _first_missing(paths: dict[str, str]) -> str | None:
    return next((key for key, path in paths.items() if not Path(path).exists()), None)


def read_autoscaler_config(path: str | None = None) -> AutoscalerConfig | None:
    """Returns the autoscaler's settings, or None if there are none. Call it on the head.

    In Ray 2.61 neither version of the autoscaler tells a job its node types or their limits: the
    GCS has a `ClusterConfig` for that, but nothing fills it. So we read what the autoscaler reads.
    """
    if path := path or os.environ.get(CONFIG_VARIABLE):
        if config := _config_in(path):
            return config
        raise InputError(f"{CONFIG_VARIABLE}: the head has no autoscaler's settings at {path}.")
    return kuberay_config() or _config_in("~/ray_bootstrap_config.yaml")  # `ray up` puts it there.


def _config_in(path: str) -> AutoscalerConfig | None:
    with suppress(OSError, yaml.YAMLError):
        config = yaml.safe_load(Path(path).expanduser().read_bytes())
        if isinstance(config, dict) and "available_node_types" in config:
            return config
    return None


def max_worker_nodes(config: AutoscalerConfig) -> list[Resources]:
    """Returns the nodes beside the head if the autoscaler adds all that it may, GPUs first."""
    limit, types = config.get("max_workers", 2), config["available_node_types"]
    resources = {name: settings.get("resources", {}) for name, settings in types.items()}
    counts = Counter({name: settings.get("min_workers", 0) for name, settings in types.items()})

    def add(name: str, nodes: int) -> None:
        most = types[name].get("max_workers", 0 if name == config["head_node_type"] else limit)
        counts[name] += max(0, min(nodes, most - counts[name], limit - counts.total()))

    by_gpus = sorted(types, key=lambda name: -resources[name].get("GPU", 0))
    for name in by_gpus:  # Ray Data needs one node with CPUs.
        added = [config["head_node_type"], *counts.elements()]
        if resources[name].get("CPU") and not any(resources[other].get("CPU") for other in added):
            add(name, 1)
    for name in by_gpus:
        add(name, limit)
    return [resources[name] for name in counts.elements()]


def launch_node_types(cluster: Cluster, nodes: Sequence[Node]) -> None:
    """Has the autoscaler launch one node of each type among these, and waits for them."""
    types = [node for node in dict.fromkeys(nodes) if node.resources]
    deadline, logged = time.monotonic() + 60 * MINUTES_TO_LAUNCH, None
    try:
        while cluster.autoscales and (missing := missing_node_types(types, cluster.live_nodes())):
            wanted = " and ".join(f"a node with {node}" for node in missing)
            if time.monotonic() > deadline:
                raise StageError(
                    f"The autoscaler has not launched {wanted} in {MINUTES_TO_LAUNCH} minutes. "
                    "`ray status` on the head says why."
                )
            if wanted != logged:
                log.info(f"Waiting for {wanted}.")
                logged = wanted
            cluster.request_workers([node.resources for node in types])
            check_lease()
            time.sleep(1)
    finally:
        cluster.request_workers([])


def missing_node_types(types: Sequence[Node], live: Sequence[Node]) -> list[Node]:
    """Returns the types that no live node stands for. A node may be larger than its type."""
    missing, unused = [], sorted(live, key=lambda node: (node.gpus, node.cpus))
    for wanted in sorted(types, key=lambda node: (node.gpus, node.cpus), reverse=True):
        if fits := [n for n in unused if n.cpus >= wanted.cpus and n.gpus >= wanted.gpus]:
            unused.remove(fits[0])
        else:
            missing.append(wanted)
    return missing


def check_each_node(check: Callable[[str], Result]) -> dict[str, Result]:
    """Calls `check(node_id)` on each node that takes work. Returns the results by node name."""
    names = {}
    for node in ray.nodes():
        node_id, size = node["NodeID"], Node.of(node["Resources"])
        if node["Alive"] and size.resources:
            names[node_id] = f"node {node_id[:6]} ({node['NodeManagerAddress']}, {size})"
    calls = [partial(check, node_id) for node_id in names]
    try:
        results = run_parallel(calls, node_ids=list(names), num_cpus=0)
    except Exception as error:
        raise StageError(f"A node could not be checked: {last_line(error)}") from None
    return dict(zip(names.values(), results, strict=True))
