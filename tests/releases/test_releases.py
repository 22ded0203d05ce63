"""What earlier releases stored still opens, whole, and nothing in it is trained again.

`format-N` is what `record.py` stored in that format. `format-2-contrastive` is of the last release
of format 2, f81a429. Its `runs/` has a run by the default method with an unfinished consolidation,
a linker that was fine-tuned from it, and a run whose `margin` implied KEBLM's method. Its
`continued/` is what that release added to `format-1` when it trained on with other synonyms.
"""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import keblm_ray
from keblm_ray.data.shards import KeyRange
from keblm_ray.finetuning.trial import Tuner
from keblm_ray.runs.metadata import RunMetadata
from keblm_ray.sources.hpoa import Hpoa
from keblm_ray.sources.obo import Obo
from keblm_ray.store import Location
from keblm_ray.store.record import FORMAT
from tests.project import Project
from tests.releases.record import FINETUNE, RUNS, SHORT, STEPS, TEXTS, UNFINISHED, answers, unpack
from tests.train.workers import train_to_the_end

CONTRASTIVE = "format-2-contrastive"
FORMATS = [f"format-{number}" for number in range(1, FORMAT + 1)]


def archives(*names):
    return pytest.mark.parametrize("project", names, indirect=True)


@pytest.fixture(params=FORMATS)
def project(request, tmp_path):
    return unpack(request.param, tmp_path)


@pytest.fixture
def expected(keblm):
    return json.loads(Path("expected.json").read_text())


