"""Dicts and tables give what the same content gives from files, through the commands."""

import json
import shutil
import tempfile
from pathlib import Path

import lxml.html
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import keblm_ray
from keblm_ray import InputError
from keblm_ray.api.arguments import identity, read_keys
from keblm_ray.sources.dictionaries import name_source
from keblm_ray.store import Location
from tests.cli.test_private_copies import open_to_others

pytestmark = pytest.mark.usefixtures("keblm", "usual_umask")
SECRET = "Jane Roe"


def read_tsv(name):
    return pd.read_csv(name, sep="\t")


@pytest.fixture
def names(keblm):
    return name_source("terms.obo").read().tables["names"].to_pandas()


@pytest.fixture
def linking(names):
    return {"task": "linking", "dev": read_tsv("linking-dev.tsv"), "dictionary": names}


@pytest.fixture
def trained(without_ray, one_worker):
    return without_ray


def recipe_of(source):
    adapter = {"objective": "synonyms", "batch_size": np.int64(16), "held_out": {"share": 0.2}}
    sources = {"terms": source}
    consolidate = {"sources": ("terms",), "held_out": {"share": 0.2}}
    return {
        "backbone": Path("backbone"),
        "sources": sources,
        "adapters": {"synonyms": adapter},
        "consolidate": consolidate,
    }


def parquet_cells(folder):
    tables = (pq.read_table(file) for file in Path(folder).rglob("*.parquet"))
    return " ".join(str(table.to_pydict()) for table in tables)


def test_a_table_trains_as_its_file_does_and_resumes_by_its_content(keblm, names, trained):
    names.to_csv("names.csv", index=False)
    from_file = keblm_ray.run(recipe_of({"format": "table", "path": "names.csv"}))
    run = keblm_ray.run(recipe := recipe_of(names), out="ours")
    assert recipe["sources"]["terms"] is names
    texts = ["big kidney", "sore eye"]
    np.testing.assert_array_equal(*(keblm_ray.load(r).embed(texts) for r in (run, from_file)))
    assert run.to_frame()["after"].to_dict() == from_file.after
    assert from_file.out == keblm_ray.run(recipe_of({"format": "table", "path": "names.csv"})).out

    trained.clear()
    alike = names.astype("category").assign(seen=pd.Timestamp.now()).set_index("concept_id")
    keblm_ray.run(recipe_of(alike), out="ours")
    assert "Nothing to train" in keblm("run", "ours/recipe.yaml").err
    shutil.rmtree("ours/tables")
    keblm_ray.run(recipe_of({"path": pa.Table.from_pandas(names)}), out="ours")
    assert trained == []

    names.loc[3, "name"] = "another name"
    keblm_ray.run(recipe_of(names), out="ours")
    assert "synonyms" in trained


def test_a_run_keeps_only_what_it_reads_and_only_for_its_owner(names, trained):
    withdrawn = pd.DataFrame({"concept_id": ["X"], "name": [SECRET], "consent": ["no"]})
    table = pd.concat([names.assign(consent="yes"), withdrawn]).assign(patient=SECRET)
    keblm_ray.run(recipe_of({"path": table, "where": {"consent": "yes"}}), out="ours")
    assert "big kidney" in parquet_cells("ours/tables/given")
    assert SECRET not in parquet_cells(".")
    assert open_to_others("ours") == []


def test_a_run_in_a_store_has_its_tables_there_for_the_workers(keblm, names, trained, store):
    run = keblm_ray.run(recipe_of(names), out="s3://bucket/my%20run")
    stored = yaml.safe_load((Location.of(run.out) / "recipe.yaml").read_bytes())
    copy = Location.of(stored["sources"]["terms"]["path"])
    assert not copy.is_local
    assert copy.read_table().to_pydict() == names.to_dict("list")
    assert "Nothing to train" in keblm("run", f"{run.out}/recipe.yaml").err


def test_checked_links_are_a_task_as_they_are(names):
    model = keblm_ray.load("backbone")
    links = model.decide(pd.Series(["big kidney", None, "sore eye"]), names).to_frame()
    links.loc[2, "concept_id"] = "XP:0"
    scores = keblm_ray.evaluate({"task": "linking", "dev": links, "dictionary": names}, model)
    assert scores["dev"]["top1"] == 0.5


def test_a_refused_recipe_leaves_no_text_and_names_the_table(names):
    with pytest.raises(InputError, match=r"^sources.terms.path: the table terms has the columns"):
        keblm_ray.run(recipe_of(names[["name"]]), out="ours")
    with pytest.raises(InputError, match="Did you mean seed"):
        keblm_ray.run(recipe_of(names) | {"seeds": 1}, out="ours")
    assert parquet_cells("ours") == ""
    Path("mine/tables").mkdir(parents=True)
    with pytest.raises(InputError, match=r"Choose another out\.$"):
        keblm_ray.run(recipe_of(names), out="mine")


