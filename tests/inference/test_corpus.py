"""`--corpus` against the same command on one file, without Ray."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import zipfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

import keblm_ray
from keblm_ray.cluster.connection import connected
from keblm_ray.cluster.nodes import Cluster, Node
from keblm_ray.errors import InputError, StageError
from keblm_ray.inference import corpus, ray_inference
from keblm_ray.inference.batch_inference import InferenceJob
from keblm_ray.inference.corpus import CorpusPart, PredictionFolder
from keblm_ray.inference.ray_inference import Pool
from keblm_ray.inference.texts import TEXTS_AT_ONCE
from keblm_ray.linking import matcher, settings, storage
from keblm_ray.store import Location
from keblm_ray.store.lease import hold_lease
from tests.cluster.machines import kill, until
from tests.ontology import WORDS
from tests.sources.test_pubmed import article, articles
from tests.tasks.corpora import write_tasks

TEXTS = ["the KIDNEY has x0 Enlarged Rénal", "", "the liver has x1 small heart", "big kidney"]


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        data = content.encode()
        Path(name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)


def lines(texts):
    return "".join(f"{text}\n" for text in texts)


def parts(folder):
    return {file.name: file.stat().st_mtime_ns for file in Path(folder).glob("part-*")}


def assert_near(actual, expected):
    if isinstance(expected, dict):
        assert_near(sorted(dict(actual).items()), sorted(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_near(*pair)
    else:
        assert actual == pytest.approx(expected, abs=1e-5)


def test_mistakes_are_named_before_ray_starts(keblm):
    write({"notes/a.txt": "eye\n", "mine/kept.txt": "mine", "pubmed/a.xml": articles()})
    write({"twice/a.csv": "text\neye\n", "twice/a.csv.gz": "text\neye\n"})
    embed = "embed", "backbone", "--out", "out"
    for arguments, message in [
        (embed, "Give FILE, or else --corpus"),
        ((*embed, "notes/a.txt", "--corpus", "notes"), "Give FILE, or else --corpus"),
        ((*embed, "--corpus", "absent/*.txt"), "--corpus: "),
        ((*embed, "--corpus", "notes", "--device", "cuda:1"), "cuda for every GPU"),
        ((*embed, "--corpus", "pubmed", "--column", "x"), "PubMed has no columns"),
        ((*embed, "--corpus", "twice"), "a.csv.gz seems to be another form of a.csv"),
        ((*embed, "--corpus", "term*"), "terms.obo is not named as a text"),
        (("embed", "backbone", "--corpus", "mine/kept.txt", "--out", "mine"), "is not empty"),
        (("predict", "backbone", "--corpus", "notes"), "needs --out"),
        (("predict", "backbone", "notes/a.txt", "--out", "out"), "--out goes with --corpus"),
        (("predict", "backbone", "--corpus", "notes", "--out", "out"), "no head to predict"),
        (("link", "backbone", "eye", "--corpus", "notes", "--out", "out"), "takes no mentions"),
        (("link", "backbone", "--corpus", "notes", "--out", "out"), "has kept none"),
    ]:
        assert message in keblm(*arguments, status=2).err
    assert not Path("out").exists()
    assert [file.name for file in Path("mine").iterdir()] == ["kept.txt"]


@pytest.mark.parametrize(
    ("nodes", "device", "count", "expected"),
    [
        ([Node(2, 0)], None, 99, "2 × 1 CPU"),
        ([Node(2, 0)], None, 1, "1 × 2 CPU"),
        ([Node(0, 0), Node(64, 0), Node(20, 0)], None, 99, "10 × 8 CPU"),
        ([Node(8, 0), Node(8, 0)], None, 1, "1 × 8 CPU"),
        ([Node(4, 0), Node(96, 8)], None, 99, "8 × 1 GPU"),
        ([Node(96, 8)], "cuda", 3, "3 × 1 GPU"),
        ([Node(4, 8)], "cpu", 99, "4 × 1 CPU"),
    ],
)
def test_each_gpu_gets_one_model_and_cores_are_shared_out(nodes, device, count, expected):
    assert str(Pool.on(nodes, device, count, on_a_node=8)) == expected


def test_fewer_models_get_more_cores_each():
    assert str(Pool.on([Node(8, 0)], None, 99, on_a_node=3)) == "2 × 3 CPU"


@pytest.mark.parametrize(
    ("is_private", "allotted", "free", "models"),
    [(True, 6, 500, 2), (True, 500, 6, 3), (True, 1, 500, 1), (False, 6, 1, 3), (False, 99, 1, 8)],
)
def test_the_pool_fits_both_the_jobs_share_and_the_hosts_free_memory(
    monkeypatch, is_private, allotted, free, models
):
    """In gigabytes. The driver has 1, and so a worker is taken to need 2."""
    resources = {"memory": 0.75e9 * allotted, "object_store_memory": 0.25e9 * allotted}
    nodes = [resources | {"CPU": 16}, {"memory": 1e9, "object_store_memory": 1e9}]
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": r} for r in nodes])
    monkeypatch.setattr(ray, "get_runtime_context", Mock())
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free * 1e9))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=1e9))
    assert ray_inference.models_on_a_node(Cluster(is_private)) == models
    assert ray_inference.models_on_a_node(Cluster(is_private), further_bytes=10**12) == 1


def test_a_gpu_that_is_not_there_is_not_waited_for():
    with pytest.raises(InputError, match="has no GPU"):
        Pool.on([Node(8, 0)], "cuda", 9, on_a_node=8)


@pytest.fixture
def pool_here(monkeypatch):
    """Does Ray's work in this process."""

    def predict_here(rows, job, fingerprint, out, cluster, device):
        ray_inference._predict_here(rows, job, fingerprint, out)

    cluster = SimpleNamespace(is_private=False, require_shared=lambda files: None)
    cluster.model_task_options = lambda models, use_gpu: {}
    monkeypatch.setattr("keblm_ray.cluster.connection.connected", lambda: nullcontext(cluster))
    monkeypatch.setattr(
        "keblm_ray.cluster.parallel.run_parallel", lambda calls: [x() for x in calls]
    )
    monkeypatch.setattr(ray_inference, "predict_parts", predict_here)
    monkeypatch.setattr(ray_inference, "_is_worth_a_private_ray", lambda _: True)


