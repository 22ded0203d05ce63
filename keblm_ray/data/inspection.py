"""Reads a source's tables for `keblm inspect`, in bounded memory and without a run or Ray.

A run's shards are large, since an object store charges for each request. Here rows go straight to
a local spill in small buckets, which is as fast and needs half the memory.
"""

import math
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa

from keblm_ray.data.shards import KEY, KeyRange, SortedWriter, Spill, SpillIndex
from keblm_ray.sources.base import ReadResult, Source
from keblm_ray.sources.tables import Tally
from keblm_ray.store.hashing import quick_hashes

HELD_BYTES = 16 << 20
"""About this much is in memory at a time, for a source of up to 256 times as much."""
BUCKETS = [KeyRange(bucket, bucket) for bucket in range(256)]


class _BucketWriter(SortedWriter):
    """Takes the raw rows of one input, and spills them by bucket once they pass `HELD_BYTES`."""

    def __init__(self, spill: Spill) -> None:
        super().__init__(HELD_BYTES)
        self.total_bytes, self._spill = 0, spill
        self._indexes: dict[str, list[SpillIndex]] = defaultdict(list)

    def add_by_id(self, name: str, rows: pa.Table) -> None:
        self.total_bytes += rows.nbytes
        self.add(name, rows, (quick_hashes(rows.column(0)) % len(BUCKETS)).astype(np.uint8))

    def batches(self, buckets: list[KeyRange]) -> Iterator[tuple[str, pa.Table]]:
        """Yields the buckets' rows, or all rows in the file's order if none were spilled."""
        spilled = {name: self._spill.read(found, *buckets) for name, found in self._indexes.items()}
        for name, tables in (spilled or self.held).items():
            yield from ((name, table.drop_columns(KEY)) for table in tables)

    def _write(self, name: str, table: pa.Table) -> None:
        self._indexes[name].append(self._spill.write(table))


def read_partitions(source: Source) -> Generator[ReadResult, None, None]:
    """Yields the tables of some ids at a time, with tallies that add up to the source's.

    A small source is one partition, in the order of its files.
    """
    source.check()
    with closing(Spill(BUCKETS, compression=None)) as spill:
        writers, tally, size = list[_BucketWriter](), Tally(), 0
        for input in source.inputs():
            writer = _BucketWriter(spill)
            parsed = source.stream(input, writer.add_by_id)
            tally += parsed
            if not parsed.skipped:
                writers.append(writer)
                size += writer.total_bytes
            for writer in writers if size >= HELD_BYTES else ():
                writer.write_held()
        partitions = min(len(BUCKETS), max(1, math.ceil(size / HELD_BYTES)))
        for part in np.array_split(range(len(BUCKETS)), partitions):
            buckets = BUCKETS[part[0] : part[-1] + 1]
            batches = (batch for writer in writers for batch in writer.batches(buckets))
            yield source.settle_batches(batches, tally)
            tally = Tally()
