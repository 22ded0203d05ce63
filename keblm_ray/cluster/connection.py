"""Joins the cluster that `RAY_ADDRESS` names, or starts a private Ray on this machine."""

import logging
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir
from typing import Self

import ray
import torch

from keblm_ray.cluster import ray_internals
from keblm_ray.cluster.cleanup import private_folder, process_group
from keblm_ray.cluster.nodes import Cluster, Node
from keblm_ray.cluster.signals import exiting_on_signals, keeping_handlers
from keblm_ray.cluster.startup import cluster_address, temporary_environment
from keblm_ray.errors import InputError
from keblm_ray.model.device import NVIDIA_DRIVER, why_no_gpu

log = logging.getLogger(__name__)

OBJECT_STORE_SHARE = 0.3
"""The object store gets this share of the memory, as it does by Ray's default."""
MAX_TEMPORARY_PATH = 35
"""Ray adds up to 68 characters for its sockets, whose paths may have only 103."""
LOG_LINES_KEPT = 30
"""After a failure, this many lines of each of Ray's error logs go into ours."""


@contextmanager
def connected() -> Iterator[Cluster]:
    """Connects to Ray. A connection that the caller has already made is used, and left open."""
    with ExitStack() as stack:
        variables = ray_internals.WITHOUT_PREEMPTION_WATCHER | ray_internals.LIMITED_OOM_RETRIES
        stack.enter_context(temporary_environment(variables))
        stack.enter_context(exiting_on_signals())
        is_private = False
        if not ray.is_initialized():
            address = cluster_address() or "local"
            is_private = address == "local"
            with keeping_handlers():  # Ray sets its own for SIGTERM.
                stack.enter_context(_private_ray() if is_private else _join(address))
        yield Cluster(is_private)


@dataclass(frozen=True)
class LocalResources:
    """Holds the part of this machine that we were given. Left alone, Ray would take all of it."""

    cpus: int
    memory: int | None
    """The limit is in bytes, or None where Ray finds it itself, as it does in a container."""
    gpus: int | None
    """None stands for those that `CUDA_VISIBLE_DEVICES` shows."""

    @classmethod
    def detect(cls) -> Self:
        """Also reads Slurm's variables, since not every site enforces a job's share."""
        cpus = usable_cores()
        if "SLURM_JOB_ID" not in os.environ:
            return cls(cpus, None, _usable_gpus())
        job_cpus = _slurm("CPUS_ON_NODE") or cpus
        megabytes = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * job_cpus
        gpus = None if "CUDA_VISIBLE_DEVICES" in os.environ else _slurm("GPUS_ON_NODE")
        if gpus != 0 and _usable_gpus() == 0:
            gpus = 0
        elif gpus == 0 and NVIDIA_DRIVER.exists():
            log.warning("Slurm gave this job no GPU. If some are yours, set CUDA_VISIBLE_DEVICES.")
        return cls(min(cpus, job_cpus), megabytes << 20 or None, gpus)

    def as_node(self) -> Node:
        """Returns the one node that a private Ray would have."""
        # One CPU is kept for Ray Data, so a single core must count as two.
        return Node(
            max(2, self.cpus), torch.cuda.device_count() if self.gpus is None else self.gpus
        )

    def as_ray_options(self) -> dict[str, int | None]:
        options = {"num_cpus": int(self.as_node().cpus), "num_gpus": self.gpus}
        if self.memory:
            shared = shutil.disk_usage("/dev/shm").free  # Ray refuses a larger object store.
            objects = int(min(OBJECT_STORE_SHARE * self.memory, max(0.9 * shared, 2**30)))
            options |= {"object_store_memory": objects, "_memory": self.memory - objects}
        return options


def _usable_gpus() -> int | None:
    """Returns 0 if torch cannot use the GPUs, with which a stage would train on one CPU thread."""
    if reason := why_no_gpu():
        log.warning(f"Only the CPU is used, since {reason}.")
        return 0
    return None


def _slurm(name: str) -> int:
    return int(os.environ.get(f"SLURM_{name}", 0))


def _join(address: str) -> AbstractContextManager[object]:
    try:
        return ray.init(address)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"RAY_ADDRESS is {address}, but Ray cannot join it: {error}") from None


@contextmanager
def _private_ray() -> Iterator[None]:
    """Starts a Ray that stays on the loopback address, contacts nothing, and leaves nothing."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    env = {
        "env_vars": {"HOME": str(Path.home())},  # Tasks and workers get the real one back.
        "worker_process_setup_hook": "keblm_ray.cluster.startup.collect_garbage_rarely",
    }
    options = LocalResources.detect().as_ray_options()
    with (
        private_folder() as home,
        _ray_folder() as folder,
        _logging_errors(folder),
        process_group() as group,
        temporary_environment(variables | ray_internals.PRIVATE_RAY | {"RAY_TMPDIR": str(folder)}),
        ray_internals.without_outside_contact(home),
        ray_internals.with_a_token_of_its_own(),
        ray_internals.with_processes_in(group),
        ray_internals.with_forked_workers(),
    ):
        with (
            temporary_environment({"HOME": str(home), "TMPDIR": str(home)}),
            ray_internals.without_dashboard_or_autoscaler(),
        ):
            context = ray.init("local", include_dashboard=False, runtime_env=env, **options)
        with context:
            yield


@contextmanager
def _ray_folder() -> Iterator[Path]:
    """Yields a short path to a private folder on the user's temporary disk.

    Ray opens its own folders to every user, and its logs and spilled objects may hold any text.
    """
    # `gettempdir` may name the command's own private folder, whose path is longer.
    chosen = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR")
    parent = Path(chosen or gettempdir()).absolute()
    parent.mkdir(parents=True, exist_ok=True)
    with private_folder(parent) as folder:
        if len(os.fsencode(folder)) <= MAX_TEMPORARY_PATH:
            yield folder
            return
        with private_folder("/tmp") as short:
            (short / "t").symlink_to(folder)
            yield short / "t"


@contextmanager
def _logging_errors(folder: Path) -> Iterator[None]:
    """After a failure, copies the ends of Ray's error logs into our log, as its folder goes."""
    try:
        yield
    except InputError:
        raise
    except Exception:
        for name, lines in ray_internals.error_logs(folder, LOG_LINES_KEPT).items():
            log.debug("Ray's %s ends with:\n%s", name, "".join(lines))
        raise


def usable_cores() -> int:
    cpus = ray_internals.count_cpus()
    # macOS lacks the call.
    return min(cpus, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cpus
