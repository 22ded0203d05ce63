"""Runs and the other commands, with their data at addresses that hold secrets."""

import gzip
import json
import os
import pickle
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import keblm_ray
from keblm_ray.pretrain import pipeline
from keblm_ray.pretrain.source_changes import source_changes
from keblm_ray.sources.reading.locating import forget_addresses
from tests.tasks.corpora import write_tasks

ONE_ADAPTER = "adapters={synonyms: {objective: synonyms, batch_size: 16, held_out: {share: 0.2}}}"


@pytest.fixture
def signed(web, project):
    """Serves a file of the project, and returns its address with a password and a token."""

    def serve(name, token="SECRET1", under=""):
        forget_addresses()
        content = (project.folder / name).read_bytes()
        address = web.put(under + name, content, login="me:SECRET", query=f"t={token}")
        return f"{address.replace('//', '//me:SECRET@')}?t={token}"

    return serve


def assert_no_secret(printed, *folders):
    assert "SECRET" not in printed.out + printed.err
    for folder in (*folders, os.environ["KEBLM_CACHE"]):
        files = [file for file in Path(folder).rglob("*") if file.is_file()]
        assert files
        assert not [file for file in files if b"SECRET" in bytes(file) + file.read_bytes()]


def test_a_run_goes_by_the_bytes_and_keeps_no_secret(
    keblm, project, web, signed, without_ray, one_worker
):
    def run(path):
        del without_ray[:]
        return keblm("run", "recipe.yaml", ONE_ADAPTER, f"sources.terms.path={path}")

    assert_no_secret(run(signed("terms.obo")), project.out)
    assert without_ray == ["synonyms", "consolidate"]
    manifest = (project.out / "model/manifest.json").read_bytes()
    for path in ("terms.obo", signed("terms.obo", "SECRET2", under="moved/")):
        assert "Nothing to train" in run(path).err

    asked = len(web.answers)
    forget_addresses()
    assert "Nothing to train" in keblm("run", str(project.out / "recipe.yaml")).err
    assert len(web.answers) == asked
    assert (project.out / "model/manifest.json").read_bytes() == manifest

    plan = project.plan(ONE_ADAPTER, f"sources.terms.path={signed('terms.obo')}")
    with Path("terms.obo").open("a") as ontology:
        ontology.write('\n[Term]\nid: X:1\nname: sore eye\nsynonym: "aching eye" EXACT []\n')
    changed = signed("terms.obo")
    assert "sources.terms has changed terms.obo." in source_changes(plan)[0]
    run(changed)
    assert without_ray == ["synonyms", "consolidate"]


def test_python_runs_a_dict_with_addresses(keblm, project, web, signed, without_ray, one_worker):
    write_tasks(project.folder)

    def recipe(token):
        terms, dev = signed("terms.obo", token), {"path": signed("linking-dev.tsv", token)}
        keys = yaml.safe_load(Path("recipe.yaml").read_text())
        keys["adapters"] = {"synonyms": keys["adapters"]["synonyms"]}
        keys["sources"] = {"terms": {"format": "obo", "path": terms}}
        return keys | {"evaluate": {"task": "linking", "dev": dev, "dictionary": terms}}

    first, same = keblm_ray.run(recipe("SECRET1")), recipe("SECRET2")
    assert keblm_ray.run(same).model == first.model
    assert without_ray == ["synonyms", "consolidate"]
    web.pages["terms.obo"].body += b'\n[Term]\nid: X:1\nname: eye\nsynonym: "oculus" EXACT []\n'
    keblm_ray.run(same)
    assert without_ray == ["synonyms", "consolidate"] * 2
    assert_no_secret(keblm("report", str(Path(first.model).parent)), "runs")


