import shutil

import pytest

from keblm_ray.errors import InputError
from keblm_ray.store import Location
from keblm_ray.store.outputs import EditableOutput


def write(path, content, force=False, meanwhile=lambda: None):
    with EditableOutput(Location.of(path), force).writing() as stream:
        stream.write(content)
        meanwhile()


def test_only_what_we_wrote_is_replaced(tmp_path):
    (sheet := tmp_path / "linked.csv").touch()
    write(sheet, b"first")
    write(sheet, b"second")
    sheet.write_bytes(b"Second")
    with pytest.raises(InputError, match=r"linked\.csv is kept.*--force"):
        write(sheet, b"third")
    assert sheet.read_bytes() == b"Second"

    write(sheet, b"third", force=True)
    write(sheet, b"fourth")
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(InputError, match="is kept"):
        write(sheet, b"fifth")
    assert sheet.read_bytes() == b"fourth"


def test_a_sheet_that_is_saved_during_the_work_is_kept(tmp_path):
    write(sheet := tmp_path / "linked.csv", b"first")
    with pytest.raises(InputError, match="is kept"):
        write(sheet, b"second", meanwhile=lambda: sheet.write_bytes(b"reviewed"))
    assert sheet.read_bytes() == b"reviewed"
