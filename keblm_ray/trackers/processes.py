"""Starts a process for each tracker, and ends it in time whatever its server does."""

import logging
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec

import psutil

from keblm_ray.cluster.signals import blocking_signals
from keblm_ray.errors import InputError, StageError
from keblm_ray.store import Location, best_effort, periodically, without_retries
from keblm_ray.trackers.record import Outcome, TrackerRecord, error_file, record_file

log = logging.getLogger(__name__)

PACKAGES = {"mlflow": "mlflow-skinny sqlalchemy alembic", "wandb": "wandb"}
SECONDS_BETWEEN_ROUNDS = 30
SHARE_IF_HURRIED = 1 / 3
"""A command that was told to stop, or whose tracker is known to fail, waits only this share."""


def seconds_to_finish() -> float:
    """Returns the longest that a command waits for its trackers, once its own work is stored."""
    return float(os.environ.get("KEBLM_TRACKER_SECONDS", 15))


def require_trackers(names: Sequence[str]) -> None:
    """Refuses a tracker whose package is missing, without the seconds that importing it takes."""
    for name in names:
        spec = find_spec(name)
        if not spec or not spec.origin:  # W&B's own folder `wandb/` would pass for a package.
            raise InputError(
                f"trackers: {name} comes with the `{name}` extra: pip install {PACKAGES[name]}"
            )


@contextmanager
def tracking(
    names: Sequence[str], root: Location, describe: Callable[[], TrackerRecord]
) -> Iterator[None]:
    """Has the trackers follow the folder. `describe` is called now and then, and at the end."""
    if not names:
        yield
        return
    earlier = TrackerRecord.find_whole(record_file(root))
    senders = _Senders(root, describe, earlier.token if earlier else uuid.uuid4().hex)
    with ExitStack() as stack:
        stack.callback(senders.kill)
        best_effort(senders.write_record)
        for name in names:
            senders.start(name)
        stack.callback(senders.finish)
        with periodically(senders.update, SECONDS_BETWEEN_ROUNDS):
            try:
                yield
            except BaseException as error:
                senders.outcome = "failed" if isinstance(error, Exception) else "stopped"
                raise
            senders.outcome = "finished"


@dataclass
class _Senders:
    root: Location
    describe: Callable[[], TrackerRecord]
    token: str
    outcome: Outcome | None = None
    _processes: dict[str, subprocess.Popen[bytes]] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)
    _written: TrackerRecord | None = None

    def start(self, name: str) -> None:
        error_file(self.root, name).discard()
        # A URI may have a secret, which other users could read in a command line.
        environment = {"KEBLM_TRACKED": self.root.uri, "PYTHONPATH": os.pathsep.join(sys.path)}
        with blocking_signals():  # It outlasts a stop, to send the last steps.
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-P", "-m", "keblm_ray.trackers", name],
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    def write_record(self) -> None:
        with suppress(InputError, StageError):  # The command itself reports a damaged result.
            changes = {"token": self.token, "outcome": self.outcome}
            if (record := self.describe().model_copy(update=changes)) != self._written:
                record.write(record_file(self.root))
                self._written = record

    def update(self) -> None:
        """Writes the record, and tells the user once if a tracker has begun to fail."""
        self.write_record()
        for name in () if self.outcome else self._processes.keys() - self._warned:
            if cause := self._read_error(name):
                self._warned.add(name)
                log.warning(f"{name} fails, and training goes on. {cause}")

    def finish(self) -> None:
        """Asks each process for a last round, and says which have not completed it."""
        asked = time.monotonic()
        for process in self._processes.values():
            assert process.stdin
            process.stdin.close()
        for name, process in self._processes.items():
            is_hurried = self.outcome == "stopped" or self._read_error(name)
            seconds = seconds_to_finish() * (SHARE_IF_HURRIED if is_hurried else 1)
            with suppress(subprocess.TimeoutExpired):
                process.wait(asked + seconds - time.monotonic())
            if process.returncode != 0:
                late = f"It took over {seconds:.3g} s, and KEBLM_TRACKER_SECONDS gives it longer."
                cause = self._read_error(name) or late
                log.warning(f"{name} may lack some results. The same command sends them. {cause}")

    def kill(self) -> None:
        for process in self._processes.values():
            if process.poll() is None:
                with suppress(psutil.Error):  # W&B's service is in a session of its own.
                    for child in psutil.Process(process.pid).children(recursive=True):
                        child.kill()
                process.kill()
                process.wait()

    def _read_error(self, name: str) -> str | None:
        with suppress(OSError), without_retries():
            return error_file(self.root, name).read_bytes().decode()
        return None
