"""What earlier releases stored still opens, whole, and nothing in it is done again."""

import json
import tarfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import keblm_ray
from keblm_ray.data.shards import KeyRange
from keblm_ray.finetune.trial import Tuner
from keblm_ray.store.record import FORMAT
from tests.project import Project
from tests.releases.record import FINETUNE, RUNS, STEPS, TEXTS, UNFINISHED, answers
from tests.train.workers import train_to_the_end


@pytest.fixture(params=range(1, FORMAT + 1))
def project(request, tmp_path):
    with tarfile.open(Path(__file__).with_name(f"format-{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return Project(tmp_path)


@pytest.fixture
def expected(keblm):
    return json.loads(Path("expected.json").read_text())


def test_its_models_give_the_answers_that_they_gave(expected):
    for name, own in answers().items():
        np.testing.assert_allclose(own, expected[name], atol=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_is_shown_and_not_trained_again(keblm, name):
    summary = json.loads(Path(f"runs/{name}/summary.json").read_text())["stages"]
    *_, final = summary.values()
    assert "The run finished" in keblm("status", f"runs/{name}").out
    keblm("report", f"runs/{name}", "--out", "new.html")
    assert f"{final['after']['document_loss']:.3f}" in Path("new.html").read_text()

    run = keblm_ray.run(f"runs/{name}/recipe.yaml", overrides={"seed": np.int64(0)})
    model, report = (str(Path("runs", name, each).resolve()) for each in ("model", "report.html"))
    assert run == keblm_ray.Run(
        model=model, report=report, before=final["before"], after=final["after"]
    )


def test_a_fine_tuning_is_not_trained_again(keblm):
    scores = Path("runs/tuned/scores.json").read_text()
    with patch.object(Tuner, "run", side_effect=AssertionError):
        keblm(*FINETUNE)
    assert Path("runs/tuned/scores.json").read_text() == scores


def test_its_tables_hold_what_their_sources_give(project):
    for tables in project.plan().tables.values():
        for name, rows in tables.source.read().tables.items():
            if name == "xrefs":  # They are newer than these runs.
                continue
            stored = tables.shards()[name].read(KeyRange(), rows.schema).select(rows.column_names)
            assert sorted(map(str, stored.to_pylist())) == sorted(map(str, rows.to_pylist()))


@pytest.mark.usefixtures("one_worker")
def test_its_checkpoint_resumes_to_the_same_end(project, expected):
    stage = project.plan(*UNFINISHED).final
    assert stage.checkpoint_file.exists()
    train_to_the_end(stage, STEPS)
    for metric in ("description_loss", "document_loss"):
        assert stage.result().after[metric] == pytest.approx(expected["resumed"][metric], abs=1e-4)


@pytest.mark.parametrize("project", [1], indirect=True)
def test_a_trial_that_the_first_release_left_unfinished_resumes(keblm):
    """It was stopped in the third of three epochs. `whole.json` is its end without that stop."""
    with tarfile.open(Path(__file__).with_name("format-1-trial.tar.xz")) as archive:
        archive.extractall(filter="data")
    settings = "--out", "runs/stopped", "epochs=3", "checkpoint_minutes=0"
    assert "resumes from step" in keblm(*FINETUNE[:4], *settings).err
    whole = json.loads(Path("whole.json").read_text())
    [trial] = Path("runs/stopped/trials").iterdir()
    assert json.loads((trial / "result.json").read_text())["dev"] == whole["dev"]
    [label] = keblm_ray.load("runs/stopped").predict([TEXTS])
    assert label.probabilities == pytest.approx(whole["probabilities"], abs=1e-4)


@pytest.mark.parametrize("project", [1], indirect=True)
@pytest.mark.parametrize("task", ["table", "pubtator"])
def test_a_linker_of_the_first_release_is_scored_again_and_not_trained(keblm, task):
    """`TASK-linked.json` has what that release's `link` printed. The table task also has ids and
    composites that it misread."""
    with tarfile.open(Path(__file__).with_name("format-1-linkers.tar.xz")) as archive:
        archive.extractall(filter="data")
    out, given = f"runs/{task}", json.loads(Path(f"{task}-linked.json").read_text())
    keblm("report", out)
    command = "finetune", f"{task}.yaml", "--model", "backbone"
    if task == "pubtator":
        assert "gain over backbone" in keblm(*command, "--out", "runs/new", "--baseline", out).out

    def assert_links_as_it_did(*options):
        found = json.loads(keblm("link", out, *options, given["mention"]).out)["candidates"]
        for own, old in zip(found, given["candidates"], strict=True):
            assert {key: own[key] for key in old} == pytest.approx(old, abs=1e-5)

    assert_links_as_it_did("--dictionary", "CTD_diseases.tsv")
    assert "run its finetune again" in keblm("link", out, "a", status=2).err
    before = json.loads(Path(out, "scores.json").read_text())
    with patch.object(Tuner, "run", side_effect=AssertionError):
        keblm(*command, "--out", out)
    assert (
        json.loads(Path(out, "scores.json").read_text())["test"]["top1"] == before["test"]["top1"]
    )
    assert_links_as_it_did("--dictionary", "CTD_diseases.tsv")
    assert "decision" in keblm("link", out, "--decide", "big kidney").out