def files_in(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_its_models_give_the_answers_that_they_gave(expected):
    for name, answer in answers().items():
        np.testing.assert_allclose(answer, expected[name], atol=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_is_shown_and_not_trained_again(keblm, without_ray, expected, name):
    summary = json.loads(Path(f"runs/{name}/summary.json").read_text())["stages"]
    *_, final = summary.values()
    stored = files_in("runs")
    assert "The run finished" in keblm("status", f"runs/{name}").out
    keblm("report", f"runs/{name}", "--out", "new.html")
    assert f"{final['after']['document_loss']:.3f}" in Path("new.html").read_text()
    keblm_ray.load(f"runs/{name}")
    assert files_in("runs") == stored

    for _ in ("migrating", "migrated"):
        run = keblm_ray.run(f"runs/{name}/recipe.yaml", overrides={"seed": np.int64(0)})
        model, report = (str(Path("runs", name, x).resolve()) for x in ("model", "report.html"))
        assert (run.model, run.report) == (model, report)
        assert (run.before, run.after) == (final["before"], final["after"])
    assert without_ray == []
    np.testing.assert_allclose(keblm_ray.load(model).embed(TEXTS), expected[name], atol=1e-4)
    results = {x: y for x, y in stored.items() if x.parts[2] in ("stages", "examples", "tables")}
    assert results.items() <= files_in("runs").items()


def test_a_fine_tuning_is_not_trained_again(keblm, without_ray):
    scores = Path("runs/tuned/scores.json").read_text()
    for _ in ("migrating", "migrated"):
        with patch.object(Tuner, "run", side_effect=AssertionError):
            keblm(*FINETUNE)
        assert Path("runs/tuned/scores.json").read_text() == scores
        keblm("run", "runs/recipe/recipe.yaml")  # It may write the model's manifest again.


def test_its_tables_hold_what_their_sources_give(project):
    for tables in project.plan().data_versions[-1].tables.values():
        for name, rows in tables.source.read().tables.items():
            if name == "xrefs":  # They are newer than some of these runs.
                continue
            stored = tables.shards()[name].read(KeyRange(), rows.schema).select(rows.column_names)
            assert sorted(map(str, stored.to_pylist())) == sorted(map(str, rows.to_pylist()))


@archives(*FORMATS, CONTRASTIVE)
@pytest.mark.usefixtures("one_worker")
def test_its_checkpoint_resumes_to_the_same_end(keblm, without_ray, project, expected):
    """The run is first migrated with other settings than those of the checkpoint."""
    keblm("run", "recipe.yaml", *SHORT)
    stage = project.plan(*UNFINISHED).final
    assert stage.checkpoint_file.exists()
    train_to_the_end(stage, STEPS)
    losses = {metric: value for metric, value in expected["resumed"].items() if "loss" in metric}
    assert losses
    assert {x: stage.result().after[x] for x in losses} == pytest.approx(losses, abs=1e-4)


@archives(CONTRASTIVE)
def test_a_contrastive_run_and_its_linker_are_as_they_were(keblm, expected):
    def assert_same_answers():
        for name in ("recipe", "linker"):
            vectors = keblm_ray.load(f"runs/{name}").embed(TEXTS)
            np.testing.assert_allclose(vectors, expected[name], atol=1e-4)
        for text, link in zip(TEXTS, expected["links"], strict=True):
            found = json.loads(keblm("link", "runs/linker", "--decide", text).out)
            for ours, theirs in zip(found["candidates"], link["candidates"], strict=True):
                scores = {x: pytest.approx(theirs[x], abs=1e-4) for x in ("score", "rank_score")}
                assert ours == theirs | scores
        # That release's calibration knew no missing concepts, and so must not decide.
        equal, other = keblm_ray.load("runs/linker").decide(["big kidney", "big kidney 2"])
        assert (equal.decision, other.decision != "accept") == ("accept", True)

    assert_same_answers()
    assert "run its finetune again" in keblm("link", "runs/linker", "--decide", "a").err
    models = files_in("runs/recipe/model") | files_in("runs/linker/model")
    for recipe in (["recipe.yaml", *SHORT], ["runs/recipe/recipe.yaml"]):
        assert "Nothing to train" in keblm("run", *recipe).err
    command = "finetune", "linking.yaml", "--model", "runs/recipe", "epochs=1"
    assert "gain over" in keblm(*command, "--out", "new", "--baseline", "runs/linker").out
    with patch.object(Tuner, "run", side_effect=AssertionError):
        keblm(*command, "--out", "runs/linker")
    assert files_in("runs/recipe/model") | files_in("runs/linker/model") == models
    assert_same_answers()
    assert "24 dev mentions" in keblm("link", "runs/linker", "--decide", "a").err


@archives(CONTRASTIVE)
def test_excluded_names_keep_the_spelling_that_named_their_stages(project, monkeypatch):
    monkeypatch.setattr(Obo, "version", 2)
    monkeypatch.setattr(Hpoa, "version", 1)
    rows = ["Stage IV pale\u2013rib\tXP:0", "Crohn's .5mg\tXP:1", "RENAL\tXP:0"]
    (project.folder / "dev.tsv").write_text("\n".join(["mention\tconcept_id", *rows]))
    task = "{task: linking, format: table, dev: dev.tsv, dictionary: terms.obo}"
    (project.folder / "task.yaml").write_text(task)
    plan = project.plan(*SHORT, "evaluate=task.yaml", "exclude_task_names=true")
    by_that_release = "dfac031682ede87d 3cf88961670be489 35d2610f8a23e2f8 3339dc625d893698"
    assert " ".join(stage.fingerprint for stage in plan.stages) == by_that_release


@archives(CONTRASTIVE)
def test_a_run_keeps_the_method_that_its_recipe_implied(keblm):
    adapters = "adapters={a: {objective: relations, batch_size: 16, steps: 8, margin: 2}}"
    command = "run", "recipe.yaml", *SHORT, adapters, "--out"
    for _ in ("migrating", "migrated"):
        assert "Nothing to train" in keblm(*command, "runs/implied").err
    assert "method: keblm" in keblm(*command, "runs/new", status=2).err


@archives(CONTRASTIVE)
def test_one_command_by_the_other_method_does_not_change_the_runs_method(project):
    contrastive = project.recipe("method=null", "adapters={a: {objective: synonyms}}").method
    mark = project.folder / "runs/recipe/run.json"
    mark.write_text(json.dumps(json.loads(mark.read_text()) | {"method": "keblm"}))
    for keys, method in [("", contrastive), (", alpha: 3", "keblm")]:
        adapters = f"adapters={{a: {{objective: synonyms{keys}}}}}"
        assert project.recipe("method=null", adapters).method == method
    assert contrastive == "contrastive"


@archives("format-1")
def test_a_format_1_run_that_was_continued_in_format_2_keeps_both_trainings(
    keblm, without_ray, tmp_path_factory
):
    later = unpack(CONTRASTIVE, tmp_path_factory.mktemp("later")).folder
    shutil.copytree(later / "continued", ".", dirs_exist_ok=True)
    finals = set()
    for overrides in (["adapters.synonyms.pairs_per_concept=2"], []):
        assert "are gone" not in keblm("run", "recipe.yaml", *SHORT, *overrides).err
        finals.add(json.loads(Path("runs/recipe/model/manifest.json").read_text())["fingerprint"])
    assert (without_ray, len(finals)) == ([], 2)


@archives(CONTRASTIVE)
def test_every_kind_of_settings_is_migrated_with_its_own_defaults(project):
    mark = project.out / "run.json"
    stored = json.loads(mark.read_text())["defaults"].values()
    settings = RunMetadata.at(Location.of(mark)).settings
    formats = {defaults["format"] for defaults in stored if "namespace" in defaults}
    assert len(formats) == 15
    for format in formats:
        assert settings[f"source.{format}"].defaults["format"] == format
    for kind, kept in settings.items():
        group, _, name = kind.partition(".")
        if group in ("keblm", "contrastive") and name != "consolidate":
            assert kept.defaults["objective"] == name
            assert ("scale" in kept.defaults) == (group == "contrastive" and name != "triples")
        assert kept.added == (["noise", "int8"] if "scale" in kept.defaults else [])


@archives("format-1")
@pytest.mark.usefixtures("one_worker")
def test_a_migration_that_is_killed_at_any_write_loses_nothing(
    keblm, without_ray, expected, monkeypatch
):
    monkeypatch.setattr("keblm_ray.pretrain.pipeline.write_report", lambda _: None)
    stages, write = files_in("runs/recipe/stages"), Location.write_bytes
    fatal = {"run.json", "recipe.yaml", "counts.json", "manifest.json", "summary.json"}
    survived = set()

    def killed_at_each_new_write(file, content):
        if file.name in fatal and (written := (file.path, content)) not in survived:
            survived.add(written)
            raise KeyboardInterrupt
        write(file, content)

    monkeypatch.setattr(Location, "write_bytes", killed_at_each_new_write)
    for _ in range(30):
        try:
            keblm_ray.run("runs/recipe/recipe.yaml")
            break
        except KeyboardInterrupt:
            pass
    else:
        pytest.fail("It never finished.")
    assert {Path(path).name for path, _ in survived} == fatal
    assert (without_ray, files_in("runs/recipe/stages")) == ([], stages)
    vectors = keblm_ray.load("runs/recipe").embed(TEXTS)
    np.testing.assert_allclose(vectors, expected["recipe"], atol=1e-4)


@archives("format-1")
def test_a_run_migrates_in_an_object_store(keblm, without_ray, expected, project, store):
    out = "s3://bucket/migrated"
    Location.of(project.out).copy_to(Location.of(out))
    assert "Nothing to train" in keblm("run", "recipe.yaml", *SHORT, "--out", out).err
    assert json.loads((Location.of(out) / "run.json").read_bytes())["format"] == FORMAT
    assert all(Project(project.folder, uri=out).plan(*SHORT).metadata.same_examples.values())
    np.testing.assert_allclose(keblm_ray.load(out).embed(TEXTS), expected["recipe"], atol=1e-4)


@archives("format-1")
def test_a_trial_that_the_first_release_left_unfinished_resumes(keblm):
    """It was stopped in the third of three epochs. `whole.json` is its end without that stop."""
    unpack("format-1-trial", ".")
    settings = "--out", "runs/stopped", "epochs=3", "checkpoint_minutes=0"
    assert "resumes from step" in keblm(*FINETUNE[:4], *settings).err
    whole = json.loads(Path("whole.json").read_text())
    [trial] = Path("runs/stopped/trials").iterdir()
    assert json.loads((trial / "result.json").read_text())["dev"] == whole["dev"]
    [label] = keblm_ray.load("runs/stopped").predict([TEXTS])
    assert label.probabilities == pytest.approx(whole["probabilities"], abs=1e-4)


@archives("format-1")
@pytest.mark.parametrize("task", ["table", "pubtator"])
def test_a_linker_of_the_first_release_is_scored_again_and_not_trained(keblm, task):
    """`TASK-linked.json` has what that release's `link` printed. The table task also has ids and
    composites that it misread."""
    unpack("format-1-linkers", ".")
    out, given = f"runs/{task}", json.loads(Path(f"{task}-linked.json").read_text())
    keblm("report", out)
    command = "finetune", f"{task}.yaml", "--model", "backbone"
    if task == "pubtator":
        assert "gain over backbone" in keblm(*command, "--out", "runs/new", "--baseline", out).out

    def assert_links_as_it_did(*options):
        found = json.loads(keblm("link", out, *options, given["mention"]).out)["candidates"]
        for ours, old in zip(found, given["candidates"], strict=True):
            assert {key: ours[key] for key in old} == pytest.approx(old, abs=1e-5)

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
