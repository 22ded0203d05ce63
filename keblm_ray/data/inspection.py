"""A source's tables without a run or Ray, some ids at a time, for `keblm inspect`.

A run's shards are large, since an object store charges for each request. On a local disk, small
buckets are as fast, and need half the memory.
"""

import math
from collections import defaultdict
from collections.abc import Generator, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from keblm_ray.sources.base import Reading, Source
from keblm_ray.sources.tally import Tally
from keblm_ray.store import hashes

HELD_BYTES = 16 << 20
"""About how much is in memory at a time, for a source of up to `BUCKETS` times as much."""
BUCKETS = 256


class _Spill:
    """An input's raw rows. Past `HELD_BYTES`, they go to files with a batch for each bucket."""

    def __init__(self, prefix: Path) -> None:
        self.prefix, self.size, self.held_size = prefix, 0, 0
        self.held: dict[str, list[pa.Table]] = defaultdict(list)
        self.files: dict[str, list[str]] = defaultdict(list)

    def add(self, name: str, rows: pa.Table) -> None:
        self.held[name].append(rows)
        self.size, self.held_size = self.size + rows.nbytes, self.held_size + rows.nbytes
        if self.held_size > HELD_BYTES:
            self.flush()

    def flush(self) -> None:
        while self.held:
            name, batches = self.held.popitem()
            if rows := pa.concat_tables(batches):
                self.files[name].append(f"{self.prefix}-{name}-{len(self.files[name])}.arrow")
                _write_by_bucket(rows, self.files[name][-1])
        self.held_size = 0


def partitions_of(source: Source) -> Generator[Reading, None, None]:
    """Their tallies add up to the source's. A small source is one, in the order of its files."""
    source.check()
    with TemporaryDirectory(prefix="keblm-") as scratch:
        spills, tally, size = list[_Spill](), Tally(), 0
        for number, input in enumerate(source.inputs()):
            spill = _Spill(Path(scratch, str(number)))
            own = source.stream(input, spill.add)
            tally += own
            if not own.skipped:
                spills.append(spill)
                size += spill.size
            for each in spills if size > HELD_BYTES else ():
                each.flush()
        parts = min(BUCKETS, max(1, math.ceil(size / HELD_BYTES)))
        for buckets in np.array_split(range(BUCKETS), parts):
            raw = {
                name: pa.concat_tables([schema.empty_table(), *_rows(spills, name, buckets)])
                for name, schema in source.raw.items()
            }
            tables = source.settle(raw, tally)
            yield Reading({name: tables[name] for name in source.tables}, tally)
            tally = Tally()


def _write_by_bucket(rows: pa.Table, file: str) -> None:
    """A row's bucket follows from its id. Within one, rows keep their order."""
    buckets = (hashes(rows.column(0)) % BUCKETS).astype(np.uint8)
    order = np.argsort(buckets, kind="stable")
    [batch] = rows.take(order).combine_chunks().to_batches()
    starts = np.searchsorted(buckets[order], range(BUCKETS + 1))
    with pa.ipc.new_file(file, rows.schema) as writer:
        for bucket in range(BUCKETS):
            writer.write_batch(batch[starts[bucket] : starts[bucket + 1]])


def _rows(spills: list[_Spill], name: str, buckets: np.ndarray) -> Iterator[pa.Table]:
    for spill in spills:
        yield from spill.held.get(name, ())
        for file in spill.files[name]:
            with pa.OSFile(file) as stream:
                batches = map(pa.ipc.open_file(stream).get_batch, buckets.tolist())
                yield pa.Table.from_batches(list(batches))
