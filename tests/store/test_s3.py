"""Reading and writing a real S3 server."""

import gzip
import io
import pickle
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import keblm_ray
from benchmarks.corpus import build_here
from keblm_ray.data import shards
from keblm_ray.data.batches import make_steps
from keblm_ray.errors import StageError
from keblm_ray.pretrain.plan import plan_tables, table_builds
from keblm_ray.pretrain.publish import publish_model
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.status import Status
from keblm_ray.sources.obo import Obo
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.store import Location, transfers, without_retries
from tests.cluster.machines import free_port, until
from tests.tasks.corpora import write_tasks


def test_sources_on_s3_give_the_tables_of_the_same_files_on_disk(store, project):
    folder = Location.of("s3://bucket/sources")
    (folder / "a/terms.obo.gz").write_bytes(
        gzip.compress((project.folder / "terms.obo").read_bytes())
    )
    recipe = project.recipe(f"sources.terms.path={folder}/*/*.gz")
    run = RunFolder(Location.of("s3://bucket/prepared"))
    tables = plan_tables(recipe, run, run.metadata())
    build_here(table_builds(tables).values())
    local = project.recipe().sources["terms"].read().tables
    assert tables["terms"].counts().rows == {name: len(rows) for name, rows in local.items()}
    assert recipe.sources["terms"].read().tables == local


def test_no_file_is_opened_more_often_for_more_partitions(store, project, monkeypatch):
    monkeypatch.setattr(shards, "PARTITION_BYTES", 3500)
    monkeypatch.setattr(shards, "TASKS", 2)
    one = "adapters={relations: {objective: relations, batch_size: 8}}"
    with store.set_to("count", r"shared/(parsed|examples/\w+/scratch)/.*(parquet|arrow)") as seen:
        stage = replace(project, uri="s3://bucket/shared").prepared(one).adapters[0]
    opens = Counter(line for line in seen() if line.startswith("HEAD"))
    assert len(stage.store.counts().files) > 2
    # Besides the two tasks, the driver looks for the index, and the last task reads it.
    assert max(count for line, count in opens.items() if "arrow" in line) == 4
    assert max(count for line, count in opens.items() if "parsed" in line) == 2
    assert max(count for line, count in opens.items() if "train-0" in line) <= 4

    with store.set_to("count", "counts.json") as records:
        [step] = make_steps(pickle.loads(pickle.dumps(stage)), 0, 1)
    assert not records()
    [on_disk] = make_steps(project.prepared(one).adapters[0], 0, 1)
    np.testing.assert_array_equal(step.batch.ids, on_disk.batch.ids)


def test_a_refused_write_is_tried_again_and_then_named(store, monkeypatch):
    (file := Location.of("s3://bucket/retried/file")).write_bytes(b"old")
    with store.set_to("refuse", "retried") as refused:
        monkeypatch.setenv("KEBLM_STORE_SECONDS", "0.1")
        with pytest.raises(StageError, match=r"s3://bucket/retried/file could not .* Not now"):
            file.write_bytes(b"new")
        assert file.read_bytes() == b"old"

        monkeypatch.delenv("KEBLM_STORE_SECONDS")
        before = len(refused())
        (writer := threading.Thread(target=file.write_bytes, args=[b"new"])).start()
        until(lambda: len(refused()) > before + 1)
    writer.join()
    assert (file.read_bytes(), file.parent.files(), file.parent.drafts()) == (b"new", ["file"], [])


def test_a_store_that_fails_does_not_make_a_file_a_bad_one(store, project):
    (file := Location.of("s3://bucket/unread/terms.obo")).write_bytes(b"[Term]\nid: X:1\nname: a\n")
    source = Obo(path=str(file), skip_bad_files=True)
    [input] = source.inputs()
    with store.set_to("deny", "unread"), pytest.raises(OSError, match="AWS Error"):
        source.stream(input, lambda *_: None)


def test_a_record_can_be_read_while_it_is_replaced(store):
    Status().write(file := Location.of("s3://bucket/replaced/status.json"))

    def replace():
        for length in range(1, 31):
            Status(error="x" * length).write(file)

    (writer := threading.Thread(target=replace)).start()
    lengths = [0]
    while lengths[-1] < 30:
        was_writing = writer.is_alive()
        lengths.append(len(Status.read(file).error or ""))
        assert was_writing or lengths[-1] == 30
    writer.join()
    assert lengths == sorted(lengths)
    assert len(set(lengths)) > 5, "the reads did not meet the writes"


def test_a_write_is_one_upload_with_no_folder_and_no_copy(store):
    with store.set_to("count", ".") as requests:
        Location.of("s3://bucket/one/a/b/c/file").write_bytes(b"x")
        assert {line.split()[1].partition("?")[0] for line in requests()} == {
            "/bucket/one/a/b/c/file"
        }


