"""Stores tables as Parquet shards that are sorted by a hash, and shares out the work on them.

Any range of hashes can be read from such files alone, which gives joins, de-duplication and
shuffling in bounded memory. Tasks write shards knowing nothing of each other. In the next phase of
a build, tasks each take ranges, and so get all the rows with those keys.

Every shard has rows of every partition, so with a task for each partition, reads would grow with
the square of the data. A phase therefore has at most `TASKS` tasks, each with a group of
neighbouring partitions. A task reads its stretch of each shard once, into a `Spill`.

A task stores each result, and then a record. So no rows pass through the driver, and a build that
was interrupted asks only for the partitions that have no record.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, zip_longest
from tempfile import TemporaryFile, gettempdir
from threading import Lock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from keblm_ray.store import Location, hashes, thread_map
from keblm_ray.store.hashing import HASHES

KEY = "key"
PARTITION_BYTES = 48 << 20
"""A task reads or buffers about this much. Its peak memory is several times that."""
ROW_GROUP_BYTES = 256 << 10
"""No less than this can be read of a shard."""
READERS = 8
"""A task reads this many shards at once."""
TASKS = 16
"""A phase has at most this many tasks, and so opens a shard that often. Each time costs three
requests, a footer, and a row group that is also its neighbour's."""

BuildTask = Callable[[], None]
Runner = Callable[[list[BuildTask]], object]
"""A runner calls some tasks, here or on Ray, and returns when all are done."""
Build = Iterator[list[BuildTask]]
"""A build yields the tasks of each phase, and is resumed only when they have all ended."""


def side_by_side(builds: Iterable[Build]) -> Build:
    """Yields the first phases of all builds as one, then all second ones, and so on."""
    for phases in zip_longest(*builds):
        yield [task for tasks in phases for task in tasks or []]


def run_builds(builds: Iterable[Build], run: Runner) -> None:
    for tasks in side_by_side(builds):
        run(tasks)


def run_here(tasks: list[BuildTask]) -> None:
    """Runs tasks in this process, which is quicker for little data than starting Ray."""
    for task in tasks:
        task()


@dataclass(frozen=True)
class KeyRange:
    """Covers the hashes from `low` to `high`, both included."""

    low: int = 0
    high: int = HASHES - 1

    @classmethod
    def partitions(cls, size: float) -> list["KeyRange"]:
        """Cuts all hashes into enough ranges for `size` bytes."""
        count = max(1, math.ceil(size / PARTITION_BYTES))
        bounds = (HASHES * index // count for index in range(count + 1))
        return [cls(low, above - 1) for low, above in pairwise(bounds)]


class Shard(BaseModel):
    """Records one file, with its lowest and its highest key."""

    file: str
    rows: int
    size: int
    """Its rows take this many bytes in memory."""
    low: int
    high: int


@dataclass(frozen=True)
class Shards:
    """Holds one table, which lies in any number of files."""

    files: tuple[tuple[Location, Shard], ...]

    @classmethod
    def of(cls, folders: Iterable[tuple[Location, list[Shard]]]) -> "Shards":
        files = ((folder / shard.file, shard) for folder, shards in folders for shard in shards)
        return cls(tuple(files))

    @property
    def rows(self) -> int:
        return sum(shard.rows for _, shard in self.files)

    @property
    def size(self) -> int:
        return sum(shard.size for _, shard in self.files)

    def read(self, keys: KeyRange, schema: pa.Schema | None = None) -> pa.Table:
        """Returns the rows with their `KEY`. Those of one key are in the order of writing."""
        tables = thread_map(partial(_read_range, keys=keys), self.files_with(keys), READERS)
        return pa.concat_tables([self.empty(schema), *tables], promote_options="permissive")

    def files_with(self, keys: KeyRange) -> list[Location]:
        filled = ((file, shard) for file, shard in self.files if shard.rows)
        return [file for file, shard in filled if shard.low <= keys.high and shard.high >= keys.low]

    def empty(self, schema: pa.Schema | None) -> pa.Table:
        """Returns a table without rows, by default with the columns of the first file."""
        if schema is None:
            return self.files[0][0].from_table(lambda first: first.schema_arrow.empty_table())
        return schema.append(pa.field(KEY, pa.int64())).empty_table()


class SortedWriter(ABC):
    """Holds rows of some tables, and writes each table sorted by key when it has `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.held: dict[str, list[pa.Table]] = defaultdict(list)
        self._limit, self._size = limit, 0

    def add(self, name: str, table: pa.Table, keys: np.ndarray | None = None) -> None:
        """Adds rows to a table. By default, a row's key is the hash of its first column."""
        keys = hashes(table.column(0)) if keys is None else keys
        self.held[name].append(table.append_column(KEY, pa.array(keys)))
        self._size += table.nbytes
        if self._size >= self._limit:
            self.write_held()

    def write_held(self) -> None:
        while self.held:
            name, batches = self.held.popitem()
            table = pa.concat_tables(batches)
            self._write(name, table.take(_stable_order(table[KEY].to_numpy())))
        self._size = 0

    @abstractmethod
    def _write(self, name: str, table: pa.Table) -> None: ...


class ShardWriter(SortedWriter):
    """Writes a shard of each table to a folder whenever the rows that it has fill a partition."""

    def __init__(self, folder: Location) -> None:
        super().__init__(PARTITION_BYTES)
        self.folder = folder
        self._written: dict[str, list[Shard]] = defaultdict(list)

    def flush(self) -> dict[str, list[Shard]]:
        """Writes what is left, and returns all shards of each table."""
        self.write_held()
        return dict(self._written)

    def _write(self, name: str, table: pa.Table) -> None:
        written = self._written[name]
        file, keys = f"{name}-{len(written):05}.parquet", table[KEY].to_numpy()
        group = math.ceil(ROW_GROUP_BYTES * len(table) / max(1, table.nbytes))
        (self.folder / file).write_table(table, max(1, group), statistics=[KEY], plain=True)
        low, high = (int(keys[0]), int(keys[-1])) if len(keys) else (0, 0)
        written.append(Shard(file=file, rows=len(table), size=table.nbytes, low=low, high=high))


SpillIndex = dict[KeyRange, tuple[int, int]]
"""An index has the offset and the size in a spill of one table's rows of each range."""


class Spill:
    """Threads write tables to this temporary file, which are then read by range of keys."""

    def __init__(self, ranges: Sequence[KeyRange], compression: str | None) -> None:
        self._ranges, self._compression, self._lock = ranges, compression, Lock()
        # It has no name, so a kill leaves nothing. With a buffer, closing a full one would fail.
        self._file = TemporaryFile(buffering=0)  # noqa: SIM115

    def write(self, table: pa.Table) -> SpillIndex:
        """Appends a table that is sorted by its key. All writes come before the first read."""
        keys = table[KEY].to_numpy()
        starts = np.searchsorted(keys, [bounds.low for bounds in self._ranges], "left")
        stops = np.searchsorted(keys, [bounds.high for bounds in self._ranges], "right")
        return {
            bounds: self._append(table.slice(start, stop - start))
            for bounds, start, stop in zip(self._ranges, starts, stops, strict=True)
            if stop > start
        }

    def read(self, indexes: Iterable[SpillIndex], *ranges: KeyRange) -> Iterator[pa.Table]:
        """Yields the rows of those ranges, table by table."""
        options = pa.ipc.IpcReadOptions(use_threads=False)
        for start, size in (index[keys] for index in indexes for keys in ranges if keys in index):
            self._file.seek(start)
            yield pa.ipc.open_stream(self._file.read(size), options=options).read_all()

    def close(self) -> None:
        self._file.close()

    def _append(self, table: pa.Table) -> tuple[int, int]:
        packed = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression=self._compression, use_threads=False)
        with pa.ipc.new_stream(packed, table.schema, options=options) as writer:
            writer.write_table(table)
        with self._lock:
            start, rest = self._file.tell(), memoryview(packed.getvalue())
            try:
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError as error:
                raise OSError(
                    f"A temporary file in {gettempdir()} could not be written: {error}. Free some "
                    "space there, or set TMPDIR to another folder."
                ) from None
            return start, self._file.tell() - start


