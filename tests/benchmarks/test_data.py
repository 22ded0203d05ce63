"""That the data benchmarks count rightly, and resume."""

import json
import time
from functools import partial

import pytest

from benchmarks.counting_store import counting_store
from benchmarks.full_size import Parts
from keblm_ray.store import Location


def test_the_store_counts_requests_and_bytes_by_folder():
    with counting_store() as store:
        (file := store.root / "a/file").write_bytes(bytes(100_000))
        assert store.take_total().written == pytest.approx(100_000, rel=0.02)
        file.read_bytes()
        file.stamp()
        [(folder, counted)] = store.take_counts().items()
    assert (folder, counted.requests, counted.read) == ("a", 3, 100_000)


def test_a_part_keeps_the_time_of_an_interrupted_attempt_and_is_done_once(tmp_path, monkeypatch):
    journal = tmp_path / "journal.json"

    def interrupted(file, content):
        journal.write_bytes(content.replace(b'"seconds": ', b'"seconds": 100'))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Location, "write_bytes", interrupted)
        with pytest.raises(KeyboardInterrupt):
            Parts(Location.of(journal), scale=1).run("part", partial(time.sleep, 600))
    earlier = json.loads(journal.read_text())["usage"]["part"]["seconds"]

    once = (tmp_path / "made").mkdir  # It would fail a second time.
    first, second = (Parts(Location.of(journal), scale=1).run("part", once) for _ in range(2))
    assert (tmp_path / "made").exists()
    assert first == second
    assert first.seconds > earlier > 1000
    with pytest.raises(SystemExit, match="begun with --scale 1"):
        Parts(Location.of(journal), scale=2)
