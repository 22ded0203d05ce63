"""Wraps every private detail of Ray 2.61 that we use, where it has no public way that is as fast.

Most are tested in `tests/cluster/test_ray_internals.py`. Ray's larger parts are imported where they
are used, since small tasks import this module too.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import threading
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray._private import node, ray_constants, services, utils
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.experimental import internal_kv

from keblm_ray.cluster import fork_request
from keblm_ray.cluster.signals import blocking_signals
from keblm_ray.cluster.startup import temporary_environment

SECONDS_BETWEEN_ABORT_POLLS = 1
HEAD_RESOURCE = "node:__internal_head__"
"""Only the head node has this resource."""
WITHOUT_PREEMPTION_WATCHER = {"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}
"""The watcher costs a process for each group, and reacts only to notices that we do not use."""
LIMITED_OOM_RETRIES = {"RAY_task_oom_retries": "8"}
"""Whatever `max_retries` says, Ray would retry a task for ever if its memory monitor kills it."""
PRIVATE_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",  # At its default of 15, any other program starves the workers.
    # A process that has imported torch is worth keeping between tasks.
    "RAY_idle_worker_killing_time_threshold_ms": "600000",
    # Whatever wakes up holds up all of a worker's threads. Workers that Ray starts in advance lack
    # our environment and stay unused, only its dashboard reads the events of tasks, and it would
    # look for new logs ten times a second.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    # Workers stay in the group of `with_processes_in`, and SIGKILL need not wait for SIGTERM.
    "RAY_process_group_cleanup_enabled": "0",
    "RAY_kill_worker_timeout_milliseconds": "100",
}
_PROBLEM = re.compile(r"(?!\[\S+ \S+ [ID] |:\w+:|\s*$)")
"""Matches a line of a log, unless it only informs, names a worker's task, or is empty."""


@contextmanager
def _replacing(owner: object, name: str, value: object) -> Iterator[None]:
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, earlier)


@contextmanager
def without_outside_contact(home: Path) -> Iterator[None]:
    """Confines a Ray that is started within, with `PRIVATE_RAY` set and `home` as its HOME.

    Even with usage statistics off, Ray finds its address with a socket towards 8.8.8.8, unless it
    is in its single-machine mode, and queries the clouds' metadata addresses, unless its home
    folder has a `ray_bootstrap_config.yaml`. This process read the mode when it imported Ray.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with _replacing(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextmanager
def with_a_token_of_its_own() -> Iterator[None]:
    """Makes a Ray that is started within read its token anew, and likewise the next one after it.

    A process keeps the first token that it has read. A notebook's own `ray.init` would then start
    a server without any, and a private Ray would start one that refuses its driver.
    """
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def with_processes_in(group: int) -> Iterator[None]:
    """Puts a Ray that is started within into this process group, where stop signals are blocked.

    Ray's agents would outlive a killed driver by a minute, and a worker can hang as it exits. On
    SIGTERM, each process would end before the driver could ask the workers for a checkpoint.
    """

    class ProcessInGroup(subprocess.Popen[bytes]):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            with blocking_signals():
                super().__init__(*arguments, process_group=group, **options)

        def terminate(self) -> None:
            self.kill()

    with _replacing(services, "ConsolePopen", ProcessInGroup):
        yield


@contextmanager
def without_dashboard_or_autoscaler() -> Iterator[None]:
    """Keeps a Ray that is started within from starting what only a real cluster uses.

    Even without a dashboard, Ray waits for that server, and starts an autoscaler's monitor and a
    full agent. They take seconds to import. The agent becomes that of Ray's minimal installation.
    """
    with (
        _replacing(node.Node, "start_monitor", lambda *_, **__: None),
        _replacing(node.Node, "start_api_server", lambda *_, **__: None),
        _replacing(utils, "get_dashboard_dependency_error", ImportError),
    ):
        yield


def error_logs(folder: Path, most: int) -> dict[str, list[str]]:
    """Returns the last lines of each error log of the Ray whose `RAY_TMPDIR` was this folder."""
    logs = {}
    for file in sorted(folder.glob("ray/session_latest/logs/*")):
        if file.suffix == ".err" or file.name in ("raylet.out", "gcs_server.out"):
            with file.open(errors="replace") as lines:
                logs[file.name] = list(deque(filter(_PROBLEM.match, lines), most))
    return {name: lines for name, lines in logs.items() if lines}


@contextmanager
def with_forked_workers() -> Iterator[None]:
    """Makes a Ray that is started within get its workers from the fork server, if one runs."""
    name = ray_constants.SETUP_WORKER_FILENAME
    setup_file = Path(ray._private.__file__).parent / "workers" / name
    if fork_request.SOCKET_VARIABLE in os.environ:
        ray_constants.SETUP_WORKER_FILENAME = fork_request.__file__
    try:
        with temporary_environment({fork_request.SETUP_FILE_VARIABLE: str(setup_file)}):
            yield
    finally:
        ray_constants.SETUP_WORKER_FILENAME = name


class WorkerCommand(NamedTuple):
    argv: list[str]
    """It has the Python file to run, and its arguments."""
    variables: dict[str, str]


def parse_worker_command(arguments: list[str]) -> WorkerCommand | None:
    """Parses the arguments of Ray's `setup_worker.py`.

    Returns None if the worker needs more than variables to be set, as it does after `uv run`.
    """
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", default="{}")
    parser.add_argument("--language")
    known, command = parser.parse_known_args(arguments)
    context = json.loads(known.context)
    variables = context.pop("env_vars", {})
    is_this_python = context.pop("py_executable", sys.executable) == sys.executable
    if not is_this_python or any(context.values()) or command[0].startswith("-"):
        return None
    return WorkerCommand(command, variables)


def count_cpus() -> int:
    """Counts the CPUs as `ray.init` will, within a container's quota."""
    return utils.get_num_cpus()