EMBED_NOTES = "embed", "backbone", "--corpus", "notes", "--out"


def test_a_corpus_gives_the_rows_that_the_folder_gives_here(keblm, pool_here):
    write(
        {
            "notes/a.txt": "big\nkidney\n",
            "notes/b/c.txt": "liver " * 999,
            "notes/d.csv": "text\neye",
        }
    )
    Path("notes/a.txt").chmod(0o600)
    for _ in range(2):
        assert "Cut 1 of the rows" in keblm(*EMBED_NOTES, "notes/out").err
    keblm("embed", "backbone", "notes", "--out", "here.parquet")
    found = pq.read_table("notes/out").to_pylist()
    assert [(row["id"], row["truncated"]) for row in found] == [
        *(("a.txt", False), ("b/c.txt", True), (None, False))
    ]
    assert_near(found, pq.read_table("here.parquet").drop_columns("text").to_pylist())
    assert not any(path.stat().st_mode & 0o077 for path in Path("notes/out").glob("part-*"))

    by_line = "--document", "line"
    assert "are for --document file" in keblm(*EMBED_NOTES, "notes/out", *by_line, status=2).err
    assert "answers for 4 rows" in keblm(*EMBED_NOTES, "lines", *by_line).err


@pytest.mark.parametrize(("threshold", "cores"), [(500, 8), (0, 1)])
def test_a_small_corpus_or_a_single_core_starts_no_ray(keblm, monkeypatch, threshold, cores):
    monkeypatch.setattr(ray_inference, "BYTES_WORTH_RAY", threshold)
    monkeypatch.setattr("keblm_ray.cluster.connection.usable_cores", lambda: cores)
    monkeypatch.setattr("keblm_ray.cluster.connection.connected", Mock(side_effect=AssertionError))
    write({"notes/a.txt": "big kidney", "notes/b.txt": "sore eye"})
    keblm(*EMBED_NOTES, "out")
    vectors = np.stack(pq.read_table("out")["vector"].to_numpy())
    expected = keblm_ray.load("backbone").embed(["big kidney", "sore eye"])
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
    assert not Path("out/_texts").exists()


