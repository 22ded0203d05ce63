"""Guards a command's outputs, so that it neither overwrites work nor exposes data."""

import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from keblm_ray.errors import InputError
from keblm_ray.store.hashing import fingerprint
from keblm_ray.store.location import Location, cache_folder
from keblm_ray.store.permissions import withhold
from keblm_ray.store.transfers import best_effort


@dataclass(frozen=True)
class EditableOutput:
    """Replaces a file only if it is empty or as we left it, which a checksum in the cache tells."""

    location: Location
    force: bool

    def __post_init__(self) -> None:
        self._refuse_if_edited()

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        with self.location.writing() as stream:
            yield stream
            self._refuse_if_edited()  # Someone may have saved it during the work.
        best_effort(lambda: self._checksum.write_bytes(self.location.digest().encode()))

    @property
    def _checksum(self) -> Location:
        return cache_folder() / f"outputs/{fingerprint(str(self.location))}"

    def _refuse_if_edited(self) -> None:
        if self.force or not self.location.is_file() or not self.location.stamp()[0]:
            return
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            if self._checksum.read_bytes() == self.location.digest().encode():
                return
        raise InputError(
            f"--out: {self.location} is kept, because it may hold someone's work: it is not as "
            "keblm last wrote it. Choose another name, or replace it with --force."
        )


def empty_folder(out: str | os.PathLike[str], key: str = "out") -> Location:
    """Returns the folder, which must be new or empty. The refusal names `key`."""
    folder = Location.of(os.fspath(out))
    if folder.is_file() or folder.files():
        raise InputError(f"{key}: {folder} is not empty. Choose a new folder.")
    return folder


def protect_standard_output(originals: Iterable[Location]) -> None:
    """Makes the file that a shell has just made for `> FILE` no more readable than `originals`.

    A file that the shell has opened for `< FILE` counts among those.
    """
    with suppress(OSError):  # Standard output may have no descriptor.
        descriptor = sys.stdout.fileno()
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and not status.st_size:
            read = [*originals, *filter(Location.is_file, [_opened_as(0)])]
            withhold(descriptor, _opened_as(descriptor).as_private_as(read).umask)


def _opened_as(descriptor: int) -> Location:
    # Linux links this to the file. Elsewhere no folder counts as shared, which is stricter.
    return Location.of(os.path.realpath(f"/dev/fd/{descriptor}"))