def test_a_long_output_appears_whole_or_not_at_all(store, monkeypatch):
    monkeypatch.setenv("KEBLM_STORE_SECONDS", "0")
    monkeypatch.setattr(transfers, "BYTES_IN_FLIGHT", 11 << 20)
    (file := Location.of("s3://bucket/long/file")).write_bytes(b"old")
    content = np.random.default_rng(0).bytes(25 << 20)

    def write(error=None):
        with file.writing() as stream:
            stream.write(content)
            if error:
                raise error

    with pytest.raises(KeyboardInterrupt):
        write(KeyboardInterrupt)
    with store.set_to("refuse", "partNumber=2"), pytest.raises(StageError, match="Not now"):
        write()
    assert file.read_bytes() == b"old"
    write()
    assert file.read_bytes() == content


def test_a_uris_options_reach_every_file_below_it_and_no_message(store, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    options = f"endpoint_override=127.0.0.1:{store.port}&scheme=http&region=us-east-1"
    file = Location.of(f"s3://me:secret@bucket/a%20b/?{options}") / "c#d%/e"
    file.write_bytes(b"x")
    assert Location.of(file.uri).read_bytes() == b"x"
    assert Location.of(file.parent.parent.parent.uri).path == "bucket"
    assert str(file) == "s3://bucket/a b/c#d%/e"
    assert "secret" not in repr(file)


@pytest.mark.parametrize("read", ["read_bytes", "read_table", "digest", "stamp", "count_rows"])
def test_a_failed_read_is_tried_again_also_in_another_process(store, monkeypatch, read):
    (file := Location.of(f"s3://bucket/{read}/a")).write_table(pa.table({"x": [1, 2]}))
    expected, shipped = getattr(file, read)(), pickle.loads(pickle.dumps(file))
    with ThreadPoolExecutor(1) as thread:
        with store.set_to("fail", read) as failed:
            result = thread.submit(getattr(shipped, read))
            until(lambda: len(failed()) > 1, unless=lambda: result.done() and result.result())
        assert result.result() == expected
    monkeypatch.setenv("KEBLM_STORE_SECONDS", "0")
    with store.set_to("fail", read), pytest.raises(StageError, match=f"{file} could not be read"):
        getattr(file, read)()


def test_a_compressed_source_is_read_in_few_requests_of_which_any_may_fail(store):
    content = np.random.default_rng(0).bytes(8 << 20)
    (file := Location.of("s3://bucket/large/a.gz")).write_bytes(gzip.compress(content, 1))
    with store.set_to("count", "large") as requests:
        assert InputFile(file).read_bytes() == content
        assert len(requests()) <= 6  # In pyarrow's pieces of 64 KB, it would be 128.
    with store.set_to("flaky", "2") as failed:
        assert InputFile(file).read_bytes() == content
        assert len(failed()) >= 3


def test_an_object_reads_as_the_same_bytes_in_memory_do(store, monkeypatch):
    monkeypatch.setattr(transfers, "FIRST_REQUEST", 1000)
    rng = np.random.default_rng(1)
    (file := Location.of("s3://bucket/sought")).write_bytes(content := rng.bytes(100_000))
    with file.open() as actual, io.BytesIO(content) as expected:
        for _ in range(60):
            offset, whence = int(rng.integers(110_000)), rng.integers(4)
            if whence < 3:
                offset = (offset, offset // 20, -min(offset, len(content)))[whence]
                assert actual.seek(offset, whence) == expected.seek(offset, whence)
            size = int(rng.choice([0, 1, 900, 9000, 40_000, -1]))
            assert actual.read(size) == expected.read(size)


def test_a_model_is_made_and_loaded_with_the_rights_of_the_shipped_policy(store, project):
    terms = Location.of("s3://bucket/sources/terms.obo")
    terms.write_bytes((project.folder / "terms.obo").read_bytes())
    project = replace(project, uri="s3://bucket/runs/narrow")
    with store.with_the_shipped_policy() as refused:
        publish_model(plan := project.finished(f"sources.terms.path={terms}"))
        assert keblm_ray.load(plan.run.model.uri).embed(["a"]).shape == (1, 32)
        assert refused() == []
        with pytest.raises(OSError, match="ACCESS_DENIED"), without_retries():
            terms.write_bytes(b"")


def test_a_uris_secrets_reach_no_message_log_or_result(store, project, keblm):
    write_tasks(project.folder)
    Location.of("backbone").copy_to(Location.of("s3://bucket/plain"))
    uri = f"s3://me:hunter2@bucket/plain?endpoint_override=127.0.0.1:{store.port}&scheme=http"
    uri += "&region=hunter2"
    printed = [
        keblm("finetune", "linking.yaml", "--model", uri, "--out", "out", "steps=1"),
        keblm("predict", uri, "recipe.yaml", status=2),
        keblm("inspect", "umls", uri, status=2),
        keblm("status", f"{uri}&mistyped=1", status=2),
    ]
    assert all("s3://bucket/plain" in each.err for each in printed)
    assert "hunter2" not in str(printed)
    stored = (Location.of("out") / name for name in Location.of("out").files())
    assert not [file.name for file in stored if b"hunter2" in file.read_bytes()]