def drop_helper_processes(trainer: Any, is_private: bool) -> None:
    """Keeps a trainer from starting the helper processes that our groups do not need.

    One hands out datasets, of which a group has none. The other cleans up after a dead driver,
    but a private Ray dies with its driver, and that helper then fills the log with its failures.
    """
    from ray.train.v2._internal.callbacks import DatasetsCallback
    from ray.train.v2.api.data_parallel_trainer import PlacementGroupCleanerCallback

    unwanted = (DatasetsCallback, PlacementGroupCleanerCallback) if is_private else DatasetsCallback
    callbacks = trainer._create_default_callbacks()
    kept = [callback for callback in callbacks if not isinstance(callback, unwanted)]
    trainer._create_default_callbacks = lambda: kept


def join_through_file(worker_group: Any, config: Any, file: Path) -> None:
    """Does what Ray Train's torch backend does on start, but has the workers meet in a file.

    Ray has them meet in torch's TCP store, which listens on every interface, whatever its address.
    """
    from ray.train.torch import config as backend

    worker_group.execute(backend._set_torch_distributed_env_vars)
    join, workers = backend._setup_torch_process_group, len(worker_group)
    shared = {"backend": config.backend, "world_size": workers, "timeout_s": config.timeout_s}
    shared["init_method"] = f"file://{file}"
    calls = (
        worker_group.execute_single_async(rank, join, world_rank=rank, **shared)
        for rank in range(workers)
    )
    ray.get(list(calls))


def is_startup_timeout(failure: BaseException) -> bool:
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(failure, WorkerGroupStartupTimeoutError)


def cause_of_death(failure: BaseException) -> Exception | None:
    """Returns Ray's error if a worker failed by dying, and None if it raised an error."""
    cause = getattr(failure, "health_check_failure", None)
    return cause if isinstance(cause, ray.exceptions.RayError) else None