def test_a_cluster_embeds_the_dictionary_on_one_node(keblm, pool_here, monkeypatch):
    write({"notes/a.txt": lines(TEXTS)})
    command, predict = ("link", "backbone", "--dictionary", "terms.obo"), ray_inference._follow

    def on_another_node(*arguments):
        with (
            patch.dict(os.environ, KEBLM_CACHE="other"),
            patch.object(storage, "unit_vectors") as embed,
        ):
            predict(*arguments)
        assert not embed.called

    monkeypatch.setattr(ray_inference, "_follow", on_another_node)
    monkeypatch.setattr(
        "keblm_ray.inference.corpus.in_batches", lambda rows, size: ([x] for x in rows)
    )
    keblm(*command, "--decide", "--corpus", "notes", "--out", "out")
    here = keblm(*command, "--decide", *TEXTS).out.splitlines()
    for key in ("candidates", "confidence"):
        found = pq.read_table("out")[key].to_pylist()
        assert_near(found, [json.loads(line)[key] for line in here])
    assert list(Path("other").rglob("*.arrow"))
    assert not list(Path("out").rglob("*.arrow"))


def test_workers_get_a_copy_of_a_downloaded_dictionary(keblm, pool_here, web, monkeypatch):
    write({"notes/a.txt": lines(TEXTS)})
    address, predict = web.put("terms.obo", Path("terms.obo").read_bytes()), ray_inference._follow

    def with_another_cache(*arguments):
        with patch.dict(os.environ, KEBLM_CACHE="other"):
            Path("cache").rename("gone")
            predict(*arguments)

    command = "annotate", "backbone", "--corpus", "notes", "--dictionary"
    keblm(*command, "terms.obo", "--out", "here")
    monkeypatch.setattr(ray_inference, "_follow", with_another_cache)
    keblm(*command, address, "--out", "there")
    assert pq.read_table("there") == pq.read_table("here")
    assert web.answers == [200]
    assert not list(Path("there").rglob("terms.obo"))
    keblm(*command, address, "--out", "here")  # It is the same job.


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:],
    ],
)
def test_a_damaged_part_is_answered_again(keblm, pool_here, damage):
    write({f"notes/{word}.txt": word for word in WORDS[:20]})
    keblm(*EMBED_NOTES, "out")
    expected, [part] = pq.read_table("out"), Path("out").glob("part-*")
    whole = part.read_bytes()
    part.write_bytes(damage(whole))
    keblm(*EMBED_NOTES, "out")
    assert pq.read_table("out") == expected
    assert part.read_bytes() == whole


@pytest.mark.parametrize("fails_at", ["reading", "answering"])
def test_no_copy_of_the_texts_stays_after_a_failure(keblm, pool_here, monkeypatch, fails_at):
    def fail(*arguments):
        raise OSError("the disk is full")

    write({"notes/a.txt": "big kidney", "notes/b.csv": 'id,text\n1,"eye\n2,5"\n'})
    with monkeypatch.context() as patch:
        patch.setattr(corpus, "BYTES_IN_A_GROUP", 1)
        if fails_at == "answering":
            Path("notes/b.csv").unlink()
            patch.setattr(PredictionFolder, "write_part", fail)
        keblm(*EMBED_NOTES, "out", status=2 if fails_at == "reading" else 1)
    assert list(Path("out").rglob("*.parquet")) == []
    write({"notes/b.csv": "id,text\n1,eye\n"})
    assert "answers for 2 rows" in keblm(*EMBED_NOTES, "out").err


@pytest.fixture
def begun(keblm, pool_here):
    """Folders in which format 2 had answered one of two parts."""
    shutil.rmtree("backbone")
    here = Path(__file__).parent
    for file in (here.parent / "releases/format-2.tar.xz", here / "begun-corpora.tar.xz"):
        with tarfile.open(file) as archive:
            archive.extractall(filter="data")
    shutil.copytree("backbone", "mean")
    write({"mean/1_Pooling/config.json": '{"pooling_mode": "mean"}'})

    def resume(out, command, status=0):
        return keblm(*command.split(), "--corpus", "notes", "--out", f"begun/{out}", status=status)

    return resume


@pytest.mark.parametrize(
    ("out", "command"),
    [
        ("run", "embed runs/recipe"),
        ("plain", "embed backbone"),
        ("first", "embed backbone --pooling first"),
        ("stated", "embed mean --pooling mean"),
        ("pairs", "predict runs/tuned --column text --column other"),
    ],
)
def test_a_folder_that_an_earlier_release_began_resumes(begun, out, command):
    before = parts(f"begun/{out}")
    assert "answers for 2 rows" in begun(out, command).err
    assert len(before) == 1
    assert before.items() < parts(f"begun/{out}").items()
    old, new = (pq.read_table(file) for file in sorted(Path("begun", out).glob("part-*")))
    assert old.schema == new.schema
    assert new["id"].to_pylist() == ["b1"]


