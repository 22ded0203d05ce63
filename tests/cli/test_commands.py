import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from typer.main import get_command

from keblm_ray import cli
from keblm_ray.cli import _app
from keblm_ray.data import inspection
from keblm_ray.data.shards import KeyRange
from keblm_ray.sources.obo import Obo


@pytest.mark.parametrize("command", ["run", "plan"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.yaml"], "missing.yaml does not exist"),
        (["recipe.yaml", "adapters.synonyms.stpes=1"], "adapters.synonyms.stpes"),
        (["recipe.yaml", "sources.terms.path=gone.obo"], "sources.terms.path: "),
        (["recipe.yaml", "sources.terms.path=backbone"], "has no file whose name fits"),
        (["recipe.yaml", "sources.u={format: umls, path: gone}"], "sources.u.path: "),
        (
            ["recipe.yaml", "sources.t={format: table, path: terms.obo}"],
            "has the columns of no table",
        ),
        (["recipe.yaml", "backbone=no/such-model"], "backbone: no/such-model is neither"),
        (["recipe.yaml", "backbone=./a/b/c"], "backbone: ./a/b/c is neither"),
        (["recipe.yaml", "adapters.descriptions.sources=[diseases]"], "descriptions table"),
        (["recipe.yaml", "consolidate.workers=[4, 2]"], "consolidate.workers: it should be"),
        (["recipe.yaml", "consolidate.workers=[5, 7]"], "5 to 7 workers cannot share"),
        (["recipe.yaml", "consolidate.zero=3"], "consolidate.zero: it should be 0, 1 or 2"),
        (["recipe.yaml", "--out", "."], "would overwrite its recipe.yaml"),
        (["recipe.yaml", "--out", "terms.obo"], "--out: cannot write"),
    ],
)
def test_a_mistake_is_one_message_before_ray_starts(keblm, project, command, arguments, message):
    out, err = keblm(command, *arguments, status=2)
    [line] = err.splitlines()
    assert message in line
    assert not out
    assert not (project.folder / "runs").exists()


def test_a_gpu_without_memory_ends_any_command_with_a_message(monkeypatch, capsys):
    error = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling it")
    monkeypatch.setattr(cli, "_app", lambda: Mock(side_effect=error))
    monkeypatch.setattr(cli, "collect_garbage_rarely", Mock())
    with pytest.raises(SystemExit, match="1"):
        cli.main()
    assert capsys.readouterr().err.startswith("Error: the GPU has too little memory")


def test_inspect_counts_rows(keblm):
    out, _ = keblm("inspect", "obo", "terms.obo", status=0)
    counts = {"concepts": 156, "names": 444, "descriptions": 144, "triples": 144, "documents": 144}
    assert json.loads(out) == counts | {"xrefs": 0}
    out, err = keblm("inspect", "obo", "terms.obo", "scopes=[]", status=0)
    assert json.loads(out)["names"] == 156
    assert err.endswith("Read 156 records.\nDropped 288: EXACT synonym.\n")


def test_inspect_shows_the_first_rows_and_what_is_suspicious(keblm):
    rows = "".join(f"{n};name \x1b{n}|other;{'long ' * 30}\n" for n in range(9))
    Path("x.csv").write_text(f"code;term;text\n{rows};;orphan\n")
    err = keblm("inspect", "table", "x.csv", "columns={concept_id: code, name: term}").err
    assert "names\n  concept_id  name\n  0           name  0|other\n" in err
    assert "long long…\n" in err
    assert "name  3" not in err
    assert "Dropped 1, which is suspicious: an empty cell in a row of names." in err
    assert "Check 9: name with a bar in it" in err
    keys = "columns={concept_id: code, name: term}", "split.term=|"
    assert json.loads(keblm("inspect", "table", "x.csv", *keys).out)["names"] == 18


def test_inspect_shows_no_clinical_note_unasked(keblm):
    Path("discharge.csv").write_text("note_id,note_type,text\n1-DS-1,DS,Secret fever\n")
    printed = keblm("inspect", "mimic-notes", "discharge.csv")
    assert "1-DS-1  (12 characters)" in printed.err
    assert "Secret" not in printed.out + printed.err


def test_inspect_gives_the_same_in_many_partitions(keblm, monkeypatch):
    whole = [keblm("inspect", "obo", "terms.obo", *more) for more in ([], ["--table", "names"])]
    in_memory = Obo(path="terms.obo").read().tables["names"].to_pylist()
    assert list(map(json.loads, whole[1].out.splitlines())) == in_memory
    monkeypatch.setattr(inspection, "HELD_BYTES", 4000)
    assert keblm("inspect", "obo", "terms.obo").out == whole[0].out
    parts = keblm("inspect", "obo", "terms.obo", "--table", "names").out
    assert parts != whole[1].out
    assert sorted(parts.splitlines()) == sorted(whole[1].out.splitlines())


def test_inspect_prints_the_rows_that_a_run_stores(keblm, project):
    out, _ = keblm("inspect", "hpoa", "diseases.hpoa", "--table", "triples", status=0)
    stored = (
        project.prepared()
        .tables["diseases"]
        .shards()["triples"]
        .read(KeyRange())
        .drop_columns("key")
    )
    assert sorted(out.splitlines()) == sorted(map(json.dumps, stored.to_pylist()))
    assert len(stored) == 144


def test_inspect_names_what_there_is(keblm):
    assert "'mimic-notes', 'msi', 'obo'" in keblm("inspect", "owl", "terms.obo", status=2).err
    assert "triples" in keblm("inspect", "hpoa", "x", "--table", "documents", status=2).err


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("keblm_ray.cli", ["torch", "pyarrow", "pydantic", "ray"]),
        ("keblm_ray.inference.ray_inference", ["ray", "transformers", "sklearn"]),
        ("keblm_ray.cli.progress", ["torch", "ray"]),
        ("keblm_ray.cli.summaries", ["transformers", "ray"]),
        ("keblm_ray.cluster.nodes", ["torch"]),
        ("keblm_ray.sources", ["torch", "ray"]),
        ("keblm_ray.data.stream", ["torch"]),
        ("keblm_ray.pretrain.driver", ["transformers", "ray"]),
        ("keblm_ray.pretrain.pipeline", ["transformers", "deepspeed"]),
    ],
)
def test_heavy_libraries_stay_out(module, unwanted):
    program = f"import sys, {module}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert module in imported
    assert not set(unwanted) & set(imported)


def test_every_command_has_an_example_that_it_takes(keblm):
    overview, commands = keblm("--help").out, get_command(_app()).commands
    assert len(commands) == 21
    for name, command in commands.items():
        assert f"  keblm {name} " in overview
        assert f"`keblm {name}" in (Path(__file__).parents[2] / "README.md").read_text()
        examples = re.findall(
            rf"^ +keblm {name} ([^>\n]*)", keblm(name, "--help").out, re.MULTILINE
        )
        assert examples
        for example in examples:
            command.make_context(name, shlex.split(example))
