import random
import re

import pytest

from keblm_ray.sources.reading import slices
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.sources.reading.slices import Cuts, portions
from keblm_ray.store import Location
from tests.sources.readings import zipped


@pytest.mark.parametrize("seed", range(40))
def test_slices_have_each_line_once_between_a_head_and_a_tail(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(slices, "BLOCK_BYTES", rng.choice([3, 16, 1000]))
    body = bytes(rng.choices(b"\n\n>ab", k=rng.randrange(1, 300))) + b"\n"
    cuts, content = (
        Cuts(b"[head]\n", rng.choice([b"", b">"]), b"[tail]"),
        b"[head]\n%b[tail]" % body,
    )
    (tmp_path / "x").write_bytes(content)
    file = InputFile(Location.of(tmp_path / "x"))
    if seed % 2:
        file = InputFile(Location.of(zipped(tmp_path / "x.zip", {"x": content})), "x")
    parts = [part.read_bytes() for [part] in portions([file], rng.randrange(1, 12), lambda _: cuts)]
    inner = [re.fullmatch(rb"(?s)\[head\]\n(.*)\[tail\]", part)[1] for part in parts]
    assert b"".join(inner) == body
    assert len(parts) > 1
    assert all(part.startswith(cuts.boundary) for part in filter(None, inner[1:]))
    assert all(part.endswith(b"\n") for part in filter(None, inner))


def test_small_files_share_a_portion_and_a_compressed_one_is_never_sliced(tmp_path):
    sizes = {"a": 4, "b": 4, "c": 4, "d.gz": 30, "e": 19, "f": 1}
    for name, size in sizes.items():
        (tmp_path / name).write_bytes(b"\n" * size)
    found = portions([InputFile(Location.of(tmp_path / n)) for n in sizes], 10, lambda _: Cuts(b""))
    names = ["".join(file.name for file in portion) for portion in found]
    assert names == ["ab", "c", "d.gz", "e", "e", "f"]
