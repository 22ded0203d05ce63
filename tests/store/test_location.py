import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pyarrow as pa
import pyarrow.fs as pafs
import pytest

from keblm_ray.errors import InputError, StageError
from keblm_ray.store import Location, Record
from tests.project import full_disk


def test_a_failed_write_leaves_the_old_file(tmp_path):
    file = Location.of(f"file://{tmp_path}") / "a" / "table.parquet"
    file.write_table(table := pa.table({"x": [1]}))
    with pytest.raises(pa.ArrowNotImplementedError):
        file.write_table(pa.table({"x": pa.array([(1, 2, 3)], pa.month_day_nano_interval())}))
    assert file.read_table() == table
    assert Location.of(tmp_path).files() == ["a/table.parquet"]


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format": 99}', "has format 99.*Upgrade"), ("{", "damaged"), ("[]", "damaged")],
)
def test_a_record_that_cannot_be_read_is_named(tmp_path, content, message):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(InputError, match=f"run.json .*{message}"):
        Record.read(Location.of(tmp_path / "run.json"))


def test_an_output_keeps_its_permissions_and_has_no_name_until_it_is_whole(tmp_path):
    (path := tmp_path / "out.csv").write_text("old")
    path.chmod(0o600)
    with Location.of(path).writing() as stream:
        stream.write(b"new")
        assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


def test_an_output_that_cannot_be_written_is_named(tmp_path):
    file, message = Location.of(tmp_path / "out.csv"), r"out\.csv could not be written: .*File too"
    with full_disk(10), pytest.raises(OSError, match=message), file.writing() as stream:
        stream.write(b"x" * 100)
    assert not list(tmp_path.iterdir())


def test_a_store_that_writes_in_place_gets_a_draft(tmp_path, monkeypatch):
    """Such as HDFS, for which a disk stands in."""
    monkeypatch.setenv("KEBLM_STORE_SECONDS", "0")
    file = Location(pafs.SubTreeFileSystem(str(tmp_path), pafs.LocalFileSystem()), "a/b", "hdfs://")
    file.write_bytes(b"old")
    with full_disk(10), pytest.raises(StageError):
        file.write_bytes(b"x" * 100)
    assert (file.read_bytes(), file.parent.files()) == (b"old", ["b"])


def test_a_folder_can_be_listed_while_it_is_being_made(tmp_path):
    def make(folder):
        time.sleep(1e-4)
        folder.mkdir()

    with ThreadPoolExecutor(1) as pool:
        for number in range(1000):
            made = pool.submit(make, folder := tmp_path / str(number))
            location = Location.of(folder)
            while not made.done():
                assert location.files() == []
            folder.rmdir()


def test_a_long_output_is_written_once(tmp_path):
    before = psutil.Process().io_counters().write_chars
    with Location.of(tmp_path / "out.csv").writing() as stream:
        stream.write(bytes(5_000_000))
    assert psutil.Process().io_counters().write_chars - before < 6_000_000
    assert (tmp_path / "out.csv").stat().st_size == 5_000_000


def test_an_output_is_whole_on_a_system_without_nameless_files(tmp_path, monkeypatch):
    monkeypatch.delattr("os.O_TMPFILE")
    file = Location.of(tmp_path / "out.csv")
    file.write_bytes(b"old")
    with full_disk(10), pytest.raises(OSError, match="File too"), file.writing() as stream:
        stream.write(b"x" * 100)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("out.csv", b"old")]


def test_a_folder_gets_all_of_its_files_or_none(tmp_path):
    def fill(folder):
        with folder.writing_folder() as draft:
            (draft / "small").write_text("x")
            (draft / "onnx").mkdir()
            (draft / "onnx/large").write_text("x" * 100)

    folder = Location.of(tmp_path / "export")
    with full_disk(10), pytest.raises(OSError, match="export could not be written"):
        fill(folder)
    assert not list(tmp_path.iterdir())

    (folder / ".partial/left by a kill").write_bytes(b"x")
    assert folder.files() == []
    fill(folder)
    assert (folder.files(), folder.drafts()) == (["onnx/large", "small"], [])
