import pyarrow as pa

from keblm_ray.store import hashes, hashing
from keblm_ray.store.hashing import row_hashes


def test_the_hash_never_changes():
    """The value is `printf HP:0000001 | b2sum -l 64`."""
    digest = int.from_bytes(bytes.fromhex("9f7d99286fecd648"), "little")
    assert hashes(pa.array(["HP:0000001"])).tolist() == [digest >> 1]


def test_blocks_and_repeats_change_nothing(monkeypatch):
    monkeypatch.setattr(hashing, "BLOCK", 4)
    texts = [*"abracadabra", "", "é"]
    alone = [hashes(pa.array([text]))[0] for text in texts]
    assert hashes(pa.chunked_array([texts[:3], texts[3:]])).tolist() == alone


def test_cells_do_not_run_together():
    assert len(set(row_hashes(pa.table({"a": [1, 11, 1], "b": ["12", "2", "12"]})))) == 2
