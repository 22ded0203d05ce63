"""Tells whether a file of the cache is still as it was written, so that it can be made again.

Each file has a checksum beside it. CRC-32 finds any flipped bit, in a third of SHA-256's time.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from keblm_ray.store.location import Location, cache_folder
from keblm_ray.store.transfers import without_retries

BYTES_AT_ONCE = 2**20
_used: ContextVar[set[str] | None] = ContextVar("used", default=None)


def write_checksum(file: Location) -> None:
    """Marks a file that has just been written as whole."""
    _note_use(file)
    _checksum_file(file).write_bytes(_checksum(file))


def discard_checksum(file: Location) -> None:
    _checksum_file(file).discard()


def is_whole(file: Location) -> bool:
    """Returns false if the file or its checksum is missing, unreadable or damaged."""
    try:
        is_right = _checksum_file(file).read_bytes() == _checksum(file)
    except OSError:
        return False
    if is_right:
        _note_use(file)
    return is_right


@contextmanager
def sharing_cache(shared: Location) -> Iterator[None]:
    """Afterwards copies to `shared` each file of the cache that was read or written meanwhile."""
    token = _used.set(used := set[str]())
    try:
        yield
    finally:
        _used.reset(token)
    for name in sorted(used):
        for file in (cache_folder() / name, _checksum_file(cache_folder() / name)):
            file.copy_file_to((shared / name).parent / file.name)


def fill_cache(shared: Location) -> None:
    """Copies into this machine's cache the files that it lacks of those from `sharing_cache`."""
    for name in shared.files():
        if _checksum_file(shared / name).exists() and not is_whole(file := cache_folder() / name):
            with writing_cache():
                (shared / name).copy_file_to(file)
                _checksum_file(shared / name).copy_file_to(_checksum_file(file))


@contextmanager
def writing_cache() -> Iterator[None]:
    """Says at once what to do if the cache cannot be written."""
    try:
        with without_retries():
            yield
    except OSError as error:
        problem = f"Cannot write the cache. Set KEBLM_CACHE to another folder. {error}"
        raise OSError(problem) from None


def _note_use(file: Location) -> None:
    if (used := _used.get()) is not None:
        used.add(file.path.removeprefix(f"{cache_folder().path}/"))


def _checksum_file(file: Location) -> Location:
    return file.parent / f"{file.name}.crc32"


def _checksum(file: Location) -> bytes:
    value = 0
    with file.open() as stream:
        while chunk := stream.read(BYTES_AT_ONCE):
            value = zlib.crc32(chunk, value)
    return f"{value:08x}\n".encode()