PartitionGroup = list[tuple[KeyRange, Location]]
"""A group has the ranges whose results are still to be made, each with the place for that."""


def pending_groups(
    ranges: Sequence[KeyRange], places: Sequence[Location], is_done: Callable[[Location], object]
) -> list[PartitionGroup]:
    """Returns a group for each task. None grows when others are done, so its stretch is short."""
    groups: dict[int, PartitionGroup] = defaultdict(list)
    for index, done in enumerate(thread_map(is_done, places)):
        if not done:
            groups[index * TASKS // len(ranges)].append((ranges[index], places[index]))
    return list(groups.values())


@contextmanager
def range_reader(
    shards: Shards, group: PartitionGroup, schema: pa.Schema | None = None
) -> Iterator[Callable[[KeyRange], pa.Table]]:
    """Gives a function that returns for each range of the group what `Shards.read` does."""
    if len(group) == 1:
        yield partial(shards.read, schema=schema)
        return
    ranges = [keys for keys, _ in group]
    stretch = KeyRange(ranges[0].low, ranges[-1].high)
    with closing(Spill(ranges, "zstd")) as spill:
        files, empty = shards.files_with(stretch), shards.empty(schema)
        indexes = thread_map(lambda file: spill.write(_read_range(file, stretch)), files, READERS)
        yield lambda keys: pa.concat_tables(
            [empty, *spill.read(indexes, keys)], promote_options="permissive"
        )


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """Does a stable `argsort` in a third of the time.

    Sorting plain numbers is far quicker. So each row's number first replaces its key's lowest bits,
    which leaves the stable sort almost nothing to move.
    """
    if keys.dtype != np.int64:
        return np.argsort(keys, kind="stable")
    low_bits = (1 << len(keys).bit_length()) - 1
    order = np.sort(keys & ~low_bits | np.arange(len(keys))) & low_bits
    return order[np.argsort(keys[order], kind="stable")]


def _read_range(file: Location, keys: KeyRange) -> pa.Table:
    def read(shard: pq.ParquetFile) -> pa.Table:
        groups, metadata = range(shard.num_row_groups), shard.metadata

        def bounds(group: int) -> pq.Statistics:
            return metadata.row_group(group).column(metadata.num_columns - 1).statistics

        start = bisect_left(groups, keys.low, key=lambda group: bounds(group).max)
        stop = bisect_right(groups, keys.high, key=lambda group: bounds(group).min)
        table = shard.read_row_groups(groups[start:stop], use_threads=False)
        found = table[KEY].to_numpy()
        return table.filter((found >= keys.low) & (found <= keys.high))  # The copy frees the rest.

    return file.from_table(read)