def test_links_that_an_earlier_linker_began_are_answered_again(begun):
    command, before = "link runs/joint --dictionary terms.obo --decide", parts("begun/links")
    assert "answers for 2 rows" in begun("links", command).err
    assert not before.items() & parts("begun/links").items()
    begun("anew", command)
    assert_near(*(pq.read_table(f"begun/{out}").to_pylist() for out in ("links", "anew")))


@pytest.mark.parametrize(
    ("command", "module"), [("link", settings), ("annotate", settings), ("annotate", matcher)]
)
def test_a_folder_never_mixes_two_versions(keblm, pool_here, monkeypatch, command, module):
    def run(status=0):
        options = "--dictionary", "terms.obo", "--corpus", "notes", "--out", "out"
        keblm(command, "backbone", *options, status=status)
        return {file.name: file.stat().st_mtime_ns for file in Path("out").glob("part-*")}

    write({"notes/a.txt": "big kidney", "notes/b.txt": "small heart"})
    monkeypatch.setattr(corpus, "BYTES_IN_A_GROUP", 1)
    finished = run()
    monkeypatch.setattr(module, "VERSION", module.VERSION + 1)
    assert run() == finished
    write({"notes/c.txt": "big eye"})
    assert run(status=2) == finished
    Path("out", max(finished)).unlink()
    anew = run()
    assert len(anew) == 3
    assert not anew.items() & finished.items()


