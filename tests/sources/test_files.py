import gzip
import os
import random

import pytest

from keblm_ray.errors import InputError
from keblm_ray.sources.reading import files
from keblm_ray.sources.reading.files import InputFile, find_files
from keblm_ray.store import Location

NAMES = ["b/1.xml", "a/2.XML.GZ", "a/2.xml.gz.md5", "3.xml", "a/._2.xml", ".cache/4.xml", "README"]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("", ["b/1.xml", "a/2.XML.GZ", "3.xml"]),
        ("README", ["README"]),
        ("*", ["3.xml"]),
        ("[ab]/?.*", ["b/1.xml", "a/2.XML.GZ"]),
        ("**/*.xml", ["b/1.xml", "3.xml"]),
        ("gone", "does not exist"),
        ("gone/*", "does not exist"),
        ("a/*.md5", "has no file whose name fits"),
    ],
)
def test_a_file_a_folder_or_a_glob(tmp_path, path, expected):
    root = tmp_path / "my [2024] data"
    for name in NAMES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            find_files(str(root / path), [r".*\.xml"])
    else:
        found = find_files(str(root / path), [r".*\.xml"])
        assert [str(file) for file in found] == [str(root / name) for name in expected]


@pytest.mark.parametrize(
    ("name", "size", "time_counts"), [("x", 900, False), ("x.gz", 5000, False), ("x", 5000, True)]
)
def test_a_change_in_the_middle_changes_the_signature(
    tmp_path, monkeypatch, name, size, time_counts
):
    monkeypatch.setattr(files, "HASHED_WHOLE", 1000)
    monkeypatch.setattr(files, "HASHED_END", 100)
    content = bytearray(random.Random(0).randbytes(size))

    def written(at):
        stored = gzip.compress(content, 0, mtime=0) if name.endswith("gz") else content
        (tmp_path / name).write_bytes(stored)
        os.utime(tmp_path / name, (at, at))
        return InputFile(Location.of(tmp_path / name)).signature()

    first = written(at=1)
    assert (written(at=2) != first) == time_counts
    content[size // 2] ^= 1
    assert written(at=3) != first


def test_a_source_takes_a_linked_file_once_and_refuses_a_dangling_one(tmp_path):
    (tmp_path / "2024").mkdir()
    (tmp_path / "2024/a.xml").touch()
    (tmp_path / "latest").symlink_to("2024")
    (tmp_path / "notes.pdf").symlink_to("gone")
    assert list(map(str, find_files(str(tmp_path), [r".*\.xml"]))) == [f"{tmp_path}/2024/a.xml"]
    (tmp_path / "b.xml").symlink_to("gone")
    with pytest.raises(InputError, match=r"b\.xml is a link to something that does not exist"):
        find_files(str(tmp_path), [r".*\.xml"])
