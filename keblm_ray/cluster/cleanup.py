"""Gives a command folders and processes that end with it, even if it is killed.

Each has a small shell that waits on a pipe from this process, which closes however this one dies.
"""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from keblm_ray.cluster.signals import STOP_SIGNALS

# Without a line, this process was killed. Its other processes then get a second to end.
_REMOVE_FOLDER = 'read -r _ || sleep 1; rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }'
_KILL_OWN_GROUP = "read -r _; kill -s KILL 0"


@contextmanager
def private_folder(parent: str | Path | None = None) -> Iterator[Path]:
    """Yields a temporary folder that only this user can enter."""
    folder = tempfile.mkdtemp(prefix="keblm-", dir=parent)
    with _at_the_end(_REMOVE_FOLDER, folder):
        yield Path(folder)


@contextmanager
def process_group() -> Iterator[int]:
    """Yields the id of a new process group, all of whose members are killed at the end."""
    with _at_the_end(_KILL_OWN_GROUP) as group:
        yield group


@contextmanager
def private_temporary_files() -> Iterator[None]:
    """Puts all of this process's temporary files, also a library's, into one private folder."""
    with ExitStack() as stack:
        stack.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
        with suppress(OSError):  # Many commands need no temporary file, and work on a full disk.
            tempfile.tempdir = str(stack.enter_context(private_folder()))
        yield


@contextmanager
def _at_the_end(script: str, *arguments: str) -> Iterator[int]:
    """Has a shell run the script, which waits for a line of input. Yields the shell's id."""
    ignored = " ".join(stop.name.removeprefix("SIG") for stop in STOP_SIGNALS)
    shell = subprocess.Popen(
        ["/bin/sh", "-c", f"trap '' INT {ignored}; {script}", "keblm-cleanup", *arguments],
        env={"PATH": "/usr/bin:/bin"},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,  # It must survive whatever is sent to this process's group.
    )
    try:
        yield shell.pid
    finally:
        shell.communicate(b"\n")
