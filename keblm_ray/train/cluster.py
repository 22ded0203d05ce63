"""Joining the cluster that `RAY_ADDRESS` names, or starting a private Ray on this machine."""

import os
import secrets
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray.train.v2.api import data_parallel_trainer
from ray.train.v2.api.callback import RayTrainCallback

from keblm_ray.errors import InputError
from keblm_ray.train.nodes import Cluster

_TOKEN = secrets.token_hex(32)  # Ray reads its token once in a process.


@contextmanager
def connected() -> Iterator[Cluster]:
    """A connection that the caller has made is used, and left open."""
    address = "caller's" if ray.is_initialized() else os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        # It costs a process for each group, and reacts only to notices that we do not use.
        stack.enter_context(patch.dict(os.environ, RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0"))
        if not ray.is_initialized():
            on_sigterm = signal.getsignal(signal.SIGTERM)
            stack.enter_context(_private() if address == "local" else _joined(address))
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own there.
        yield Cluster(is_private=address == "local")


@contextmanager
def _joined(address: str) -> Iterator[None]:
    try:
        context = ray.init(address)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"RAY_ADDRESS is {address}, but Ray cannot join it: {error}") from None
    with context:
        yield


@contextmanager
def _private() -> Iterator[None]:
    """A Ray that stays on the loopback address and contacts nothing outside.

    Even with usage statistics off, Ray 2.61 finds its address with a socket towards 8.8.8.8, unless
    it is in its single-machine mode, and queries the clouds' metadata addresses, unless its home
    folder has a `ray_bootstrap_config.yaml`. Tasks and workers get the real home folder back.
    """
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_AUTH_TOKEN": _TOKEN,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    with (
        TemporaryDirectory(prefix="keblm-") as home,
        patch.dict(os.environ, environment),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Another process for each group, which fills the log with its failures to reach the
        # dashboard. It cleans up after a dead driver, and a private Ray dies with its driver.
        patch.object(data_parallel_trainer, "PlacementGroupCleanerCallback", RayTrainCallback),
    ):
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        runtime_env = {
            "env_vars": {"HOME": str(Path.home())},
            "worker_process_setup_hook": "keblm_ray.startup.collect_garbage_rarely",
        }
        with patch.dict(os.environ, HOME=home):
            context = ray.init(
                "local",
                # One CPU is kept for Ray Data, so a single core must count as two.
                num_cpus=2 if ray._private.utils.get_num_cpus() < 2 else None,
                include_dashboard=False,
                runtime_env=runtime_env,
                # A process that has imported torch is worth keeping between tasks.
                _system_config={"idle_worker_killing_time_threshold_ms": 600_000},
            )
        with context:
            yield
