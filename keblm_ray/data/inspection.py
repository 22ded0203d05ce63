"""A source's tables without a run or Ray, a range of ids at a time, for `keblm inspect`."""

from collections.abc import Generator, Iterator
from functools import partial
from itertools import count
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from keblm_ray.data.shards import KEY, KeyRange, Shard, Shards, ShardWriter
from keblm_ray.sources.base import Reading, Source
from keblm_ray.sources.tally import Tally
from keblm_ray.store import Location

PLACE = "place"
"""A raw row's place in its batch, and the batch's among all, which restore the files' order."""


def partitions_of(source: Source) -> Generator[Reading, None, None]:
    """Their tallies add up to the source's. A source that is small is one, in its files' order."""
    source.check()
    with TemporaryDirectory(prefix="keblm-") as scratch:
        written, tally, batches = list[tuple[Location, dict[str, list[Shard]]]](), Tally(), count()
        for number, input in enumerate(source.inputs()):
            writer = ShardWriter(Location.of(scratch) / str(number))
            own = source.stream(input, partial(_add_numbered, writer, batches))
            written.append((writer.folder, {} if own.skipped else writer.flush()))
            tally += own
        raw = {
            name: Shards.of((folder, shards.get(name, [])) for folder, shards in written)
            for name in source.raw
        }
        for keys in KeyRange.partitions(sum(each.size for each in raw.values())):
            rows = {name: _in_order(raw[name], keys, own) for name, own in source.raw.items()}
            tables = source.settle(rows, tally)
            yield Reading({name: tables[name] for name in source.tables}, tally)
            tally = Tally()


def _add_numbered(writer: ShardWriter, batches: Iterator[int], name: str, rows: pa.Table) -> None:
    places = next(batches) << 32 | np.arange(len(rows))
    writer.add(name, rows.append_column(PLACE, pa.array(places)))


def _in_order(shards: Shards, keys: KeyRange, schema: pa.Schema) -> pa.Table:
    rows = shards.read(keys, schema.append(pa.field(PLACE, pa.int64())))
    return rows.sort_by(PLACE).drop_columns([PLACE, KEY])
