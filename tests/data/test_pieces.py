"""A release that is parsed in pieces gives what one task gives, whatever is wrong with it."""

import gzip
import random
import re
import shutil
from collections import Counter

import pytest
from ray import cloudpickle

from benchmarks.generate_releases import write_omop, write_owl, write_rf2
from keblm_ray.data import prepared_source
from keblm_ray.data.prepared_source import PlannedInput, PreparedSource
from keblm_ray.data.shards import KeyRange, run_builds
from keblm_ray.errors import InputError
from keblm_ray.sources.obo import Obo
from keblm_ray.sources.omop import Omop
from keblm_ray.sources.snomed import Snomed
from keblm_ray.store import Location
from tests.sources import test_snomed
from tests.sources.readings import zipped
from tests.sources.test_ontology_forms import FORMS, random_terms

WRITERS = {Omop: (write_omop, 100), Snomed: (write_rf2, 110), Obo: (write_owl, 30)}
PIECE_BYTES = {Omop: 12_000, Snomed: 50_000, Obo: 20_000}
WHOLE = 1 << 30


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind.__name__) for kind in WRITERS}
    for kind, (write, size) in WRITERS.items():
        write(folders[kind], size)
    return folders


@pytest.fixture
def release(originals, tmp_path):
    return lambda kind: shutil.copytree(originals[kind], tmp_path / "release")


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Gives a function that returns the tables with their counts, and the tasks by their kind."""

    def run(source, piece_bytes, stop_after=None):
        monkeypatch.setattr(prepared_source, "PIECE_BYTES", piece_bytes)
        out, done = Location.of(tmp_path / f"run-{piece_bytes}"), Counter()
        inputs = [PlannedInput.of(files, "", out / "parsed", False) for files in source.inputs()]
        tables = PreparedSource(source, inputs, out / "tables")

        def as_on_ray(tasks):
            for task in reversed(tasks):
                if done.total() == stop_after:
                    raise InterruptedError
                cloudpickle.loads(cloudpickle.dumps(task))()
                done[task.func.__name__.strip("_")] += 1

        run_builds([tables.build()], as_on_ray)
        rows = {name: shards.read(KeyRange()) for name, shards in tables.shards().items()}
        return (rows, tables.counts()), done

    return run


def largest(folder):
    return max(folder.iterdir(), key=lambda file: file.stat().st_size)


def rewritten(change):
    def save(folder):
        for file in folder.iterdir():
            file.write_bytes(change(file.read_bytes()))
        return folder

    return save


def as_gzip(folder):
    for file in list(folder.iterdir()):
        file.with_name(f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes(), 0))
        file.unlink()
    return folder


SAVINGS = {
    "plain": rewritten(bytes),
    "windows": rewritten(lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")[:-2]),
    "zip": lambda f: zipped(f / "x.zip", {file.name: file.read_bytes() for file in f.iterdir()}),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("kind", WRITERS)
def test_pieces_give_the_same_rows_in_the_same_order(release, prepare, kind, saving):
    source = kind(path=str(SAVINGS[saving](release(kind))))
    (expected, whole), (found, tasks) = prepare(source, WHOLE), prepare(source, PIECE_BYTES[kind])
    assert found == expected
    assert (whole["parse"], tasks["parse"], tasks["parse_piece"] > 4) == (1, 0, True)


@pytest.mark.parametrize(
    ("save", "keys"),
    [
        (as_gzip, {}),
        (rewritten(lambda text: text.replace(b"\t", b",")), {}),
        (rewritten(lambda text: text.replace(b"\n", b"\r")), {}),
        (rewritten(lambda text: b"An export\n" + text), {}),
        (rewritten(lambda text: text.decode().encode("utf-16")), {"encoding": "utf-16"}),
    ],
)
def test_a_table_that_cannot_be_cut_is_one_piece(release, prepare, save, keys):
    source = Omop(path=str(save(release(Omop))), **keys)
    found, tasks = prepare(source, 2000)
    assert found == prepare(source, WHOLE)[0]
    assert (tasks["parse_piece"], tasks["parse"]) == (4, 0)


@pytest.mark.parametrize("type", ["Snapshot", "Full"])
def test_a_components_rows_stay_together_where_one_replaces_another(tmp_path, prepare, type):
    files = test_snomed.release(type, random.Random(0) if type == "Full" else None)
    source = Snomed(path=zipped(tmp_path / "x.zip", files), language_set=test_snomed.GB)
    assert prepare(source, 200)[0] == prepare(source, WHOLE)[0]


@pytest.mark.parametrize("name", FORMS)
def test_a_term_may_refer_to_another_slice(tmp_path, prepare, name):
    (tmp_path / name).write_text(FORMS[name](random_terms(0)))
    source = Obo(path=str(tmp_path / name))
    found, tasks = prepare(source, 2500)
    assert found == prepare(source, WHOLE)[0]
    assert tasks["parse"] == (not name.endswith(".owl"))


@pytest.mark.parametrize(
    "around", [b"<!--\n%b-->", b"<owl:Thing><rdfs:seeAlso>\n%b</rdfs:seeAlso></owl:Thing>"]
)
def test_a_cut_within_a_comment_or_an_element_is_noticed(release, prepare, around):
    file = largest(release(Obo))
    classes = re.findall(rb"(?s)    <owl:Class.*?(?=    <owl:Class)", text := file.read_bytes())
    file.write_bytes(text.replace(inner := b"".join(classes[5:25]), around % inner))
    found, tasks = prepare(source := Obo(path=str(file)), 20_000)
    assert (found, tasks["parse"]) == (prepare(source, WHOLE)[0], 1)


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-40], lambda text: text[:-900] + b"\xff" + text[-900:]]
)
@pytest.mark.parametrize("kind", WRITERS)
def test_a_fault_is_named_by_its_line_in_the_whole_file(release, prepare, kind, damage):
    file = largest(folder := release(kind))
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=r"line \d\d\d") as expected:
        kind(path=str(folder)).read()
    with pytest.raises(InputError, match=re.escape(str(expected.value))):
        prepare(kind(path=str(folder)), PIECE_BYTES[kind])
    with pytest.raises(InputError, match=r"Every file of .* is bad"):
        prepare(kind(path=str(folder), skip_bad_files=True), PIECE_BYTES[kind])


def test_an_interrupted_release_goes_on_with_the_pieces_that_are_left(release, prepare, tmp_path):
    source = Omop(path=str(release(Omop)))
    expected, tasks = prepare(source, 6001)
    with pytest.raises(InterruptedError):
        prepare(source, 6000, stop_after=7)
    next((tmp_path / "run-6000").rglob("notes.parquet")).write_bytes(b"")
    found, later = prepare(source, 6000)
    assert (found, later.total()) == (expected, tasks.total() - 7 + 1)
    assert not prepare(source, 6000)[1]
