"""The nodes of the cluster that the driver has joined: those that are up, and those to come."""

import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from keblm_ray.data.tasks import in_tasks
from keblm_ray.errors import InputError
from keblm_ray.storage import Location
from keblm_ray.train.autoscaler import Config, Resources, find_config, most_workers

HEAD = "node:__internal_head__"
SECONDS_A_REQUEST_LASTS = 60


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: int

    @classmethod
    def of(cls, resources: Resources) -> Self:
        return cls(resources.get("CPU", 0), int(resources.get("GPU", 0)))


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

    def look(self) -> list[Node]:
        """The nodes that are up. A new one must reach the files that `require` named."""
        live, self.nodes_lost = _nodes()
        for id in live.keys() - self._checked if self._paths else ():
            there = NodeAffinitySchedulingStrategy(id, soft=False)
            probe = ray.remote(num_cpus=0, scheduling_strategy=there)(_first_missing)
            with suppress(ray.exceptions.RayError):  # It has gone, or is asked at the next look.
                self._refuse(ray.get(probe.remote(self._paths)))
                self._checked.add(id)
        return list(map(Node.of, live.values()))

    def free_gpus(self) -> int:
        return int(ray.available_resources().get("GPU", 0))

    def require(self, files: Mapping[str, Location]) -> None:
        """Refuse a local file, by its key, that the other nodes do not see at the same path."""
        self._paths = {key: file.path for key, file in files.items() if file.is_local}
        if not any(node.cpus for node in self.look()) and self._paths and self.autoscales:
            self._refuse(*in_tasks([partial(_first_missing, self._paths)]))

    def ask_for(self, bundles: list[Resources]) -> None:
        """Keep the autoscaler aware of workers that have no room yet.

        Ray Data and Ray Train overwrite a plain `request_resources` through this coordinator, in
        which a request also expires once its driver is dead.
        """
        from ray.data._internal.cluster_autoscaler import DefaultAutoscalingCoordinator

        is_due = bundles and time.monotonic() - self._asked_at > SECONDS_A_REQUEST_LASTS / 3
        if self.autoscales and (is_due or len(bundles) != self._asked):
            coordinator = DefaultAutoscalingCoordinator(self._requester)
            coordinator.request_resources(bundles, SECONDS_A_REQUEST_LASTS)
            self._asked, self._asked_at = len(bundles), time.monotonic()

    @cached_property
    def _config(self) -> Config | None:
        if self.is_private:
            return None
        on_head = ray.remote(num_cpus=0, resources={HEAD: 0.001})(find_config)
        return ray.get(on_head.remote(ray.get_runtime_context().get_session_name()))

    def _refuse(self, key: str | None) -> None:
        if key:
            raise InputError(
                f"{key}: another node of the cluster does not see {self._paths[key]}. Use a URI, "
                "such as s3://bucket/folder, or a folder that all nodes mount."
            )


def _nodes() -> tuple[dict[str, Resources], int]:
    """Those that are up, by id, and how many have gone."""
    nodes = ray.nodes()
    live = {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}
    return live, len(nodes) - len(live)


def _first_missing(paths: dict[str, str]) -> str | None:
    return next((key for key, path in paths.items() if not Path(path).exists()), None)
