"""Files and folders on any pyarrow file system."""

import hashlib
import logging
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import tenacity

from keblm_ray.errors import InputError, StageError

log = logging.getLogger(__name__)

DRAFT = ".partial"


@dataclass(frozen=True)
class Location:
    """A path on a file system. A file that is written through it appears whole or not at all.

    A write that the store refuses is tried again, unless `retry` is false.
    """

    filesystem: pafs.FileSystem = field(hash=False)
    path: str
    scheme: str = ""

    @classmethod
    def of(cls, path_or_uri: str | Path, base: Path = Path()) -> "Location":
        """Open a URI, or a local path that starts at `base` if it is relative."""
        text = str(path_or_uri)
        if "://" not in text:
            local = base / Path(text).expanduser()
            # A link to a file keeps its name, which says what kind of file it is.
            local = local.parent.resolve() / local.name if local.is_file() else local.resolve()
            return cls(pafs.LocalFileSystem(), str(local))
        try:
            filesystem, path = pafs.FileSystem.from_uri(text)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{text}: {error}") from None
        scheme = "" if filesystem.type_name == "local" else text.partition("://")[0] + "://"
        return cls(filesystem, path.rstrip("/"), scheme)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.filesystem, f"{self.path}/{name}", self.scheme)

    def __str__(self) -> str:
        return self.scheme + self.path

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.filesystem, self.path.rpartition("/")[0], self.scheme)

    @property
    def is_local(self) -> bool:
        return not self.scheme

    def exists(self) -> bool:
        return self.filesystem.get_file_info(self.path).type != pafs.FileType.NotFound

    def is_file(self) -> bool:
        return self.filesystem.get_file_info(self.path).is_file

    def files(self) -> list[str]:
        """The relative paths of all files below this folder."""
        return [name for name in self._entries() if not name.endswith(DRAFT)]

    def drafts(self) -> list["Location"]:
        """What was being written below this folder when its writer was killed."""
        return [self / name for name in self._entries() if name.endswith(DRAFT)]

    def stamp(self) -> tuple[int, int]:
        """The file's size, and the time of its last change."""
        info = self.filesystem.get_file_info(self.path)
        return info.size, info.mtime_ns

    def digest(self) -> str:
        """The SHA-256 of the file's bytes."""
        with self.filesystem.open_input_stream(self.path, compression=None) as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def read_bytes(self) -> bytes:
        with self.filesystem.open_input_stream(self.path, compression=None) as stream:
            return stream.read()

    def write_bytes(self, content: bytes, retry: bool = True) -> None:
        self._write(lambda stream: stream.write(content), retry)

    @contextmanager
    def writing(self) -> Iterator[pa.NativeFile]:
        """For a file that is too long to hold in memory, and so to try again."""
        draft = self.parent / f"{uuid.uuid4().hex}{DRAFT}"
        try:
            self.filesystem.create_dir(self.parent.path)
            with self.filesystem.open_output_stream(draft.path, compression=None) as stream:
                yield stream
            self.filesystem.move(draft.path, self.path)
        except BaseException:
            draft.discard()
            raise

    def open_table(self) -> pq.ParquetFile:
        return pq.ParquetFile(self.path, filesystem=self.filesystem)

    def read_table(self) -> pa.Table:
        with self.open_table() as file:
            return file.read()

    def count_rows(self) -> int:
        return pq.read_metadata(self.path, filesystem=self.filesystem).num_rows

    def write_table(
        self,
        table: pa.Table,
        row_group: int | None = None,
        statistics: Sequence[str] = (),
        retry: bool = True,
    ) -> None:
        """As Parquet, with each row group's range of values in the columns `statistics`."""
        options = {"row_group_size": row_group, "write_statistics": list(statistics)}
        self._write(
            lambda stream: pq.write_table(table, stream, compression="zstd", **options), retry
        )

    def write_mappable(self, table: pa.Table, retry: bool = True) -> None:
        def fill(stream: pa.NativeFile) -> None:
            with pa.ipc.new_file(stream, table.schema) as writer:
                writer.write_table(table.combine_chunks())

        self._write(fill, retry)

    def map_table(self) -> pa.Table:
        """On a disk, all processes share one copy, and only the pages that they touch."""
        source = pa.memory_map(self.path) if self.is_local else pa.py_buffer(self.read_bytes())
        return pa.ipc.open_file(source).read_all()

    def copy_to(self, target: "Location") -> None:
        """Copy the files below this folder into another, on any file system."""
        for name in self.files():
            (target / name).write_bytes((self / name).read_bytes())

    def move_to(self, target: "Location") -> None:
        """A file, within its file system."""

        def move() -> None:
            self.filesystem.create_dir(target.parent.path)
            self.filesystem.move(self.path, target.path)

        target._change(move, retry=True)

    def delete(self, retry: bool = True) -> None:
        def delete() -> None:
            if self.is_file():
                self.filesystem.delete_file(self.path)
            elif self.exists():
                self.filesystem.delete_dir(self.path)

        self._change(delete, retry)

    def discard(self) -> None:
        """Delete what does no harm if the store will not let it go."""
        with suppress(OSError):
            self.delete(retry=False)

    @contextmanager
    def downloaded(self) -> Iterator[Path]:
        """A local copy of this folder, for libraries that read only local paths."""
        with TemporaryDirectory(prefix="keblm-") as folder:
            self.copy_to(Location.of(folder))
            yield Path(folder)

    @contextmanager
    def uploading(self) -> Iterator[Path]:
        """An empty local folder whose files are copied here at the end."""
        with TemporaryDirectory(prefix="keblm-") as folder:
            yield Path(folder)
            Location.of(folder).copy_to(self)

    def _entries(self) -> list[str]:
        selector = pafs.FileSelector(self.path, recursive=True, allow_not_found=True)
        found = self.filesystem.get_file_info(selector)
        return sorted(info.path[len(self.path) + 1 :] for info in found if info.is_file)

    def _write(self, fill: Callable[[pa.NativeFile], object], retry: bool = True) -> None:
        def write() -> None:
            with self.writing() as stream:
                fill(stream)

        self._change(write, retry)

    def _change(self, change: Callable[[], None], retry: bool) -> None:
        if not retry:
            return change()
        seconds = float(os.environ.get("KEBLM_STORE_SECONDS", 120))
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(OSError),
            wait=tenacity.wait_exponential(multiplier=0.5, max=10),
            stop=tenacity.stop_after_delay(seconds),
            before_sleep=self._warn_once,
            reraise=True,
        )
        try:
            retrying(change)
        except OSError as error:
            problem = f"{self} could not be written in {seconds:g} s of trying: {error}"
            raise StageError(problem) from None

    def _warn_once(self, state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            log.warning("Cannot write %s, and will try again: %s", self, state.outcome.exception())


def is_store_fault(error: BaseException | None) -> bool:
    """Whether an object store failed, which pyarrow tells from a damaged file only in words."""
    marks = ("AWS Error", "google::cloud::Status", "Azure Error")
    return isinstance(error, OSError) and any(mark in str(error) for mark in marks)


def in_folder(name: str) -> cached_property[Location]:
    """A property: the entry of this name in its owner's `folder`."""
    return cached_property(lambda owner: owner.folder / name)
