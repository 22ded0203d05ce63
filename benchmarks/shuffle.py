"""Compares our shuffle with Ray Data's hash shuffle. Both sort the same shards into the same files.

Each runs once to its end. Then it is killed when half of the files are there, and run again.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import ray.data

from benchmarks.counting_store import CountingStore, counting_store
from benchmarks.generate import Texts
from benchmarks.watching import watched
from keblm_ray.cluster.connection import connected
from keblm_ray.cluster.parallel import run_parallel
from keblm_ray.data.shards import (
    KEY,
    BuildTask,
    KeyRange,
    PartitionGroup,
    Shards,
    ShardWriter,
    pending_groups,
    range_reader,
)
from keblm_ray.store import Location, table_fingerprint
from keblm_ray.store.hashing import HASHES

Shuffle = Callable[[Shards, list[Location]], None]
ROWS, WORDS = 5_000_000, 27
"""The texts are as long as descriptions."""


def ours(shards: Shards, files: list[Location]) -> None:
    shares = pending_groups(KeyRange.partitions(shards.size), files, Location.exists)
    with connected():
        run_parallel([partial(_sort_share, shards, share) for share in shares])


def _sort_share(shards: Shards, share: PartitionGroup) -> None:
    with range_reader(shards, share) as read:
        for keys, file in share:
            _store(read(keys), file)


def ray_data(shards: Shards, files: list[Location], on_disk: bool = False) -> None:
    """Shuffles with Ray Data. Rows whose output file exists are dropped as they are read."""
    lows = [keys.low for keys in KeyRange.partitions(shards.size)]
    is_left = np.array([not file.exists() for file in files])

    def numbered(rows: pa.Table) -> pa.Table:
        partition = np.searchsorted(lows, rows[KEY].to_numpy(), "right") - 1
        return rows.append_column("partition", pa.array(partition)).filter(is_left[partition])

    def stored(rows: pa.Table) -> pa.Table:
        _store(rows.drop_columns("partition"), files[rows["partition"][0].as_py()])
        return pa.table({"rows": [len(rows)]})

    with connected():
        context = ray.data.DataContext.get_current()
        context.use_disk_based_hash_shuffle, context.enable_progress_bars = on_disk, False
        paths = [file.path for file, _ in shards.files]
        dataset = ray.data.read_parquet(paths, filesystem=files[0].filesystem)
        dataset = dataset.map_batches(numbered, batch_size=None, batch_format="pyarrow")
        groups = dataset.groupby("partition", num_partitions=int(is_left.sum()))
        groups.map_groups(stored, batch_format="pyarrow").materialize()


def _store(rows: pa.Table, file: Location) -> None:
    file.write_table(rows.sort_by(KEY).drop_columns(KEY), 4096)


CONTENDERS: dict[str, Shuffle] = {
    "ours": ours,
    "ray_data": ray_data,
    "ray_data_on_disk": partial(ray_data, on_disk=True),
}


def compare(texts_of: Texts, scale: float) -> Iterator[dict[str, object]]:
    with counting_store() as store:
        shards = _write_shards(store.root / "shards", round(ROWS * scale), texts_of)
        count = len(KeyRange.partitions(shards.size))
        files = [store.root / f"out/{index:05}.parquet" for index in range(count)]
        for name, shuffle in CONTENDERS.items():
            line = _whole_and_killed(partial(shuffle, shards, files), files, store)
            yield {"shuffle": name, "rows": shards.rows, "partitions": count} | line


def _write_shards(folder: Location, rows: int, texts_of: Texts) -> Shards:
    writer, rng = ShardWriter(folder), np.random.default_rng(0)
    for start in range(0, rows, 10_000):
        lengths = np.full(min(10_000, rows - start), WORDS)
        keys = rng.integers(HASHES, size=len(lengths))
        writer.add("rows", pa.table({"text": texts_of(lengths, rng)}), keys)
    return Shards.of([(folder, writer.flush()["rows"])])


def _to_the_end(
    action: BuildTask, files: list[Location], store: CountingStore
) -> dict[str, object]:
    store.take_counts()
    usage, traffic = watched(action), store.take_total()
    # The same for all contenders, if they are right.
    result = table_fingerprint(files[0].read_table(), files[-1].read_table())
    files[0].parent.delete()
    return {**traffic.as_line(), **usage.as_line(), "result": result}


def _whole_and_killed(
    action: BuildTask, files: list[Location], store: CountingStore
) -> dict[str, object]:
    whole, out = _to_the_end(action, files, store), files[0].parent
    watched(action, each_second=lambda _: len(out.files()) >= len(files) / 2)
    kept = len(out.files())
    return whole | {"kept_after_a_kill": kept, "resumed": _to_the_end(action, files, store)}
