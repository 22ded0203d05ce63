"""Cuts a large file into slices, each of which reads as a small file of the same format.

A slice is the file's head, then some of its lines, and then what ends such a file. Its line numbers
are its own, so an error in it is worded by reading the whole file again.
"""

import io
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, Any, NamedTuple

from keblm_ray.sources.reading.files import InputFile, open_archive

BLOCK_BYTES = 1 << 20
MOST_SLICES_OF_AN_ENTRY = 4
"""Each slice of an archive's entry must unpack all that comes before it."""


class Cuts(NamedTuple):
    """Says where a file may be cut, and what makes a slice whole."""

    head: bytes
    boundary: bytes = b""
    """A slice may begin at a line whose start fits this regular expression."""
    tail: bytes = b""


@dataclass(frozen=True, kw_only=True)
class FileSlice(InputFile):
    """Has the lines from the first boundary past the byte `begin` to the first past `end`."""

    cuts: Cuts
    begin: int
    end: float

    @property
    def whole(self) -> InputFile:
        return InputFile(self.location, self.entry, self.encoding)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self.whole.open() as stream:
            yield io.BufferedReader(_Joined(self._chunks(stream)))

    def _chunks(self, stream: IO[bytes]) -> Iterator[bytes]:
        is_boundary, position = re.compile(self.cuts.boundary).match, self.begin
        is_inside, starts_line = position == 0, False
        if not is_inside:
            yield self.cuts.head
            _skip(stream, position)
        while True:
            left = int(min(BLOCK_BYTES, self.end - position)) if is_inside else 0
            if not (chunk := stream.read(left) if left > 0 else stream.readline(BLOCK_BYTES)):
                if is_inside:  # It has the file's own end, or shows that the file is cut short.
                    return
                break
            if left <= 0 and starts_line and is_boundary(chunk):
                if position > self.end:
                    break
                is_inside = True
            if is_inside:
                yield chunk
            position, starts_line = position + len(chunk), chunk.endswith(b"\n")
        yield self.cuts.tail


def portions(
    files: Sequence[InputFile], size: float, find_cuts: Callable[[InputFile], Cuts | None]
) -> list[list[InputFile]]:
    """Divides files, in their order, into portions of about `size` bytes.

    Small files share a portion. A large one is sliced, if it is not compressed or lies in a zip
    archive, and `find_cuts` says how.
    """
    if size == math.inf:
        return [list(files)] if files else []
    found, room = list[list[InputFile]](), 0.0
    for file in files:
        total = plain_size(file)
        if total > size and file.plain_name == file.name and (cuts := find_cuts(file)):
            found += [[part] for part in _slices(file, total, size, cuts)]
            room = 0
        elif total < room:
            found[-1].append(file)
            room -= total
        else:
            found.append([file])
            room = size - total
    return found


def plain_size(file: InputFile) -> int:
    """Returns the size that a file has outside its archive."""
    if file.entry:
        return open_archive(file.location).getinfo(file.entry).file_size
    return file.stored_size()


def _slices(file: InputFile, total: int, size: float, cuts: Cuts) -> Iterator[FileSlice]:
    count = min(math.ceil(total / size), MOST_SLICES_OF_AN_ENTRY if file.entry else total)
    head = len(cuts.head)
    starts = [head + (total - head) * index // count for index in range(1, count)]
    for begin, end in pairwise([0, *starts, math.inf]):
        place = file.location, file.entry, file.encoding
        yield FileSlice(*place, cuts=cuts, begin=int(begin), end=end)


def _skip(stream: IO[bytes], count: int) -> None:
    if stream.seekable():
        stream.seek(count)
        return
    while count and (block := stream.read(min(count, BLOCK_BYTES))):
        count -= len(block)


class _Joined(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count
