"""Parquet files that are sorted by a hash, so that any range of hashes can be read from them alone.

That one property gives us joins, de-duplication and shuffling in bounded memory. Tasks write shards
knowing nothing of each other. Later tasks each take a range, and so get all the rows with its keys.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from keblm_ray.store import Location, hashes, in_threads
from keblm_ray.store.hashing import HASHES

KEY = "key"
PARTITION_BYTES = 48 << 20
"""About how much one task reads or buffers. Its peak memory is several times that."""
ROW_GROUP_BYTES = 256 << 10
"""The least that can be read of a shard."""
READERS = 8
"""The shards that a task reads at once."""


@dataclass(frozen=True)
class KeyRange:
    """The hashes from `low` to `high`, both included."""

    low: int = 0
    high: int = HASHES - 1

    @classmethod
    def partitions(cls, size: float) -> list["KeyRange"]:
        """Enough ranges for `size` bytes."""
        count = max(1, math.ceil(size / PARTITION_BYTES))
        bounds = (HASHES * index // count for index in range(count + 1))
        return [cls(low, above - 1) for low, above in pairwise(bounds)]

    def meets(self, low: int, high: int) -> bool:
        return low <= self.high and high >= self.low


class Shard(BaseModel):
    file: str
    rows: int
    size: int
    """Bytes in memory."""
    low: int
    high: int


@dataclass(frozen=True)
class Shards:
    """One table, in any number of files."""

    files: tuple[tuple[Location, Shard], ...]

    @classmethod
    def of(cls, folders: Iterable[tuple[Location, list[Shard]]]) -> "Shards":
        return cls(tuple((folder / each.file, each) for folder, own in folders for each in own))

    @property
    def rows(self) -> int:
        return sum(shard.rows for _, shard in self.files)

    @property
    def size(self) -> int:
        return sum(shard.size for _, shard in self.files)

    def read(self, keys: KeyRange, schema: pa.Schema | None = None) -> pa.Table:
        """With their `KEY`. Rows with one key are in the order in which they were written."""
        tables = in_threads(partial(read_range, keys=keys), self.files_with(keys), READERS)
        return pa.concat_tables([self.empty(schema), *tables], promote_options="permissive")

    def files_with(self, keys: KeyRange) -> list[Location]:
        return [file for file, each in self.files if each.rows and keys.meets(each.low, each.high)]

    def empty(self, schema: pa.Schema | None) -> pa.Table:
        """By default with the columns of the first file."""
        if schema is None:
            return self.files[0][0].from_table(lambda first: first.schema_arrow.empty_table())
        return schema.append(pa.field(KEY, pa.int64())).empty_table()


class ShardWriter:
    """Buffers rows of some tables, and writes a shard of each whenever they fill a partition."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._buffers: dict[str, list[pa.Table]] = defaultdict(list)
        self._written: dict[str, list[Shard]] = defaultdict(list)
        self._size = 0

    def add(self, name: str, table: pa.Table, keys: np.ndarray | None = None) -> None:
        """By default, a row's key is the hash of its first column."""
        keys = hashes(table.column(0)) if keys is None else keys
        self._buffers[name].append(table.append_column(KEY, pa.array(keys)))
        self._size += table.nbytes
        if self._size >= PARTITION_BYTES:
            self.flush()

    def flush(self) -> dict[str, list[Shard]]:
        """Returns all that has been written."""
        while self._buffers:
            name, batches = self._buffers.popitem()
            table, written = pa.concat_tables(batches).sort_by(KEY), self._written[name]
            file, keys = f"{name}-{len(written):05}.parquet", table[KEY].to_numpy()
            group = math.ceil(ROW_GROUP_BYTES * len(table) / max(1, table.nbytes))
            (self.folder / file).write_table(table, max(1, group), statistics=[KEY])
            low, high = (int(keys[0]), int(keys[-1])) if len(keys) else (0, 0)
            written.append(Shard(file=file, rows=len(table), size=table.nbytes, low=low, high=high))
        self._size = 0
        return dict(self._written)


def read_range(shard: Location, keys: KeyRange) -> pa.Table:
    return shard.from_table(partial(_read, keys=keys))


def _read(shard: pq.ParquetFile, keys: KeyRange) -> pa.Table:
    groups, metadata = range(shard.num_row_groups), shard.metadata

    def bounds(group: int) -> pq.Statistics:
        return metadata.row_group(group).column(metadata.num_columns - 1).statistics

    start = bisect_left(groups, keys.low, key=lambda group: bounds(group).max)
    stop = bisect_right(groups, keys.high, key=lambda group: bounds(group).min)
    table = shard.read_row_groups(groups[start:stop], use_threads=False)
    own = table[KEY].to_numpy()
    return table.filter((own >= keys.low) & (own <= keys.high))  # A copy: the rest is freed.
