import random

import numpy as np
import pyarrow as pa
import pytest

from keblm_ray.store import hashes, hashing
from keblm_ray.store.hashing import quick_hashes, row_hashes, shared_hashes


def test_the_hash_never_changes():
    """The value is `printf HP:0000001 | b2sum -l 64`."""
    digest = int.from_bytes(bytes.fromhex("9f7d99286fecd648"), "little")
    assert hashes(pa.array(["HP:0000001"])).tolist() == [digest >> 1]


def test_blocks_and_repeats_change_nothing(monkeypatch):
    monkeypatch.setattr(hashing, "BLOCK", 4)
    texts = [*"abracadabra", "", "é"]
    alone = [hashes(pa.array([text]))[0] for text in texts]
    assert hashes(pa.chunked_array([texts[:3], texts[3:]])).tolist() == alone


def test_columns_share_their_hashes():
    columns = [pa.chunked_array(parts, pa.string()) for parts in ([["a"], ["b", "a"]], [], [["b"]])]
    assert list(map(list, shared_hashes(columns))) == [list(hashes(each)) for each in columns]


@pytest.mark.parametrize("seed", range(10))
def test_a_quick_hash_depends_on_its_text_alone(monkeypatch, seed):
    monkeypatch.setattr(hashing, "BLOCK", 64)
    rng = random.Random(seed)
    texts = ["".join(rng.choices("a\0é", k=rng.choice([0, 1, 4, 8, 9, 30]))) for _ in range(300)]
    found = quick_hashes(pa.chunked_array([texts[:7], texts[7:]])[3:]).tolist()
    assert found == [quick_hashes(pa.array([text]))[0] for text in texts[3:]]
    assert len(set(found)) == len(set(texts[3:]))


@pytest.mark.parametrize("form", ["{}", "HP:{:07}", "https://example.org/term/{}/version/1"])
def test_quick_hashes_spread_ids_evenly(form):
    counts = np.bincount(quick_hashes(pa.array(map(form.format, range(64_000)))).astype(np.uint8))
    assert 170 < counts.min() < counts.max() < 330


def test_cells_do_not_run_together():
    assert len(set(row_hashes(pa.table({"a": [1, 11, 1], "b": ["12", "2", "12"]})))) == 2
