"""`make data`, on invented sets from a mirror on this machine."""

import gzip
import hashlib
import io
import re
import subprocess
import sys
import tarfile
from fnmatch import fnmatch
from pathlib import Path

import pytest

from benchmarks.open_data import __main__ as command
from benchmarks.open_data.sets import DataSet, read_sets
from keblm_ray.sources.reading.locating import forget_addresses
from tests.sources.test_addresses import zipped

ROOT = Path(__file__).parents[2]
PAIRS = "".join(
    f"<QAPair pid='9'><Answer> {text} </Answer></QAPair>"
    for text in ("Flu.", "", "Flu.", "The Human Phenotype Ontology lists.", "Rest.")
)
ANSWERS = b'{"doc_id": "2_G/a#1", "text": "Flu."}\n{"doc_id": "2_G/a#5", "text": "Rest."}\n'


def tarred(entries):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        for name, data in entries.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


@pytest.fixture
def make_data(web, tmp_path, monkeypatch, capsys):
    def data_set(name, content, pinned=None, needs=(), **keys):
        web.put(f"makers.invalid/{name}", content)
        keys["sha256"] = hashlib.sha256(pinned or content).hexdigest()
        downloads = {f"https://makers.invalid/{name}": keys}
        return DataSet(about=name, terms=f"Cite {name}", downloads=downloads, needs=list(needs))

    splits = {f"fold/{split}.txt": b"7\tno sleep\n" for split in ("train", "test", "standard")}
    pages = {"r/2_G/a.xml": f"<D>{PAIRS}</D>", "r/7_S/a.xml": f"<D>{PAIRS.lower()}</D>"}
    sets = {
        "plain": data_set("a.obo", b"[Term]\n", to="a/a.obo.gz"),
        "psytar": data_set("b.tar.gz", tarred(splits | {"x": b"x"}), unpack={"fold/": "psytar/"}),
        "wheel": data_set("c.whl", zipped({"p/c.txt": "c"}), unpack={"p/c.txt": "c/c.txt"}),
        "medquad": data_set("d.zip", zipped(pages), ANSWERS, convert="medquad", to="d/d.jsonl"),
        "later": data_set("e.txt", b"e", to="e.txt", needs=["plain"]),
    }
    monkeypatch.setattr(command, "read_sets", lambda: sets)
    monkeypatch.chdir(tmp_path)

    def run(*names):
        forget_addresses()
        monkeypatch.setattr(sys, "argv", ["", *names, "--mirror", f"{web.root}/"])
        try:
            command.main()
        except SystemExit as stop:
            return stop.code, capsys.readouterr()
        return None, capsys.readouterr()

    return run


def made():
    files = (file for file in Path("data").rglob("*.*") if ".made" not in file.parts)
    return {str(file.relative_to("data")): file.read_bytes() for file in files}


def test_a_set_that_fails_costs_only_those_made_from_it_and_the_command_resumes(make_data, web):
    good = dict(web.pages)
    web.put("makers.invalid/a.obo", b"[Typedef]\n")
    web.put("makers.invalid/d.zip", zipped({"r/2_G/a.xml": "<D/>"}))
    failure, printed = make_data()
    assert "These failed: plain, medquad, later." in failure
    assert "a.obo has the SHA-256" in printed.err
    assert printed.out.count("Terms: Cite ") == 5
    assert {name.partition("/")[0] for name in made()} == {"psytar", "tables", "c"}

    web.pages, web.answers[:] = good, []
    assert make_data()[0] is None
    assert web.answers == [200] * 3
    files = made()
    assert gzip.decompress(files["a/a.obo.gz"]) == b"[Term]\n"
    assert files["tables/psytar/test.csv"] == b"mention,concept_id\r\nno sleep,7\r\n"
    assert (files["c/c.txt"], files["d/d.jsonl"], len(files)) == (b"c", ANSWERS, 10)

    Path("data/psytar/test.txt").unlink()
    web.stop()
    failure, printed = make_data()
    assert (failure, printed.out.count("It is there already."), made()) == (None, 4, files)


def test_a_users_own_file_is_neither_replaced_nor_doubled(make_data):
    Path("data/a").mkdir(parents=True)
    Path("data/a/a.obo").write_bytes(b"[Term]\n")
    Path("data/e.txt").write_bytes(b"newer")
    assert "e.txt is not the file that our figures use" in make_data("later")[1].err
    assert made() == {"a/a.obo": b"[Term]\n", "e.txt": b"newer"}


def test_every_address_is_pinned_and_every_open_job_finds_its_files():
    sets = read_sets()
    downloads = {a: keys for entry in sets.values() for a, keys in entry.downloads.items()}
    assert all(re.match(r"https://.*/[0-9a-f]{40}", address) for address in downloads)
    paths = [path for keys in downloads.values() for path in (keys.to, *keys.unpack.values())]
    paths = [*filter(None, paths), "tables/corpus.jsonl", "tables/gsc-plus/", "tables/icd10cm/"]

    def is_made(wanted):
        is_in_folder = any(wanted.startswith(path) for path in paths if path.endswith("/"))
        return is_in_folder or any(fnmatch(f"{path}/", f"{wanted}/*") for path in paths)

    lacking = {
        job.stem
        for job in ROOT.glob("jobs/**/*.yaml")
        if not all(map(is_made, re.findall(r"\.\./data/([^\s,}]+)", job.read_text())))
    }
    assert lacking == {
        *("paper", "clinical-kb-bert", "clinical-kb-albert", "bc5cdr-chemical"),
        *("cometa", "mednli", "i2b2-2010", "i2b2-2012"),
    }


def test_each_row_of_the_readme_names_a_target_that_gets_its_data():
    targets = re.findall(r"`make (reproduce-[\w-]+)`", (ROOT / "README.md").read_text())
    assert len(set(targets)) == 9
    for target in targets:
        dry_run = subprocess.run(["make", "-n", target], cwd=ROOT, capture_output=True, check=True)
        assert b"benchmarks.open_data" in dry_run.stdout
