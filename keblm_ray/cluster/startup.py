"""Holds what a process settles before it imports Ray or any other large library."""

import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def cluster_address() -> str | None:
    """Returns the address of the cluster that this command was given, if there is one."""
    if address := os.environ.get("RAY_ADDRESS"):
        return address
    import psutil

    # `ray symmetric-run` starts a cluster for its command, and tells the command nothing.
    with suppress(psutil.Error):  # Some sites hide the processes of other users.
        process = psutil.Process()
        while process := process.parent():
            words = process.cmdline()
            found = re.search(r"--address[ =](\S+)", " ".join(words))
            if found and "symmetric-run" in words:
                return found[1]
    return None


def connected_nodes() -> int:
    """Counts the nodes of the Ray that this process is connected to, or returns 0 without one."""
    ray = sys.modules.get("ray")
    return len(ray.nodes()) if ray and ray.is_initialized() else 0


def has_ray(fewest_nodes: int = 1) -> bool:
    """Says whether this command was given a cluster, or its caller has a Ray of so many nodes."""
    return bool(cluster_address()) or connected_nodes() >= fewest_nodes


def collect_garbage_rarely() -> None:
    """Keeps Python from scanning, again and again, the objects that importing transformers makes.

    That takes a sixth of the import's time, and later pauses one worker while all others wait.
    """
    gc.set_threshold(100_000)


def keep_arrow_from_pandas() -> None:
    """Saves a command that has no DataFrame the import of pandas, a sixth of a warm `link`.

    pyarrow 27 tries that import once, with its first array, and again only where it needs pandas.
    """
    import pyarrow

    class WithoutPandas:
        def find_spec(self, name: str, *_: object) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, finder := WithoutPandas())
    try:
        pyarrow.array([])
    finally:
        sys.meta_path.remove(finder)


@contextmanager
def temporary_environment(variables: dict[str, str]) -> Iterator[None]:
    """Sets these variables, and afterwards restores all, including those that Ray has set."""
    earlier = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - earlier.keys():
            del os.environ[name]
        os.environ.update(earlier)
