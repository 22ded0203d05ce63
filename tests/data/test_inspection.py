import gzip
import tracemalloc

import pyarrow as pa
import pytest

from keblm_ray.data import inspection
from keblm_ray.data.inspection import read_partitions
from keblm_ray.sources import tables
from keblm_ray.sources.table import Table
from keblm_ray.sources.tables import Tally


def write_names(file, rows):
    lines = "".join(f"{id},{name}\n" for id, name in [("concept_id", "name"), *rows])
    file.write_bytes(gzip.compress(lines.encode()))


@pytest.mark.parametrize("held", [2000, 20_000, 60_000, 10**6])
def test_partitions_have_each_concept_once_and_nothing_of_a_cut_file(tmp_path, monkeypatch, held):
    monkeypatch.setattr(inspection, "HELD_BYTES", held)
    monkeypatch.setattr(tables, "BATCH", 50)
    for stem in "abc":
        write_names(tmp_path / f"{stem}.csv.gz", [(n % 700, f"{stem} {n}") for n in range(2000)])
    (cut := tmp_path / "b.csv.gz").write_bytes(cut.read_bytes()[:-20])

    parts = list(read_partitions(Table(path=str(tmp_path), skip_bad_files=True)))
    assert (len(parts) == 1) == (held == 10**6)
    concepts = pa.concat_tables(part.tables["concepts"] for part in parts).to_pylist()
    assert sorted((int(row["concept_id"]), row["name"]) for row in concepts) == [
        (n, f"a {n}") for n in range(700)
    ]
    tally = sum((part.tally for part in parts), Tally())
    assert (tally.records, len(tally.skipped)) == (4000, 1)
    assert sum(len(part.tables["names"]) for part in parts) == 4000


def test_a_large_source_is_never_in_memory_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "HELD_BYTES", 200_000)
    monkeypatch.setattr(tables, "BATCH", 100)
    write_names(tmp_path / "a.csv.gz", [(n, "x" * 1000) for n in range(10_000)])
    before, peak, rows = pa.total_allocated_bytes(), 0, 0
    tracemalloc.start()  # What is read from the spill lies in Python's memory, not in Arrow's.
    try:
        for part in read_partitions(Table(path=str(tmp_path))):
            held = pa.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[0]
            peak, rows = max(peak, held), rows + len(part.tables["names"])
    finally:
        tracemalloc.stop()
    assert rows == 10_000
    assert peak < 5_000_000
