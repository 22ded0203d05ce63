from tempfile import gettempdir

import numpy as np
import pyarrow as pa
import pytest

from keblm_ray.data import shards
from keblm_ray.data.shards import KeyRange, Shards, ShardWriter, pending_groups, range_reader
from keblm_ray.store import Location
from tests.project import full_disk

RANGES = [KeyRange(low, low + 9) for low in range(0, 200, 10)]


@pytest.mark.parametrize("seed", range(10))
def test_each_id_is_in_one_partition_with_all_its_rows_in_order(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(shards, "PARTITION_BYTES", int(rng.integers(500, 3000)))
    monkeypatch.setattr(shards, "ROW_GROUP_BYTES", int(rng.integers(50, 500)))
    table = pa.table({"id": rng.integers(80, size=600).astype(str), "place": np.arange(600)})
    writer = ShardWriter(folder := Location.of(tmp_path))
    for places in np.split(np.arange(600), np.sort(rng.integers(600, size=12))):
        writer.add("rows", table.take(places))
    written = Shards.of([(folder, writer.flush()["rows"])])
    assert written.rows == 600
    assert len(written.files) > 2

    found = {}
    for keys in KeyRange.partitions(written.size):
        own = {}
        for row in written.read(keys).to_pylist():
            own.setdefault(row["id"], []).append(row["place"])
        assert not own.keys() & found.keys()
        assert len(own) < 50
        found |= own
    ids = table["id"].to_pylist()
    assert found == {id: [place for place in range(600) if ids[place] == id] for id in ids}


@pytest.fixture
def rows():
    """Keys fall on the ends of ranges too, and some ranges have none."""
    keys = np.random.default_rng(0).integers(170, size=600).tolist()
    return [{"place": place, "key": key} for place, key in enumerate(keys)]


@pytest.fixture
def written(tmp_path, monkeypatch, rows):
    monkeypatch.setattr(shards, "PARTITION_BYTES", 400)
    monkeypatch.setattr(shards, "ROW_GROUP_BYTES", 100)
    writer, table = ShardWriter(folder := Location.of(tmp_path)), pa.Table.from_pylist(rows)
    for start in range(0, len(table), 25):
        part = table.slice(start, 25)
        writer.add("rows", part.select(["place"]), part["key"].to_numpy())
    return Shards.of([(folder, writer.flush()["rows"])])


@pytest.mark.parametrize("tasks", [1, 3, 15, 50])
@pytest.mark.parametrize("done", [(), (0, 1, 4, 9, 19)])
def test_each_range_that_is_left_gets_its_rows_in_order(written, rows, monkeypatch, tasks, done):
    monkeypatch.setattr(shards, "TASKS", tasks)
    left, found = pending_groups(RANGES, range(20), lambda place: place in done), {}
    assert len(left) <= tasks
    for group in left:
        with range_reader(written, group) as read:
            found |= {place: read(keys).sort_by("key").to_pylist() for keys, place in group}
    in_order = sorted(rows, key=lambda row: row["key"])
    assert found == {
        place: [row for row in in_order if row["key"] // 10 == place]
        for place in range(20)
        if place not in done
    }


def test_a_full_temporary_folder_is_named(written, monkeypatch):
    monkeypatch.setattr(shards, "TASKS", 1)
    [group] = pending_groups(RANGES, range(20), lambda place: False)
    message = f"{gettempdir()} could not be written.*TMPDIR"
    with pytest.raises(OSError, match=message), full_disk(1000), range_reader(written, group):
        pass
