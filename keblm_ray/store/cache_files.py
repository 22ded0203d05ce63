"""Tells whether a file of the cache is still as it was written, so that it can be made again.

Each file has a checksum beside it. CRC-32 finds any flipped bit, in a third of SHA-256's time.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from keblm_ray.store.location import Location
from keblm_ray.store.transfers import without_retries

BYTES_AT_ONCE = 2**20


def write_checksum(file: Location) -> None:
    """Marks a file that has just been written as whole."""
    _checksum_file(file).write_bytes(_checksum(file))


def is_whole(file: Location) -> bool:
    """Returns false if the file or its checksum is missing, unreadable or damaged."""
    try:
        return _checksum_file(file).read_bytes() == _checksum(file)
    except OSError:
        return False


@contextmanager
def writing_cache() -> Iterator[None]:
    """Says at once what to do if the cache cannot be written."""
    try:
        with without_retries():
            yield
    except OSError as error:
        problem = f"Cannot write the cache. Set KEBLM_CACHE to another folder. {error}"
        raise OSError(problem) from None


def _checksum_file(file: Location) -> Location:
    return file.parent / f"{file.name}.crc32"


def _checksum(file: Location) -> bytes:
    value = 0
    with file.open() as stream:
        while chunk := stream.read(BYTES_AT_ONCE):
            value = zlib.crc32(chunk, value)
    return f"{value:08x}\n".encode()
