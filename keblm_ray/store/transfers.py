"""Moving a file's bytes: to a disk by a rename, and to or from a store in large requests."""

import io
import os
import shutil
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.fs as pafs

from keblm_ray.store.retrying import retried_read

DRAFT = ".partial"
BYTES_IN_FLIGHT = 128 << 20
FIRST_REQUEST, LARGEST_REQUEST = 256 << 10, 16 << 20

Fill = Callable[[IO[bytes]], object]


def replace_on_disk(path: Path, fill: Fill) -> None:
    """The new file gets the permissions of the one that it replaces."""
    draft = path.with_name(f"{uuid.uuid4().hex}{DRAFT}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as stream:
            with suppress(FileNotFoundError, PermissionError):  # Not every disk has permissions.
                shutil.copymode(path, draft)
            fill(stream)
            stream.flush()
            os.fsync(stream.fileno())  # Or a power cut could leave the name without the bytes.
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def upload(source: IO[bytes], filesystem: pafs.FileSystem, path: str) -> None:
    """On S3 and Google's store, an object needs no folder, and appears when its upload ends.

    Others, such as HDFS and Azure, empty a file when it is opened. So they get a draft.
    """
    if filesystem.type_name in ("s3", "gcs"):
        _send(source, filesystem, path)
        return
    folder = path.rpartition("/")[0]
    filesystem.create_dir(folder)
    _send(source, filesystem, draft := f"{folder}/{uuid.uuid4().hex}{DRAFT}")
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
    """An object as a file. Each request is retried, and reading on asks for more at a time."""

    def __init__(self, name: str, stream: pa.NativeFile) -> None:
        self.name, self._stream, self._position = name, stream, 0
        self._held, self._held_from = memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._stream.size())[whence]
        return self._position

    def readinto(self, target: memoryview) -> int:  # type: ignore[override]
        start = self._position - self._held_from
        if not 0 <= start < len(self._held):
            self._request(len(target), reads_on=start == len(self._held))
            start = 0
        part = self._held[start : start + len(target)]
        target[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _request(self, wanted: int, reads_on: bool) -> None:
        ahead = min(4 * len(self._held), LARGEST_REQUEST) if reads_on else 0
        size = min(max(wanted, ahead, FIRST_REQUEST), self._stream.size() - self._position)
        read = partial(self._stream.read_at, size, self._position)
        self._held = memoryview(retried_read(self.name, read) if size > 0 else b"")
        self._held_from = self._position
