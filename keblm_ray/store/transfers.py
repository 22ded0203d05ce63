"""Moves bytes to and from a store: whole or not at all, and in spite of passing faults.

A request that fails is tried again, with longer and longer waits, for `KEBLM_STORE_SECONDS`.
Threads keep a slow store from holding up their caller, and write under that caller's lease.
"""

import io
import logging
import os
import stat
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

import pyarrow as pa
import pyarrow.fs as pafs
import tenacity

from keblm_ray.errors import StageError

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")
Fill = Callable[[IO[bytes]], object]
"""Such a function writes a file's content into a stream."""

DRAFT_SUFFIX = ".partial"
BYTES_IN_FLIGHT = 128 << 20
FIRST_REQUEST, LARGEST_REQUEST = 256 << 10, 16 << 20
STORE_ERRORS = ("AWS Error", "google::cloud::Status", "Azure Error")
"""pyarrow tells a store's fault from a damaged file only by these words."""
PERMANENT_ERRORS = (
    *("ACCESS_DENIED", "INVALID_ACCESS_KEY_ID", "SIGNATURE_DOES_NOT_MATCH", "NO_SUCH_BUCKET"),
    *("PERMISSION_DENIED", "UNAUTHENTICATED", "NOT_FOUND", "NO_SUCH_KEY"),
)
"""S3 and Google Cloud Storage would repeat these, so a retry would only delay the message."""

_may_retry = ContextVar("may_retry", default=True)
write_guard: ContextVar[Callable[[], None]] = ContextVar("write_guard", default=lambda: None)
"""This is called before each attempt to write. `lease.py` makes it raise `LeaseLost`."""


class LeaseLost(BaseException):
    """Another driver has taken over. Like Ctrl-C, this passes every handler of errors."""


@contextmanager
def without_retries() -> Iterator[None]:
    """Makes this thread raise a store's first failure, as an `OSError`."""
    earlier = _may_retry.set(False)
    try:
        yield
    finally:
        _may_retry.reset(earlier)


def retry_read(file: object, read: Callable[[], Result]) -> Result:
    return _retry(read, _is_transient, f"{file} could not be read")


def retry_write(file: object, write: Callable[[], None]) -> None:
    """Retries after any failure, since a write holds finished work and a disk may yet be freed."""

    def attempt() -> None:
        write_guard.get()()
        write()

    problem = f"{file} could not be written"
    try:
        _retry(attempt, lambda error: isinstance(error, OSError), problem)
    except OSError as error:
        raise OSError(f"{problem}: {error}") from None


def is_store_fault(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and any(words in str(error) for words in STORE_ERRORS)


def _is_transient(error: BaseException) -> bool:
    return is_store_fault(error) and not any(words in str(error) for words in PERMANENT_ERRORS)


def _retry(
    action: Callable[[], Result], is_transient: Callable[[BaseException], bool], problem: str
) -> Result:
    if not _may_retry.get():
        return action()
    seconds = float(os.environ.get("KEBLM_STORE_SECONDS", 120))

    def warn_once(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 2 and state.outcome:  # One failure in a while is usual.
            log.warning("%s, and is tried again: %s", problem, state.outcome.exception())

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        wait=tenacity.wait_exponential(multiplier=0.25, max=10) + tenacity.wait_random(0, 0.25),
        stop=tenacity.stop_after_delay(seconds),
        before_sleep=warn_once,
    )
    try:
        with without_retries():  # The action may itself use the store.
            return retrying(action)
    except tenacity.RetryError as error:
        cause = error.last_attempt.exception()
        raise StageError(f"{problem} in {seconds:g} s of trying: {cause}") from None


@contextmanager
def replacing_on_disk(path: Path, umask: int) -> Iterator[IO[bytes]]:
    """Writes a draft and renames it. The file keeps the permissions that it had, less `umask`."""
    draft = path.with_name(f"{uuid.uuid4().hex}{DRAFT_SUFFIX}")
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    descriptor = _open_draft(draft, (mode or 0o666) & ~umask)
    try:
        if mode is not None:
            with suppress(PermissionError):  # Not every disk has permissions.
                os.fchmod(descriptor, mode & ~umask)
        with open(descriptor, "wb", closefd=False) as stream:
            yield stream
        os.fsync(descriptor)  # Or a power cut could leave the name without the bytes.
        if not draft.exists():
            # Python 3.11 follows the link only if it is given a folder, which this path ignores.
            os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
        draft.replace(path)
    finally:
        os.close(descriptor)
        draft.unlink(missing_ok=True)


def _open_draft(draft: Path, mode: int) -> int:
    """Opens a file without a name, so that a kill leaves nothing. Only Linux's own disks can."""
    with suppress(AttributeError, OSError):
        return os.open(draft.parent, os.O_WRONLY | os.O_TMPFILE, mode)
    return os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)


