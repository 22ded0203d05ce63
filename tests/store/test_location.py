import pyarrow as pa
import pytest

from keblm_ray.errors import InputError
from keblm_ray.store import Location, Record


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