class _Reservations:
    """Notes the placement groups that the Ray Train controller in this process makes.

    Those of a killed controller would keep their CPUs and GPUs until the driver leaves, and the
    driver may be a notebook that goes on using its Ray.
    """

    def __init__(self) -> None:
        from ray.train.v2._internal.execution.worker_group import worker_group

        self._groups: list[Any] = []
        self._lock = threading.Lock()
        worker_group.placement_group = self._reserve

    def _reserve(self, **options: Any) -> Any:
        with self._lock:
            self._groups.append(ray.util.placement_group(**options))
            return self._groups[-1]

    def release(self) -> None:
        """Removes them, and keeps the lock, so that the controller can make no more."""
        self._lock.acquire()
        for group in self._groups:
            ray.util.remove_placement_group(group)


class AbortSignal:
    """Lets the driver end the Ray Train groups that watch this flag in the GCS.

    Ray Train has no way to cancel a `fit` that runs outside the main thread.
    """

    def __init__(self) -> None:
        self._key = f"keblm-abort-{uuid.uuid4().hex}"

    def set(self) -> None:
        """Makes `fit` fail for each such group, including one that starts later."""
        if ray.is_initialized():
            internal_kv._internal_kv_put(self._key, b"")

    def callback(self) -> Any:
        """Returns the callback for the `RunConfig` of a group that is to watch this signal."""
        from ray.train.v2._internal.execution.callback import ControllerCallback

        def watch(
            controller: ray.actor.ActorHandle, has_finished: threading.Event, held: _Reservations
        ) -> None:
            while not internal_kv._internal_kv_exists(self._key):
                if has_finished.wait(SECONDS_BETWEEN_ABORT_POLLS):
                    return
            held.release()
            ray.kill(controller)  # Its workers end with it.

        class WatchForAbort(ControllerCallback):
            def after_controller_start(self, train_run_context: object) -> None:
                # The controller's own loop blocks while it waits for workers, hence the thread.
                controller = ray.get_runtime_context().current_actor
                self.has_finished = threading.Event()
                arguments = controller, self.has_finished, _Reservations()
                self.thread = threading.Thread(target=watch, args=arguments, daemon=True)
                self.thread.start()

            def after_controller_finish(self, result: object) -> None:
                # No thread may be inside Ray's C++ code while the process exits.
                self.has_finished.set()
                self.thread.join(SECONDS_BETWEEN_ABORT_POLLS)

        return WatchForAbort()


def close_split(iterators: list[Any]) -> None:
    """Ends the coordinator of a `streaming_split`, which Ray would keep after a fault."""
    if ray.is_initialized():
        coordinator = iterators[0]._coord_actor
        with suppress(ray.exceptions.RayError):
            ray.get(coordinator.shutdown_executor.remote(), timeout=5)
        ray.kill(coordinator)


def stop_datasets() -> None:
    """Ends this process's Ray Data executions, their workers and their iterators.

    A dataset learns of its executor only with its first block, so this looks among the threads.
    """
    from ray.data._internal.execution.streaming_executor import StreamingExecutor

    for thread in threading.enumerate():
        if isinstance(thread, StreamingExecutor):
            thread.shutdown(force=True)


def request_resources(requester: str, bundles: list[dict[str, float]], seconds: float) -> None:
    """Asks the autoscaler for these bundles, for this many seconds.

    Ray Data and Ray Train overwrite the public `request_resources` through this coordinator, in
    which a request also expires once its driver is dead.
    """
    from ray.data._internal.cluster_autoscaler import DefaultAutoscalingCoordinator

    DefaultAutoscalingCoordinator(requester).request_resources(bundles, seconds)


def kuberay_config() -> dict[str, Any] | None:
    """Returns the settings that KubeRay's autoscaler derives from this head's RayCluster."""
    if {"RAY_CLUSTER_NAME", "RAY_CLUSTER_NAMESPACE"} <= os.environ.keys():
        from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

        name, namespace = os.environ["RAY_CLUSTER_NAME"], os.environ["RAY_CLUSTER_NAMESPACE"]
        with suppress(OSError):  # KubeRay lets the head read its RayCluster only if it autoscales.
            return AutoscalingConfigProducer(name, namespace)()
    return None
