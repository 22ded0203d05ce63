"""Reading and writing a real S3 server."""

import gzip
import threading

import pytest

from benchmarks.corpus import build_here
from keblm_ray.errors import StageError
from keblm_ray.pretrain.plan import plan_tables, table_builds
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.status import Status
from keblm_ray.sources.obo import Obo
from keblm_ray.store import Location
from tests.cluster.machines import until


def test_sources_on_s3_give_the_tables_of_the_same_files_on_disk(store, project):
    folder = Location.of("s3://bucket/sources")
    (folder / "a/terms.obo.gz").write_bytes(
        gzip.compress((project.folder / "terms.obo").read_bytes())
    )
    recipe = project.recipe(f"sources.terms.path={folder}/*/*.gz")
    run = RunFolder(Location.of("s3://bucket/prepared"))
    tables = plan_tables(recipe, run, run.origin())
    build_here(table_builds(tables).values())
    local = project.recipe().sources["terms"].read().tables
    assert tables["terms"].counts().rows == {name: len(rows) for name, rows in local.items()}
    assert recipe.sources["terms"].read().tables == local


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
