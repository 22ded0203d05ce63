import numpy as np
import pyarrow as pa
import pytest

from keblm_ray.data import shards
from keblm_ray.data.shards import KeyRange, Shards, ShardWriter
from keblm_ray.store import Location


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
