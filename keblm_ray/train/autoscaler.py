"""What a cluster's autoscaler may add. Ray 2.61 does not tell a job, so we read its settings."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import yaml

Config = dict[str, Any]
Resources = dict[str, float]


def find_config(session: str) -> Config | None:
    """On the head: the file that this cluster's autoscaler was started with, or KubeRay's own."""
    for process in psutil.process_iter(["cmdline"]):
        flags = dict(word.split("=", 1) for word in process.info["cmdline"] or () if "=" in word)
        if "--autoscaling-config" in flags and session in flags.get("--logs-dir", ""):
            file = Path(process.cwd()) / Path(flags["--autoscaling-config"]).expanduser()
            return yaml.safe_load(file.read_bytes())
    if {"RAY_CLUSTER_NAME", "RAY_CLUSTER_NAMESPACE"} <= os.environ.keys():
        return _kuberay_config(os.environ["RAY_CLUSTER_NAME"], os.environ["RAY_CLUSTER_NAMESPACE"])
    return None


def _kuberay_config(name: str, namespace: str) -> Config | None:
    from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

    try:
        return AutoscalingConfigProducer(name, namespace)()
    except OSError:  # KubeRay lets the head read its RayCluster only if that autoscales.
        return None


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
