"""Forks a private Ray's workers from a server that has already made their imports.

A run starts some thirty processes, and each would spend up to ten seconds importing. Only Linux
can fork safely, and only without a GPU. Otherwise, and if the server fails, Ray starts its own.
"""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from keblm_ray.cluster.cleanup import private_folder, process_group
from keblm_ray.cluster.fork_request import SOCKET_VARIABLE
from keblm_ray.cluster.signals import blocking_signals
from keblm_ray.cluster.startup import (
    cluster_address,
    collect_garbage_rarely,
    connected_nodes,
    temporary_environment,
)

IMPORTS_WITHOUT_RAY = (
    "keblm_ray.data.building",
    "keblm_ray.model.huggingface",
    "keblm_ray.train.loop",
    "adapters.models.bert.modeling_bert",
    # DeepSpeed 0.20 imports this when it checks an optimizer, and with it all of torch's compiler.
    "deepspeed.runtime.zero.muon.muon_optimizer",
)
UNUSED_PACKAGES = ("mlflow", "sklearn")
"""DeepSpeed and transformers import these if they are installed, for features that we leave off."""
IMPORTS_WITH_RAY = (
    *("keblm_ray.cluster.group", "keblm_ray.cluster.cost"),
    *("pydantic.v1", "ray.dag", "ray.tune"),  # Ray imports these with a worker's first task.
)
SECONDS_TO_EXIT = 10


@contextmanager
def fork_server() -> Iterator[None]:
    """Serves a private Ray that is started within. Enter it early, as it imports meanwhile."""
    with ExitStack() as stack:
        if (
            sys.platform == "linux"
            and cluster_address() in (None, "local")
            and not connected_nodes()
        ):
            with suppress(OSError):
                # A socket's path may have 107 characters.
                parent = gettempdir() if len(os.fsencode(gettempdir())) < 80 else "/tmp"
                path = str(stack.enter_context(private_folder(parent)) / "workers")
                temporary = stack.enter_context(private_folder())
                server = _start_server(path, temporary, stack.enter_context(process_group()))
                stack.enter_context(server)
                stack.callback(server.kill)
                stack.enter_context(temporary_environment({SOCKET_VARIABLE: path}))
        yield


def has_forked_workers() -> bool:
    """Says whether a private Ray's workers begin with their imports made."""
    return SOCKET_VARIABLE in os.environ and not _has_gpu()


def _has_gpu() -> bool:
    return bool(import_module("torch").cuda.device_count())


def _start_server(path: str, temporary: Path, group: int) -> subprocess.Popen[bytes]:
    """Starts the server on a socket that is already open, where requests wait until it is ready."""
    # Ray gives a task one thread in the same way. A pool of threads would not survive a fork.
    variables = {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", "TMPDIR": str(temporary)}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    listener = socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
    with listener, blocking_signals():
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno())],
            env=os.environ | variables,
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=group,
        )


def _serve(listener: socket.socket) -> list[str]:
    """Forks a worker for each request. Returns only in such a worker, with its command line."""
    collect_garbage_rarely()
    if _has_gpu():
        sys.exit()
    with _hiding(UNUSED_PACKAGES):
        for name in IMPORTS_WITHOUT_RAY:
            import_module(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that workers which end leave no zombies.
    while True:
        with listener.accept()[0] as client, client.makefile("rb") as stream:
            _, outputs, *_ = socket.recv_fds(client, 1, 2)
            request = json.load(stream)
            if "ray" not in sys.modules:  # It reads its settings on import, so it needs a worker's.
                os.environ.update(request["environment"])
                for name in IMPORTS_WITH_RAY:
                    import_module(name)
                gc.freeze()  # Or a worker's first collection would copy every page.
            from keblm_ray.cluster.ray_internals import parse_worker_command

            worker = parse_worker_command(request["arguments"])
            if worker and os.fork() == 0:
                listener.close()
                os.setpgid(0, request["group"])  # The worker then ends with its Ray.
                client.sendall(b"\0")
                _become_a_worker(request["environment"] | worker.variables, outputs)
                return worker.argv
            for descriptor in outputs:
                os.close(descriptor)


@contextmanager
def _hiding(packages: Iterable[str]) -> Iterator[None]:
    """Makes the packages seem not to be installed. A plugin can still import them afterwards."""
    hidden: dict[str, Any] = {name: None for name in packages if name not in sys.modules}
    sys.modules.update(hidden)
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


def _become_a_worker(variables: dict[str, str], outputs: list[int]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ.update(variables)
    for standard, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(descriptor, standard)
        os.close(descriptor)


if __name__ == "__main__":
    import runpy

    sys.argv = _serve(socket.socket(fileno=int(sys.argv[1])))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        signal.alarm(SECONDS_TO_EXIT)  # A worker that hangs now would hold its memory all the run.
