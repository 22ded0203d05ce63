"""Reads and writes files and folders, on a disk or in an object store."""

import hashlib
import io
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import SpooledTemporaryFile, TemporaryDirectory, TemporaryFile
from typing import IO, TypeVar
from urllib.parse import quote, unquote, urlsplit

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from keblm_ray.errors import DamageError, InputError
from keblm_ray.store import transfers
from keblm_ray.store.addresses import is_address
from keblm_ray.store.permissions import GROUP_AND_OTHERS, umask_for_copy, withhold
from keblm_ray.store.transfers import DRAFT_SUFFIX, retry_read, retry_write

Result = TypeVar("Result")
MADE_AGAIN = "Delete it if it is there, and `keblm run` or `keblm plan` makes it again."
KEPT_FILE = re.compile(r"(?<=/)downloads/([0-9a-f]{64})/[^/]+")
"""`downloads.py` keeps a file, and each copy of it, in a folder that is named by its SHA-256."""


@dataclass(frozen=True)
class Location:
    """Names a path on a file system. A file that is written through it appears whole or not at all.

    `transfers.py` retries a store that fails. `str` gives a path for messages, without secrets.
    """

    filesystem: pafs.FileSystem = field(hash=False)
    path: str
    scheme: str = ""
    base_uri: str = field(default="", repr=False, compare=False)
    """This path was reached from the URI that `of` was given."""
    root: str = field(default="", repr=False, compare=False)
    """This start of `path` comes from that URI's host, such as the bucket."""
    umask: int = field(default=0, repr=False, compare=False)
    """A file that is written here or below, on a disk, lacks these permissions."""

    @classmethod
    def of(cls, path_or_uri: str | Path, base: Path = Path()) -> "Location":
        """Opens a URI, or a local path that starts at `base` if it is relative."""
        text = str(path_or_uri)
        if "://" not in text:
            local = base / Path(text).expanduser()
            # A link to a file keeps its name, which says what kind of file it is.
            local = local.parent.resolve() / local.name if local.is_file() else local.resolve()
            return cls(pafs.LocalFileSystem(), str(local))
        if is_address(text):
            raise InputError(
                "Only a source, a dictionary or a task's split may be given by its web address. "
                "Download this file first."
            )
        try:
            filesystem, path = pafs.FileSystem.from_uri(text)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{text}: {error}") from None
        if filesystem.type_name == "local":
            return cls(filesystem, path.rstrip("/"))
        parts, path = urlsplit(text), path.rstrip("/")
        root = path.removesuffix(unquote(parts.path).strip("/")).rstrip("/")
        return cls(filesystem, path, f"{parts.scheme}://", text, root)

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=f"{self.path}/{name}")

    def __str__(self) -> str:
        return self.scheme + self.path

    @property
    def uri(self) -> str:
        """Gives the text that `of` opens again. It has the store's options, which may be secret."""
        if self.is_local:
            return self.path
        inside = quote(self.path.removeprefix(self.root).lstrip("/"))
        return urlsplit(self.base_uri)._replace(path=f"/{inside}").geturl()

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return replace(self, path=self.path.rpartition("/")[0])

    @property
    def is_local(self) -> bool:
        return not self.scheme

    def exists(self) -> bool:
        return self._info().type != pafs.FileType.NotFound

    def is_file(self) -> bool:
        return self._info().is_file

    def is_same_file(self, other: "Location") -> bool:
        """Tells whether both are one file, even through a link or by another letter case."""
        with suppress(OSError):
            if self.is_local and other.is_local:
                return Path(self.path).samefile(other.path)
        return self == other

    def files(self) -> list[str]:
        """Returns the relative paths of all files below this folder."""
        return list(self.sizes())

    def sizes(self) -> dict[str, int]:
        """Returns the size of each file below this folder, from one listing."""
        return {name: size for name, size in self._entries() if not _is_draft(name)}

    def drafts(self) -> list["Location"]:
        """Returns the unfinished files that killed writers have left below this folder."""
        return [self / name for name, _ in self._entries() if _is_draft(name)]

    def stamp(self) -> tuple[int, int]:
        """Returns the file's size, and a number that differs after each change.

        That is its time, or for a download a part of its checksum, which every copy shares.
        """
        size, time = self.size_and_time()
        kept = KEPT_FILE.search(self.path)
        return size, int(kept[1][:15], 16) if kept else time

    def size_and_time(self) -> tuple[int, int]:
        info = self._info()
        return info.size, info.mtime_ns

    def open(self) -> io.BufferedReader:
        if self.is_local:
            return Path(self.path).open("rb")
        stream = self._read(partial(self.filesystem.open_input_file, self.path))
        return io.BufferedReader(transfers.Download(str(self), stream))

    def digest(self) -> str:
        """Returns the SHA-256 of the file's bytes."""
        with self.open() as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def read_bytes(self) -> bytes:
        def read() -> bytes:
            with self.filesystem.open_input_stream(self.path, compression=None) as stream:
                return stream.read()

        return self._read(read)

    def write_bytes(self, content: bytes) -> None:
        self._write(lambda stream: stream.write(content))

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """Opens a stream for a long output, which appears at its end. A disk gets it only once."""
        try:
            if self.is_local:
                with transfers.replacing_on_disk(Path(self.path), self.umask) as stream:
                    yield stream
                    transfers.write_guard.get()()
                return
            with TemporaryFile() as spool:
                with open(spool.fileno(), "wb", closefd=False) as stream:
                    yield stream
                retry_write(self, partial(transfers.upload, spool, self.filesystem, self.path))
        except OSError as error:
            raise OSError(f"{self} could not be written: {error}") from None

    @contextmanager
    def writing_folder(self) -> Iterator[Path]:
        """Gives a local folder to fill. This empty folder then gets all of its files, or none."""
        if not self.is_local:
            try:
                with self.uploading() as folder:
                    yield folder
            except BaseException:
                self.discard()
                raise
            return
        target = Path(self.path)
        is_new, draft = not target.exists(), target / DRAFT_SUFFIX
        shutil.rmtree(draft, ignore_errors=True)  # A killed writer has left it.
        try:
            draft.mkdir(parents=True)
            self.protect_folder()
            yield draft
            for entry in list(draft.iterdir()):
                entry.rename(target / entry.name)
        except OSError as error:
            raise OSError(f"{self} could not be written: {error}") from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            if is_new and target.exists() and not any(target.iterdir()):
                target.rmdir()

    def as_private_as(self, originals: Iterable["Location"]) -> "Location":
        """Returns this place, where new files are no more readable than any of `originals`.

        A store's objects count as private, since we cannot tell who may read them.
        """
        if not self.is_local:
            return self
        originals = list(originals)
        if not all(original.is_local for original in originals):
            return replace(self, umask=GROUP_AND_OTHERS)
        paths = (Path(original.path) for original in originals)
        return replace(self, umask=self.umask | umask_for_copy(Path(self.path), paths))

    def protect_folder(self) -> None:
        """Closes this folder as `umask` says, which covers earlier files and other libraries'."""
        if self.is_local and self.umask:
            Path(self.path).mkdir(parents=True, exist_ok=True)
            withhold(Path(self.path), self.umask)

    def from_table(
        self, read: Callable[[pq.ParquetFile], Result], footer: pq.FileMetaData | None = None
    ) -> Result:
        """Returns what `read` takes from this Parquet file, whose `footer` may be known."""

        def attempt() -> Result:
            options = {"filesystem": self.filesystem, "page_checksum_verification": True}
            with pq.ParquetFile(self.path, metadata=footer, **options) as file:
                return read(file)

        try:
            return self._read(attempt)
        except (pa.ArrowInvalid, OSError) as error:
            is_gone = isinstance(error, FileNotFoundError)
            if not is_gone and (transfers.is_store_fault(error) or getattr(error, "errno", None)):
                raise
            raise DamageError(self, MADE_AGAIN) from None

    def read_table(self) -> pa.Table:
        return self.from_table(pq.ParquetFile.read)

    def count_rows(self) -> int:
        return self.from_table(lambda file: file.metadata.num_rows)

    def write_table(
        self,
        table: pa.Table,
        row_group: int | None = None,
        statistics: Sequence[str] = (),
        plain: bool = False,
    ) -> None:
        """Writes Parquet, with each row group's range of values for the columns `statistics`.

        `plain` leaves out dictionaries, which make small row groups of ids slower and larger.
        """
        options = {"row_group_size": row_group, "write_statistics": list(statistics)}
        write = partial(pq.write_table, table, compression="zstd", write_page_checksum=True)
        self._write(partial(write, use_dictionary=not plain, **options))

    def write_mappable(self, table: pa.Table) -> None:
        """Writes a table for `map_table`. It is compressed in a store, which cannot map it."""
        options = pa.ipc.IpcWriteOptions(compression=None if self.is_local else "zstd")

        def fill(stream: IO[bytes]) -> None:
            with pa.ipc.new_file(stream, table.schema, options=options) as writer:
                writer.write_table(table.combine_chunks())

        self._write(fill)

    def map_table(self) -> pa.Table:
        """Memory-maps a table on a disk, so that processes share it, or else downloads it."""
        source = pa.memory_map(self.path) if self.is_local else pa.py_buffer(self.read_bytes())
        return pa.ipc.open_file(source).read_all()

    def copy_file_to(self, target: "Location") -> None:
        """Copies this file, which need not fit in memory, to any file system."""
        with self.open() as source, target.writing() as stream:
            shutil.copyfileobj(source, stream)

    def copy_to(self, target: "Location") -> None:
        """Copies the files below this folder into another, on any file system.

        `pyarrow.fs.copy_files` writes in place, so a fault would leave half a file.
        """
        for name in self.files():
            (target / name).write_bytes((self / name).read_bytes())

    def move_to(self, target: "Location") -> None:
        """Moves a file within its file system, by a copy if that is an object store."""

        def rename() -> None:
            self.filesystem.create_dir(target.parent.path)
            self.filesystem.move(self.path, target.path)

        if self.is_local:
            retry_write(target, rename)
        else:
            target.write_bytes(self.read_bytes())
            self.delete()

    def delete(self) -> None:
        def delete() -> None:
            # On Google's store, pyarrow empties a folder, and then misses the object that marks it.
            with suppress(FileNotFoundError):
                if self.is_file():
                    self.filesystem.delete_file(self.path)
                elif self.exists():
                    self.filesystem.delete_dir(self.path)

        retry_write(self, delete)

    def discard(self) -> None:
        """Tries once to delete something that does no harm if it stays."""
        with suppress(OSError), transfers.without_retries():
            self.delete()

    @contextmanager
    def downloaded(self) -> Iterator[Path]:
        """Gives a local copy of this folder, for libraries that read only local paths."""
        with TemporaryDirectory(prefix="keblm-") as folder:
            self.copy_to(Location.of(folder))
            yield Path(folder)

    @contextmanager
    def uploading(self) -> Iterator[Path]:
        """Gives an empty local folder whose files are copied here at the end."""
        with TemporaryDirectory(prefix="keblm-") as folder:
            yield Path(folder)
            Location.of(folder).copy_to(self)

    def _info(self) -> pafs.FileInfo:
        return self._read(partial(self.filesystem.get_file_info, self.path))

    def _entries(self) -> list[tuple[str, int]]:
        selector = pafs.FileSelector(self.path, recursive=True, allow_not_found=True)
        listing = partial(self.filesystem.get_file_info, selector)
        try:
            found = self._read(listing)
        except FileNotFoundError:  # Arrow raises this if the folder was made while it looked.
            found = self._read(listing)
        return sorted(
            (info.path[len(self.path) + 1 :], info.size) for info in found if info.is_file
        )

    def _read(self, read: Callable[[], Result]) -> Result:
        return read() if self.is_local else retry_read(self, read)

    def _write(self, fill: transfers.Fill) -> None:
        def replace_on_disk() -> None:
            with transfers.replacing_on_disk(Path(self.path), self.umask) as stream:
                fill(stream)

        if self.is_local:
            return retry_write(self, replace_on_disk)
        with SpooledTemporaryFile(transfers.BYTES_IN_FLIGHT) as spool:
            fill(spool)
            return retry_write(self, partial(transfers.upload, spool, self.filesystem, self.path))


def _is_draft(name: str) -> bool:
    return name.endswith(DRAFT_SUFFIX) or name.startswith(f"{DRAFT_SUFFIX}/")


def in_folder(name: str) -> cached_property[Location]:
    """Makes a property for the entry of this name in its owner's `folder`."""
    return cached_property(lambda owner: owner.folder / name)


def cache_folder() -> Location:
    """Returns the folder where commands keep what they could compute again. It is private."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "keblm-ray")
    return replace(Location.of(os.environ.get("KEBLM_CACHE") or default), umask=GROUP_AND_OTHERS)
