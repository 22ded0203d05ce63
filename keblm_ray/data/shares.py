"""Sharing out a phase's partitions, so that reads grow no faster than the data.

Every shard has rows of every partition. With a task for each partition, reads would grow with the
square of the data. So a phase has at most `TASKS` tasks, and each has a share of neighbouring
partitions. It reads its stretch of each shard once, into a temporary file, and then works through
its partitions. Each of those is stored when it is done.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryFile, gettempdir
from threading import Lock
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from keblm_ray.data.shards import KEY, READERS, KeyRange, Shards, read_range
from keblm_ray.store import Location, in_threads

TASKS = 16
"""The most in a phase, and so how often a shard is opened. Each time costs three requests, a
footer, and a row group that is also its neighbour's."""


class Target(NamedTuple):
    """A partition that is still to be made."""

    keys: KeyRange
    place: Location
    """Where its result goes."""


Share = list[Target]
Reader = Callable[[KeyRange], pa.Table]


def shares_left(
    ranges: Sequence[KeyRange], places: Sequence[Location], is_done: Callable[[Location], object]
) -> list[Share]:
    """One for each task. No share grows when others are done, so its stretch stays short."""
    shares: dict[int, Share] = defaultdict(list)
    for index, done in enumerate(in_threads(is_done, places)):
        if not done:
            shares[index * TASKS // len(ranges)].append(Target(ranges[index], places[index]))
    return list(shares.values())


@contextmanager
def reading(shards: Shards, share: Share, schema: pa.Schema | None = None) -> Iterator[Reader]:
    """Gives for each range of the share what `Shards.read` does."""
    if len(share) == 1:
        yield partial(shards.read, schema=schema)
        return
    stretch = KeyRange(share[0].keys.low, share[-1].keys.high)
    # It has no name, so a kill leaves nothing. With a buffer, closing a full one would fail too.
    with TemporaryFile(buffering=0) as file:
        spool = _Spool(file, [target.keys for target in share])
        own = shards.files_with(stretch)
        pieces = in_threads(lambda shard: spool.add(read_range(shard, stretch)), own, READERS)
        empty = shards.empty(schema)

        def read(keys: KeyRange) -> pa.Table:
            tables = (spool.read(of_shard[keys]) for of_shard in pieces if keys in of_shard)
            return pa.concat_tables([empty, *tables], promote_options="permissive")

        yield read


class _Piece(NamedTuple):
    """The bytes in a spool that hold one shard's rows of one range."""

    start: int
    size: int


class _Spool:
    """A file to which threads add rows, cut by range."""

    def __init__(self, file: IO[bytes], ranges: list[KeyRange]) -> None:
        self._file, self._ranges, self._lock = file, ranges, Lock()

    def add(self, table: pa.Table) -> dict[KeyRange, _Piece]:
        """`table` is sorted by its key."""
        keys = table[KEY].to_numpy()
        starts = np.searchsorted(keys, [each.low for each in self._ranges], "left")
        stops = np.searchsorted(keys, [each.high for each in self._ranges], "right")
        return {
            own: self._append(_packed(table.slice(start, stop - start)))
            for own, start, stop in zip(self._ranges, starts, stops, strict=True)
            if stop > start
        }

    def read(self, piece: _Piece) -> pa.Table:
        self._file.seek(piece.start)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return pa.ipc.open_stream(self._file.read(piece.size), options=options).read_all()

    def _append(self, content: pa.Buffer) -> _Piece:
        with self._lock:
            start, rest = self._file.tell(), memoryview(content)
            try:
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError as error:
                raise OSError(
                    f"A temporary file in {gettempdir()} could not be written: {error}. Free some "
                    "space there, or set TMPDIR to another folder."
                ) from None
            return _Piece(start, len(content))


def _packed(table: pa.Table) -> pa.Buffer:
    packed = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(packed, table.schema, options=options) as writer:
        writer.write_table(table)
    return packed.getvalue()