def test_nodes_need_neither_the_drivers_disk_nor_the_address(
    project, web, signed, store, monkeypatch
):
    Path(project.folder / "notes.txt.gz").write_bytes(gzip.compress(b"big kidney\nsmall heart\n"))
    keys = [f"sources.notes={{format: text, path: '{signed('notes.txt.gz')}'}}"]
    keys += [f"sources.terms.path={signed('terms.obo')}", ONE_ADAPTER]
    on_s3 = type(project)(project.folder, uri="s3://bucket/from-addresses")
    plan, cache = on_s3.plan(*keys), Path(os.environ["KEBLM_CACHE"])

    def on_another_node(calls):
        sent = pickle.dumps(calls)
        assert b"SECRET" not in sent
        hidden = shutil.move(cache, f"{cache}-hidden")
        results = [call() for call in pickle.loads(sent)]
        shutil.move(hidden, cache)
        return results

    required = {}
    cluster = SimpleNamespace(is_private=False, require_shared=required.update)
    monkeypatch.setattr("keblm_ray.pretrain.pipeline.has_ray", lambda: True)
    monkeypatch.setattr(pipeline, "connected", lambda: nullcontext(cluster))
    monkeypatch.setattr(pipeline, "run_parallel", on_another_node)
    pipeline.prepare(plan.tables, plan.run)
    assert sorted(required) == ["--out", "sources.diseases.path"]
    assert web.answers == [200, 200]
    assert plan.tables["notes"].counts().rows["documents"] == 2
    local = project.plan(ONE_ADAPTER).tables["terms"]
    assert plan.tables["terms"].folder.name == local.folder.name
    assert plan.tables["terms"].counts().rows["names"] == len(local.source.read().tables["names"])


def test_each_command_answers_as_it_does_for_the_files(keblm, project, web, signed):
    write_tasks(project.folder)
    for command in [
        "inspect obo terms.obo --table names",
        "link backbone --dictionary terms.obo kidney",
        "annotate backbone linking-dev.tsv --column mention --dictionary terms.obo",
    ]:
        printed = keblm(*command.replace("terms.obo", signed("terms.obo")).split())
        assert printed.out == keblm(*command.split()).out
        assert_no_secret(printed)
    for out, path in (("here.tsv", "terms.obo"), ("there.tsv", signed("terms.obo"))):
        keblm("map", "backbone", path, "--dictionary", path, "--out", out)
    assert Path("there.tsv").read_text() == Path("here.tsv").read_text()

    task = yaml.safe_load(Path("linking.yaml").read_text()) | {"epochs": 0}
    task |= {key: signed(task[key]) for key in ("train", "dev", "test", "dictionary")}
    Path("there.yaml").write_text(yaml.safe_dump(task))
    printed = keblm("finetune", "there.yaml", "--model", "backbone", "--out", "there")
    keblm("report", "there")
    assert_no_secret(printed, "there")
    here = keblm("evaluate", "linking.yaml", "--model", "backbone").out
    scores = json.loads(Path("there/scores.json").read_text())
    assert scores["dev"]["top1"] == json.loads(here)["dev"]["top1"]
    assert web.downloads == 4


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("plan recipe.yaml sources.terms.path=ADDRESS", "sources.terms.path: ROOT/a.obo cannot be"),
        ("inspect obo ADDRESS sha256=abc", "sha256: a SHA-256 is 64 hexadecimal digits"),
        ("inspect obo http://me:a/SECRET@127.0.0.1/a.obo", "path: this address has no valid host"),
        ("link backbone --dictionary ADDRESS x", "ROOT/a.obo cannot be downloaded"),
        ("run ADDRESS", "Only a source, a dictionary or a task's split"),
    ],
)
def test_a_mistake_is_one_message(keblm, web, command, message):
    address = f"{web.root}/a.obo?t=SECRET".replace("//", "//SECRET@")
    printed = keblm(*command.replace("ADDRESS", address).split(), status=2).err
    assert printed.startswith(f"Error: {message.replace('ROOT', web.root)}")
    assert "SECRET" not in printed
    assert len(web.answers) <= 1