def test_a_files_recipe_takes_tables_and_tasks_as_overrides(keblm, names, linking, trained):
    Path("jobs").mkdir()
    keys = recipe_of({"format": "table", "path": "absent.csv"}) | {"backbone": "../backbone"}
    keys["adapters"]["synonyms"]["batch_size"], keys["consolidate"]["sources"] = 16, ["terms"]
    Path("jobs/ours.yaml").write_text(yaml.safe_dump(keys))
    tasks = {"lay": linking | {"dictionary": "../terms.obo"}}
    run = keblm_ray.run(
        "jobs/ours.yaml", overrides={"sources.terms.path": names, "evaluate": tasks}
    )
    assert run.out == str(Path("runs/ours").absolute())
    by_command = json.loads(
        keblm("evaluate", "linking.yaml", "--model", run.out, "pooling=null").out
    )
    assert run.tasks.to_frame().loc[("lay", "top1"), "model"] == by_command["dev"]["top1"]
    assert "unseen_top1" in lxml.html.fromstring(run._repr_html_()).text_content()


@pytest.mark.parametrize("task", ["linking", "pairs"])
def test_tables_fine_tune_as_their_files_do(keblm, names, task, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    keblm("finetune", f"{task}.yaml", "--model", "backbone", "--out", "files", "epochs=1")
    keys = yaml.safe_load(Path(f"{task}.yaml").read_text()) | {"epochs": 1}
    del keys["format"]
    keys |= {split: read_tsv(keys[split]) for split in ("train", "dev", "test")}
    keys["dev"] = {"path": pa.Table.from_pandas(keys["dev"])}
    keys |= {"dictionary": names} if task == "linking" else {}

    tuned = keblm_ray.finetune(keys, keblm_ray.load("backbone"))
    expected = json.loads(Path("files/results.json").read_text())["scores"]
    assert tuned.scores == {
        s: {m: x["mean"] for m, x in row.items()} for s, row in expected.items()
    }
    assert keblm_ray.load(tuned).task == task
    assert list(temporary.iterdir()) == open_to_others(tuned.out) == []
    assert f"{100 * tuned.to_frame()['score'].iloc[0]:.1f}" in tuned._repr_html_()

    again = keblm_ray.finetune(keys, "backbone", baseline=tuned)
    assert again.out == tuned.out
    assert len(list(Path(tuned.out, "trials").iterdir())) == 1
    assert set(again.to_frame()["gain"]) == {0}
    scored = keblm_ray.evaluate(keys, tuned)
    assert {m: scored["test"][m] for m in tuned.scores["test"]} == tuned.scores["test"]


def test_scores_and_comparisons_are_those_of_the_commands(keblm, linking):
    only_dev = "train=null", "test=null", "pooling=null"
    printed = json.loads(keblm("evaluate", "linking.yaml", "--model", "backbone", *only_dev).out)
    scores = keblm_ray.evaluate(linking, "backbone")
    assert scores == printed
    assert scores.to_frame().loc["dev", "top5"] == printed["dev"]["top5"]
    assert f"{printed['dev']['top5']:.3f}" in scores._repr_html_()
    compared = keblm_ray.compare([linking, linking], "backbone").to_frame()
    assert compared.loc[("linking-2", "top1"), "tfidf"] == printed["dev"]["tfidf_top1"]


@pytest.mark.parametrize(
    "change",
    [
        lambda found, notes: found.to_frame(with_text=True),
        lambda found, notes: found.to_frame(with_text=True).sample(frac=1).reset_index(drop=True),
        lambda found, notes: notes.to_frame("text").assign(spans=found),
    ],
)
def test_annotations_are_a_task_as_they_are(names, change):
    texts = ["A big kidney and a sore eye. Fine.\nNo bent nose.", None, "Fine.", "=big kidney"]
    notes, model = pd.Series(texts, list("wxyz")), keblm_ray.load("backbone")
    table = change(model.annotate(notes, dictionary=names), notes)
    scores = keblm_ray.evaluate({"task": "annotation", "dev": table, "dictionary": names}, model)
    assert [scores["dev"][key] for key in ("documents", "mentions", "f1")] == [3, 4, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dev": pd.DataFrame({"mention": ["a", None], "concept_id": "b"})}, "table dev, row 2: "),
        ({"dev": pd.DataFrame({"term": ["a"], "code": ["b"]})}, "the table dev needs the columns"),
        ({"dev": pd.DataFrame(columns=["mention", "concept_id"])}, "^dev: the table has no rows"),
        ({"format": "pubtator"}, "^format: dev is a table"),
        ({"task": "tagging"}, "^dev: the table needs the columns text and spans"),
        ({"task": None}, "^task: "),
    ],
)
def test_a_mistake_names_its_key(linking, change, message):
    with pytest.raises(InputError, match=message):
        keblm_ray.evaluate(linking | change, "backbone")


def test_tasks_that_read_other_files_get_other_folders():
    for folder in "ab":
        Path(folder).mkdir()
        Path(folder, "task.yaml").write_text("train: train.jsonl")
    addresses = (f"https://example.org/{end}" for end in ("get?id=7", "get?id=8", "a.csv?key=1"))
    tasks = ["a/task.yaml", "b/task.yaml", *({"train": address} for address in addresses)]
    signed_anew = {"train": "https://example.org/a.csv?key=2"}
    names = [identity(read_keys(task, None, "task")) for task in (*tasks, signed_anew)]
    assert len(set(names)) == len(tasks)
    assert names[-1] == names[-2]


def test_no_table_is_copied_into_the_run_to_start_from(names):
    Path("old").mkdir()
    with pytest.raises(InputError, match="is never changed"):
        keblm_ray.run(recipe_of(names) | {"start_from": "old"}, out="old/next")
    assert not list(Path("old").iterdir())