def upload(source: IO[bytes], filesystem: pafs.FileSystem, path: str) -> None:
    """Stores a file in one upload on S3 and Google's store, where it appears when that ends.

    Other stores, such as HDFS and Azure, empty a file when it is opened, so they get a draft.
    """
    if filesystem.type_name in ("s3", "gcs"):
        _send(source, filesystem, path)
        return
    folder = path.rpartition("/")[0]
    filesystem.create_dir(folder)
    _send(source, filesystem, draft := f"{folder}/{uuid.uuid4().hex}{DRAFT_SUFFIX}")
    filesystem.move(draft, path)


def _send(source: IO[bytes], filesystem: pafs.FileSystem, path: str) -> None:
    def send() -> None:
        source.seek(0)
        with filesystem.open_output_stream(path, compression=None) as stream:
            while part := source.read(BYTES_IN_FLIGHT):
                stream.flush()  # It waits for the last part, or all parts would pile up in memory.
                stream.write(part)

    # pyarrow cannot give an upload up: if Ctrl-C reached `send`, half an object would appear.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(send).result()


class Download(io.RawIOBase):
    """Reads a stored object as a seekable stream. Sequential reads make ever larger requests."""

    def __init__(self, name: str, stream: pa.NativeFile) -> None:
        self.name, self._stream, self._position = name, stream, 0
        self._buffer, self._buffer_start = memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._stream.size())[whence]
        return self._position

    def readinto(self, target: memoryview) -> int:  # type: ignore[override]
        start = self._position - self._buffer_start
        if not 0 <= start < len(self._buffer):
            self._request(len(target), is_sequential=start == len(self._buffer))
            start = 0
        part = self._buffer[start : start + len(target)]
        target[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _request(self, wanted: int, is_sequential: bool) -> None:
        ahead = min(4 * len(self._buffer), LARGEST_REQUEST) if is_sequential else 0
        size = min(max(wanted, ahead, FIRST_REQUEST), self._stream.size() - self._position)
        read = partial(self._stream.read_at, size, self._position)
        self._buffer = memoryview(retry_read(self.name, read) if size > 0 else b"")
        self._buffer_start = self._position


def thread_pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, initializer=write_guard.set, initargs=(write_guard.get(),))


def thread_map(
    action: Callable[[Item], Result], items: Iterable[Item], threads: int = 16
) -> list[Result]:
    """Calls `action` on many items at once, and returns the results in the items' order."""
    with thread_pool(threads) as pool:
        return list(pool.map(action, items))


def daemon_thread(action: Callable[[], object]) -> threading.Thread:
    """Returns an unstarted thread that does not delay the exit, and ends if the lease is lost."""
    guard = write_guard.get()

    def run() -> None:
        write_guard.set(guard)
        with suppress(LeaseLost):  # The lease's holder reports it.
            action()

    return threading.Thread(target=run, daemon=True)


@contextmanager
def periodically(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Calls `action` now, then every `seconds` from a thread, and once more at the end."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            best_effort(action)

    best_effort(action)
    thread = daemon_thread(repeat)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        best_effort(action)


def best_effort(action: Callable[[], object]) -> None:
    """Ignores a store that fails. Use it for what is soon repeated, or what a run can lack."""
    try:
        with without_retries():
            action()
    except OSError as error:
        log.debug("The store failed: %s", error)