def test_a_folder_never_mixes_two_poolings(begun):
    """`unstated` was begun without --pooling, when that meant the first token of this model."""
    assert "has earlier answers" in begun("unstated", "embed mean", status=2).err
    assert "has earlier answers" in begun("stated", "embed mean --pooling first", status=2).err
    begun("unstated", "embed mean --pooling first")
    begun("stated", "embed mean")
    for out, pooling in ("unstated", "first"), ("stated", "mean"):
        expected = keblm_ray.load("mean").embed(["big kidney", "small hearts"], pooling=pooling)
        found = pq.read_table(f"begun/{out}")["vector"].to_pylist()
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.cluster
def test_after_a_killed_worker_and_a_killed_driver_each_row_is_there_once(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    rng = np.random.default_rng(0)
    texts = [" ".join(words) for words in rng.choice(WORDS, (11 * TEXTS_AT_ONCE + 5, 12))]
    write({"c/a.txt": lines(texts[:50_000]), "c/b.txt": lines(texts[50_000:])})
    command = "embed", "backbone", "--corpus", "c", "--document", "line", "--out", "out"
    driver = psutil.Popen([sys.executable, "-m", "keblm_ray", *command], stderr=subprocess.DEVNULL)
    try:
        until(lambda: parts("out"), 200)
        started = driver.children(recursive=True)
        workers = [each for each in started if "PartWorker" in " ".join(each.cmdline())]
        kill(workers)
        done = len(parts("out"))
        assert workers
        until(lambda: len(parts("out")) > done, 200)
    finally:
        kill([driver, *driver.children(recursive=True)])
    before = parts("out")
    assert len(before) < 12

    Path("out/left.partial").write_text("by a worker that was writing")
    for claim in Path("out/_state/drivers").iterdir():  # Or it waits for that to expire.
        claim.unlink()
    project.keblm(*command)
    assert before.items() < parts("out").items()
    found = pq.read_table("out")
    assert found["line"].to_pylist() == [*range(1, 50_001), *range(1, len(texts) - 49_999)]
    vectors = np.stack(found["vector"].to_numpy())
    np.testing.assert_allclose(vectors, keblm_ray.load("backbone").embed(texts), atol=1e-5)


@pytest.fixture(scope="class")
def one_ray(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KEBLM_CACHE", str(tmp_path_factory.mktemp("cache")))
        with connected():
            yield


@pytest.mark.slow
@pytest.mark.usefixtures("one_ray")
class TestOnRay:
    def test_each_command_answers_as_it_does_for_one_file(self, keblm):
        write_tasks(Path())
        for task in ("tagging", "pairs"):
            keblm("finetune", f"{task}.yaml", "--model", "backbone", "--out", task, "head_lr=0.03")
        table = {"ID": ["007", "a", "b", "c"], "note": TEXTS, "other": TEXTS[::-1]}
        pq.write_table(pa.table(table), "notes.parquet")
        linking = "backbone", "--dictionary", "terms.obo"
        for number, (command, more) in enumerate(
            [
                (("predict", "tagging"), ()),
                (("predict", "pairs"), ("--column", "other")),
                (("annotate", *linking, "--tagger", "tagging", "--precision", "bf16"), ()),
                (("annotate", *linking, "--nested", "--with-text"), ()),
                (("link", *linking, "--decide", "--top", "2"), ()),
            ]
        ):
            columns = "--column", "note", *more
            given = TEXTS if command[0] == "link" else ("notes.parquet", *columns)
            expected = list(map(json.loads, keblm(*command, *given).out.splitlines()))
            keblm(*command, *columns, "--corpus", "*.parquet", "--out", f"out-{number}")
            for at, row in enumerate(expected):
                row |= {"file": "notes.parquet", "line": at + 1, "id": table["ID"][at]}
                row |= {} if "spans" in row else {"truncated": False}
            assert any(row.get("spans", True) for row in expected)
            assert_near(pq.read_table(f"out-{number}").to_pylist(), expected)

    def test_files_may_be_mended_and_added_but_not_changed(self, keblm, monkeypatch):
        monkeypatch.setattr(corpus, "BYTES_IN_A_GROUP", 100)
        write({"c/a.txt.gz": lines(TEXTS), "c/README.txt": "no", "c/empty.txt": ""})
        write({"c/sub/b.csv": "doc_id;body\nd1;big eye\n"})
        command = "embed", "backbone", "--corpus", "c", "--out", "c/out"
        command += "--document", "line", "--pooling", "mean"
        assert "b.csv has no header with text" in keblm(*command, status=2).err
        write({"c/sub/b.csv": "doc_id;Text\nd1;big eye\n"})
        assert "answers for 5 rows" in keblm(*command).err

        before = parts("c/out")
        write({"c/0.jsonl": '{"id": 9, "text": "small eye"}\n'})
        keblm(*command)
        assert before.items() < parts("c/out").items()
        found = pq.read_table("c/out").to_pydict()
        assert found["file"] == ["a.txt.gz"] * 4 + ["sub/b.csv", "0.jsonl"]
        assert (found["line"], found["id"]) == ([1, 2, 3, 4, 2, 1], [None] * 4 + ["d1", "9"])
        expected = keblm_ray.load("backbone").embed(
            [*TEXTS, "big eye", "small eye"], pooling="mean"
        )
        np.testing.assert_allclose(found["vector"], expected, atol=1e-5)
        assert "big eye" not in Path("c/out/_corpus.log").read_text()
        assert not Path("c/out/_texts").exists()

        done = parts("c/out")
        with monkeypatch.context() as patch:
            patch.setattr(ray, "is_initialized", lambda: False)  # So that it cannot use Ray.
            assert "answers for 6 rows" in keblm(*command).err
        assert "the command, a model" in keblm(*command[:-1], "first", status=2).err
        write({"c/a.txt.gz": "other\n"})
        assert "a.txt.gz has changed or gone" in keblm(*command, status=2).err
        assert parts("c/out") == done

    def test_pubmed_gives_each_citation_once_in_its_last_version(self, keblm):
        first = articles(*(article(n, "Big.", "kidney") for n in (1, 2, 3)), article(4, "No."))
        deletion = "<DeleteCitation><PMID>3</PMID></DeleteCitation>"
        with zipfile.ZipFile("pubmed.zip", "w") as archive:
            archive.writestr("z/n01.xml", first)
            archive.writestr("a/n02.xml", articles(article(2, "Small.", "eye"), deletion))
        command = "embed", "backbone", "--corpus", "pubmed.zip", "--out", "out"
        for _ in range(2):  # The second time, its answers have been deleted.
            keblm(*command)
            found = pq.read_table("out").sort_by("id").to_pydict()
            assert (found["id"], found["file"]) == (["1", "2"], [None] * 2)
            expected = keblm_ray.load("backbone").embed(["Big. kidney", "Small. eye"])
            np.testing.assert_allclose(found["vector"], expected, atol=1e-5)
            next(Path("out").glob("part-*")).unlink()

    @pytest.mark.cluster
    def test_a_pool_grows_and_gives_up_on_a_part_that_kills_it(self, tmp_path, monkeypatch):
        class Waiting(InferenceJob):
            """Its first answers wait for a second worker."""

            def fingerprints(self):
                return ["same"]

            def bind(self, model, device):
                raise AssertionError

            def start(self, device):
                (tmp_path / f"worker-{os.getpid()}").touch()

                def answer(rows):
                    until(lambda: len(list(tmp_path.glob("worker-*"))) > 1, 60)
                    if rows == [["fatal"]] and not (tmp_path / "mended").exists():
                        (tmp_path / f"death-{os.getpid()}").touch()
                        os._exit(1)
                    return {}

                return SimpleNamespace(columns=answer)

        out, parts = (
            PredictionFolder(Location.of(tmp_path / "out")),
            [CorpusPart(0, n) for n in range(3)],
        )
        for part, text in zip(parts, ["a", "b", "fatal"], strict=True):
            (out.texts / part.name).write_table(
                pa.table({"file": [f"{text}.txt"], "line": [1], "texts": [[text]]})
            )
        monkeypatch.setattr(Cluster, "autoscales", True)
        run = partial(
            ray_inference.predict_parts, job=Waiting("", "fp32"), fingerprint="same", out=out
        )
        run(dict.fromkeys(parts[:2], 1), cluster=Cluster(is_private=True), device="cpu")
        assert pq.read_table(out.folder.path).num_rows == 2
        message = "died 5 times while loading its model or answering the rows from line 1 of fatal"
        with pytest.raises(StageError, match=message):
            run({parts[2]: 1}, cluster=Cluster(is_private=True), device="cpu")
        assert len(list(tmp_path.glob("death-*"))) == 5

        (tmp_path / "mended").touch()
        run({parts[2]: 1}, cluster=Cluster(is_private=True), device="cpu")
        assert pq.read_table(out.folder.path).num_rows == 3

    def test_a_pool_stops_in_the_middle_of_a_part_when_its_lease_is_lost(self, tmp_path):
        class Stalling(PredictionFolder):
            def note_attempt(self, part):
                (tmp_path / "worker").write_text(str(os.getpid()))
                for _ in range(240):  # As a new driver does, which takes this one for dead.
                    shutil.rmtree(tmp_path / "_state/drivers", ignore_errors=True)
                    time.sleep(0.5)

        out, cluster = Stalling(Location.of(tmp_path)), Cluster(is_private=True)
        with pytest.raises(StageError, match="has taken over"), hold_lease(out.state):
            ray_inference.predict_parts({CorpusPart(0, 0): 1}, None, "same", out, cluster, "cpu")
        assert time.time() - (tmp_path / "worker").stat().st_mtime < 30
        until(lambda: not psutil.pid_exists(int((tmp_path / "worker").read_text())), 30)

    def test_a_worker_that_cannot_be_made_gives_its_own_error(self, tmp_path):
        class OnlyHere:
            def __reduce__(self):
                return __import__, ("only_on_the_driver",)

        out, cluster = PredictionFolder(Location.of(tmp_path)), Cluster(is_private=True)
        with pytest.raises(StageError, match="No module named 'only_on_the_driver'"):
            ray_inference.predict_parts(
                {CorpusPart(0, 0): 1}, OnlyHere(), "same", out, cluster, "cpu"
            )

    def test_workers_that_are_killed_as_they_start_end_the_job(self, tmp_path, monkeypatch):
        class Killed:
            def __reduce__(self):
                return signal.raise_signal, (signal.SIGKILL,)

        monkeypatch.setattr(ray_inference, "MAX_RETRIES", 1)
        out, cluster = PredictionFolder(Location.of(tmp_path)), Cluster(is_private=True)
        with pytest.raises(StageError, match="Workers die as soon as they start"):
            ray_inference.predict_parts({CorpusPart(0, 0): 1}, Killed(), "", out, cluster, "cpu")

    def test_workers_that_die_before_any_attempt_end_the_job(self, tmp_path, monkeypatch):
        """It comes last: Ray keeps a failed pool's worker, and its CPUs, until the job ends."""

        class Fatal(PredictionFolder):
            def note_attempt(self, part):
                os._exit(1)

        monkeypatch.setattr(ray_inference, "MAX_RETRIES", 1)
        out, cluster = Fatal(Location.of(tmp_path)), Cluster(is_private=True)
        with pytest.raises(StageError, match="Workers die as soon as they start"):
            ray_inference.predict_parts({CorpusPart(0, 0): 1}, None, "same", out, cluster, "cpu")
