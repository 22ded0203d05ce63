"""The nodes of the cluster that the driver has joined: those that are up, and those to come."""

import time
import uuid
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from keblm_ray.cluster.fan_out import fan_out
from keblm_ray.cluster.ray_internals import HEAD, autoscaler_config, request_resources
from keblm_ray.errors import InputError
from keblm_ray.store import Location

SECONDS_A_REQUEST_LASTS = 60
Config = dict[str, Any]
"""An autoscaler's settings. Ray does not tell a job what it may add, so we read them."""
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
    def __init__(self, is_private: bool) -> None:
        self.is_private = is_private
        """Whether this process started it, on this machine alone."""
        self.nodes_lost = 0
        self._paths: dict[str, str] = {}
        self._checked = {ray.get_runtime_context().get_node_id()}
        self._requester, self._asked, self._asked_at = f"keblm-{uuid.uuid4().hex}", 0, 0.0

    @property
    def autoscales(self) -> bool:
        return self._config is not None

    def largest(self) -> list[Node]:
        """The nodes that there are once an autoscaler has added all that it may."""
        live = list(_nodes()[0].values())
        if self._config is None:
            return list(map(Node.of, live))
        heads = [resources for resources in live if HEAD in resources]
        return list(map(Node.of, heads + most_workers(self._config)))

    def live_nodes(self) -> list[Node]:
        """The nodes that are up. A new one must reach the files that `require` named."""
        live, self.nodes_lost = _nodes()
        unchecked = live.keys() - self._checked if self._paths else set()
        for id in unchecked:
            there = NodeAffinitySchedulingStrategy(id, soft=False)
            probe = ray.remote(num_cpus=0, scheduling_strategy=there)(_first_missing)
            with suppress(ray.exceptions.RayError):  # It has gone, or is asked next time.
                self._refuse(ray.get(probe.remote(self._paths)))
                self._checked.add(id)
        return list(map(Node.of, live.values()))

    def free_gpus(self) -> int:
        return int(ray.available_resources().get("GPU", 0))

    def require(self, files: Mapping[str, Location]) -> None:
        """Refuse a local file, by its key, that the other nodes do not see at the same path."""
        self._paths = {key: file.path for key, file in files.items() if file.is_local}
        if not any(node.cpus for node in self.live_nodes()) and self._paths and self.autoscales:
            self._refuse(*fan_out([partial(_first_missing, self._paths)]))

    def ask_for(self, bundles: list[Resources]) -> None:
        """Keep the autoscaler aware of workers that have no slot yet."""
        is_due = bundles and time.monotonic() - self._asked_at > SECONDS_A_REQUEST_LASTS / 3
        if self.autoscales and (is_due or len(bundles) != self._asked):
            request_resources(self._requester, bundles, SECONDS_A_REQUEST_LASTS)
            self._asked, self._asked_at = len(bundles), time.monotonic()

    @cached_property
    def _config(self) -> Config | None:
        if self.is_private:
            return None
        on_head = ray.remote(num_cpus=0, resources={HEAD: 0.001})(autoscaler_config)
        return ray.get(on_head.remote(ray.get_runtime_context().get_session_name()))

    def _refuse(self, key: str | None) -> None:
        if key:
            raise InputError(
                f"{key}: another node of the cluster does not see {self._paths[key]}. Use a URI, "
                "such as s3://bucket/folder, or a folder that all nodes mount."
            )


def most_workers(config: Config) -> list[Resources]:
    """The nodes beside the head, if the autoscaler adds all that it may, GPUs first."""
    limit, types = config.get("max_workers", 2), config["available_node_types"]
    resources = {name: each.get("resources", {}) for name, each in types.items()}
    most = {
        name: each.get("max_workers", 0 if name == config["head_node_type"] else limit)
        for name, each in types.items()
    }
    counts = Counter({name: each.get("min_workers", 0) for name, each in types.items()})

    def add(name: str, nodes: int) -> None:
        counts[name] += max(0, min(nodes, most[name] - counts[name], limit - counts.total()))

    by_gpus = sorted(types, key=lambda name: -resources[name].get("GPU", 0))
    for name in by_gpus:  # Ray Data needs one node with CPUs.
        up = [config["head_node_type"], *counts.elements()]
        if resources[name].get("CPU") and not any(resources[each].get("CPU") for each in up):
            add(name, 1)
    for name in by_gpus:
        add(name, limit)
    return [resources[name] for name in counts.elements()]


def _nodes() -> tuple[dict[str, Resources], int]:
    """Those that are up, by id, and how many have gone."""
    nodes = ray.nodes()
    live = {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}
    return live, len(nodes) - len(live)


def _first_missing(paths: dict[str, str]) -> str | None:
    return next((key for key, path in paths.items() if not Path(path).exists()), None)
