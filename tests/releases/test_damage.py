"""Each file of a run, a model and a fine-tuning is deleted, and then cut short.

The command that then runs must mend it, do without it, or name it. Never may a model change.
"""

import re
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import keblm_ray
from keblm_ray.cli import main
from keblm_ray.errors import InputError
from keblm_ray.model.loader import SavedModel
from keblm_ray.pretrain import pipeline
from keblm_ray.report.pages import read_run
from keblm_ray.store import Location
from tests.project import CONTRASTIVE, Project
from tests.tasks.corpora import write_tasks

RUN = "run", "recipe.yaml", *CONTRASTIVE, "adapters={a: {objective: synonyms, batch_size: 8}}"


@pytest.fixture
def attempt(keblm, without_ray, monkeypatch, capfd):
    """Gives a command's error, or None."""
    monkeypatch.setattr(pipeline, "write_report", read_run)  # Drawing takes a second.

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["keblm", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capfd.readouterr().err
        return re.search("Error: .*", printed)[0] if stop.value.code else None

    return run


def files_in(folder):
    return {file: file.read_bytes() for file in sorted(Path(folder).rglob("*")) if file.is_file()}


def weights_in(folder):
    return {file: own for file, own in files_in(folder).items() if file.suffix == ".safetensors"}


def each_harmed(folder):
    """Yields each file's path twice, from a folder that is otherwise as it was."""
    whole = files_in(folder := Path(folder).resolve())
    for file, content in whole.items():
        for is_deleted in (True, False):
            file.unlink() if is_deleted else file.write_bytes(content[: len(content) // 2])
            yield file
            shutil.rmtree(folder)
            for path, own in whole.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(own)


def assert_mended_or_named(attempt, command, out, named):
    """`named` are the names of the files that nothing can stand in for."""
    weights, errors = weights_in(f"{out}/model"), set()
    for file in each_harmed(out):
        if error := attempt(*command):
            assert str(file) in error
            errors.add(file.name)
        assert weights_in(f"{out}/model") == weights, file
        SavedModel.from_pretrained(out)
    assert errors == named


@pytest.mark.usefixtures("one_worker")
def test_a_run(attempt):
    assert attempt(*RUN) is None
    assert_mended_or_named(attempt, RUN, "runs/recipe", {"run.json", "result.json", "mixture.json"})


@pytest.mark.usefixtures("one_worker")
def test_a_runs_prepared_data_is_made_again_as_it_was(attempt):
    attempt(*RUN)
    whole = files_in("runs/recipe/tables") | files_in("runs/recipe/examples")
    for file in (*Path("runs/recipe").rglob("*.parquet"),):
        file.write_bytes(file.read_bytes()[:-1])
    assert attempt(*RUN) is None
    assert files_in("runs/recipe/tables") | files_in("runs/recipe/examples") == whole


@pytest.mark.usefixtures("one_worker")
def test_a_new_model_is_not_made_of_damaged_weights(attempt):
    attempt(*RUN)
    weights = weights_in("runs/recipe/model")
    for number, _ in enumerate(each_harmed(*Path("runs/recipe/stages/a").glob("*/weights"))):
        assert attempt(*RUN, f"sources.terms.licence=L{number}") is None
        assert weights_in("runs/recipe/model") == weights

    copies = sorted(Path("runs/recipe").resolve().rglob("adapter.safetensors"))
    for file in copies:
        file.write_bytes(b"\x01" + file.read_bytes()[1:])
    left = files_in("runs/recipe/model")
    assert f"{copies[1]} is missing or damaged" in attempt(*RUN)
    assert files_in("runs/recipe/model") == left


@pytest.mark.parametrize("task", ["pairs", "linking"])
def test_a_fine_tuning(attempt, project, task):
    write_tasks(project.folder)
    command = "finetune", f"{task}.yaml", "--model", "backbone", "--out", "out", "steps=2"
    assert attempt(*command) is None
    assert_mended_or_named(attempt, command, "out", {"study.json", "result.json"})


@pytest.mark.usefixtures("one_worker")
def test_a_model(attempt, project):
    write_tasks(project.folder)
    attempt(*RUN)
    attempt("finetune", "pairs.yaml", "--model", "runs/recipe", "--out", "out", "steps=2")
    shutil.copytree("out/model", "given")
    expected = keblm_ray.load("given").embed(["kidney"])
    for file in each_harmed("given"):
        if file.name == "README.md":
            np.testing.assert_array_equal(keblm_ray.load("given").embed(["kidney"]), expected)
        else:
            with pytest.raises(InputError) as error:
                keblm_ray.load("given")
            assert f"{file} is missing or damaged" in str(error.value)


@pytest.mark.usefixtures("one_worker")
def test_a_status(attempt):
    attempt(*RUN)
    (file := Path("runs/recipe/status.json").resolve()).write_text("{")
    assert str(file) in attempt("status", "runs/recipe")
    file.unlink()
    assert str(file) in attempt("status", "runs/recipe")


def test_the_first_releases_weights_have_no_checksums_and_are_still_checked(attempt):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(filter="data")
    command, model = ("run", "runs/recipe/recipe.yaml"), Location.of("runs/recipe/model")
    weights = weights_in(model.path)
    for file in each_harmed(model.path + "/fusion"):
        with pytest.raises(InputError, match=str(file)):
            SavedModel.from_pretrained(model.path)
    (model / "fusion").delete()
    assert attempt(*command) is None
    assert weights_in(model.path) == weights
    assert {"README.md", "README.new.md"} < set(model.files())
    (examples := Path(Project(Path.cwd()).plan().final.store.train_file(0).path)).unlink()
    assert (attempt(*command), examples.exists()) == (None, True)
    for file in each_harmed(next(Path("runs/recipe/stages/synonyms").glob("*/weights"))):
        assert str(file.parent) in attempt(*command, "sources.terms.licence=new")
        assert weights_in(model.path) == weights
