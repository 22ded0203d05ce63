"""A corrected reader reads its source again, and only the stages whose examples differ train."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow.compute as pc
import pytest

import keblm_ray
from keblm_ray.objectives.presets import objective_class
from keblm_ray.objectives.synonyms import SynonymsMultiSimilarity
from keblm_ray.pretrain import pipeline
from keblm_ray.sources import FORMATS
from tests.project import JOINT, Project
from tests.releases.record import RUNS, SHORT, TEXTS, UNFINISHED, unpack
from tests.tasks.corpora import write_tasks

pytestmark = pytest.mark.usefixtures("one_worker")
RUN = "run", "recipe.yaml", *SHORT
WHY = "It lost every tenth name."


@pytest.fixture(params=["format-1", "format-2", "today"])
def stored(request, keblm, project, without_ray):
    """Puts a finished run in the project. The archives' OBO files were read by version 1."""
    if request.param == "today":
        keblm(*RUN)
        without_ray.clear()
    else:
        unpack(request.param, project.folder)
    return project


@pytest.fixture
def correct(monkeypatch):
    """Raises a class's version. A reader then also reads `new` wherever its file has `old`."""

    def correct(kind, old=None, new=None):
        monkeypatch.setattr(kind, "version", kind.version + 1)
        monkeypatch.setattr(kind, "correction", WHY)
        if old:
            settle = kind.settle

            def corrected(self, raw, tally):
                tables = settle(self, raw, tally)
                names = tables["names"]
                rows = [row | {"name": row["name"].replace(old, new)} for row in names.to_pylist()]
                return tables | {"names": names.from_pylist(rows, names.schema)}

            monkeypatch.setattr(kind, "settle", corrected)

    return correct


def files_in(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {file.relative_to(folder): file.read_bytes() for file in files}


def test_equal_examples_train_nothing(keblm, stored, without_ray, correct):
    correct(FORMATS["obo"])
    err = keblm(*RUN).err
    assert f"sources.terms has been corrected since this run used it. {WHY}" in err
    assert "Reading terms." in err
    assert "trains again" not in err
    assert without_ray == []
    assert not (stored.out / "earlier-models").exists()

    err = keblm(*RUN).err
    assert "corrected" not in err
    assert "Reading" not in err


def test_a_new_spelling_is_no_correction(keblm, stored, without_ray, correct, monkeypatch):
    correct(FORMATS["obo"])
    monkeypatch.setattr(SynonymsMultiSimilarity, "normalize", lambda _, names: pc.utf8_upper(names))
    assert "trains again" not in keblm(*RUN).err
    assert without_ray == []


def test_a_source_that_gains_a_file_keeps_the_earlier_model(keblm, project, without_ray):
    (terms := project.folder / "terms").mkdir()
    shutil.move(project.folder / "terms.obo", terms)
    keblm(*RUN, "sources.terms.path=terms")
    model = files_in(project.out / "model")
    (terms / "more.obo").write_text('[Term]\nid: Y:1\nname: big\nsynonym: "wide" EXACT []\n')
    keblm(*RUN, "sources.terms.path=terms")
    [earlier] = (project.out / "earlier-models").iterdir()
    assert files_in(earlier) == model != files_in(project.out / "model")


def test_only_stages_whose_examples_differ_train_again(keblm, stored, without_ray, correct):
    stages, model = files_in(stored.out / "stages"), files_in(stored.out / "model")
    vectors = keblm_ray.load(stored.out).embed(TEXTS)
    correct(FORMATS["obo"], "big", "huge")  # Only synonyms have this word.

    err = keblm(*RUN).err
    assert without_ray == ["synonyms", "consolidate"]
    assert WHY in err
    assert sorted({line for line in err.splitlines() if "trains again" in line}) == [
        "adapters.synonyms trains again: the correction of sources.terms changes it.",
        "consolidate trains again: it builds on synonyms.",
    ]
    assert stages.items() < files_in(stored.out / "stages").items()
    [earlier] = (stored.out / "earlier-models").iterdir()
    assert str(earlier) in err
    assert files_in(earlier) == model
    np.testing.assert_array_equal(keblm_ray.load(earlier).embed(TEXTS), vectors)
    assert not np.allclose(keblm_ray.load(stored.out).embed(TEXTS), vectors)

    err = keblm(*RUN).err
    assert "Nothing to train" in err
    assert "correct" not in err


@pytest.mark.slow
@pytest.mark.cluster
def test_plan_says_the_same_and_trains_nothing(tmp_path):
    """This run is made to have misread its file: one of its stored examples has another text."""
    project = unpack("format-2", tmp_path)
    examples = project.out / "examples"
    [synonyms] = (file.parent for file in examples.rglob("candidates.arrow"))
    shutil.copy(synonyms / "held_out.parquet", synonyms / "train-00000.parquet")
    counts = json.loads((synonyms / "counts.json").read_text())
    (synonyms / "counts.json").write_text(json.dumps(counts | {"files": [counts["held_out"]]}))
    shutil.rmtree(project.out / "tables")  # Or they would show that the file was read rightly.
    stages, model = files_in(project.out / "stages"), files_in(project.out / "model")

    done = project.keblm("plan", "recipe.yaml", *SHORT, "--hardware", "1xH100")
    assert "adapters.synonyms trains again: the correction of sources.terms" in done.stderr
    assert "consolidate trains again: it builds on synonyms." in done.stderr
    assert (files_in(project.out / "stages"), files_in(project.out / "model")) == (stages, model)
    left = [stage.name for stage in project.plan(*SHORT).stages if not stage.is_done]
    assert left == ["synonyms", "consolidate"]


def test_a_checkpoint_is_left_only_if_its_examples_differ(keblm, project, without_ray, correct):
    unpack("format-2", project.folder)
    checkpoint = project.plan(*UNFINISHED).final.checkpoint_file
    correct(FORMATS["obo"], "big", "huge")
    keblm("run", "recipe.yaml", *UNFINISHED)
    assert checkpoint.exists()
    assert project.plan(*UNFINISHED).final.checkpoint_file != checkpoint


def test_a_joint_run_trains_again_if_its_triples_differ(keblm, project, without_ray, monkeypatch):
    unpack("format-1", project.folder)
    hpoa = FORMATS["hpoa"]
    settle = hpoa.settle

    def without_a_triple(self, raw, tally):
        tables = settle(self, raw, tally)
        return tables | {"triples": tables["triples"][1:]}

    monkeypatch.setattr(hpoa, "version", hpoa.version + 1)
    monkeypatch.setattr(hpoa, "settle", without_a_triple)
    assert Project(project.folder, "joint").plan(*RUNS["joint"]).is_done
    assert "joint trains again" in keblm("run", "runs/joint/recipe.yaml").err
    assert without_ray == ["joint"]
    assert Project(project.folder, "joint").plan(JOINT, "joint.steps=8").is_done


@pytest.mark.parametrize("stored", ["format-1", "today"], indirect=True)
@pytest.mark.parametrize("deleted", [["examples"], ["tables", "parsed"]])
def test_either_tables_or_examples_decide(keblm, stored, without_ray, correct, deleted):
    for folder in deleted:
        shutil.rmtree(stored.out / folder)
    correct(FORMATS["obo"], "big", "huge")
    assert "the correction of sources.terms changes it" in keblm(*RUN).err
    assert without_ray == ["synonyms", "consolidate"]


def test_damaged_examples_are_built_again_to_be_compared(keblm, project, without_ray):
    unpack("format-2", project.folder)
    for file in (project.out / "examples").rglob("train-00000.parquet"):
        file.unlink()
    assert "Nothing to train" in keblm(*RUN).err


@pytest.mark.parametrize("lost", ["*", "*/*/*.parquet"])
def test_a_stage_that_cannot_be_compared_trains_again(keblm, project, without_ray, lost):
    unpack("format-2", project.folder)
    stages, model = files_in(project.out / "stages"), files_in(project.out / "model")
    shutil.rmtree(project.out / "examples")
    for path in list((project.out / "tables").glob(lost)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    err = keblm(*RUN).err
    assert "adapters.synonyms trains again: the correction of sources.terms may change it" in err
    assert without_ray == ["descriptions", "relations", "synonyms", "consolidate"]
    assert stages.items() < files_in(project.out / "stages").items()
    assert [files_in(folder) for folder in (project.out / "earlier-models").iterdir()] == [model]
    assert "Nothing to train" in keblm(*RUN).err


def test_examples_that_are_put_back_after_plan_are_compared(keblm, project, without_ray):
    unpack("format-2", project.folder)
    shutil.rmtree(project.out / "tables")
    shutil.move(project.out / "examples", "elsewhere")
    plan = project.plan(*SHORT)
    with patch.object(pipeline, "_jobs"):
        pipeline.preview(plan)
    assert len(plan.stale) == 3
    shutil.copytree("elsewhere", project.out / "examples", dirs_exist_ok=True)
    assert "Nothing to train" in keblm(*RUN).err


def test_a_second_correction_needs_only_the_latest_examples(keblm, project, without_ray, correct):
    unpack("format-2", project.folder)
    first = [*project.out.glob("examples/*"), *project.out.glob("tables/*")]
    keblm(*RUN)
    for folder in first:
        shutil.rmtree(folder)
    correct(FORMATS["obo"], "big", "huge")
    keblm(*RUN)
    assert without_ray == ["synonyms", "consolidate"]


def test_a_corrected_objective_trains_again(keblm, stored, without_ray, correct):
    correct(objective_class("synonyms", "keblm"))
    err = keblm(*RUN).err
    assert f"adapters.synonyms has been corrected since this run used it. {WHY}" in err
    assert without_ray == ["synonyms", "consolidate"]


def test_a_key_that_only_the_corrected_reader_has_costs_no_training(keblm, project, without_ray):
    unpack("format-1", project.folder)
    keblm(*RUN, "sources.terms.language=fr")
    assert without_ray == []


def test_a_folders_further_file_is_read_by_the_corrected_reader(
    keblm, project, without_ray, monkeypatch
):
    (folder := project.folder / "ours").mkdir()
    (folder / "a.csv").write_text("concept_id,name\n1,a\n")
    source = "sources.ours={format: table, path: ours}", "adapters.synonyms.sources=[terms, ours]"
    with monkeypatch.context() as earlier:  # Version 1 passed over JSON files beside a CSV file.
        earlier.setattr(FORMATS["table"], "version", 1)
        keblm(*RUN, *source)
    (folder / "b.json").write_text('[{"concept_id": 1, "name": "b"}]')
    without_ray.clear()
    assert "the correction of sources.ours changes it" in keblm(*RUN, *source).err
    assert without_ray == ["synonyms", "consolidate"]


def test_a_new_run_gets_the_corrected_version_without_a_word(keblm, project, without_ray, correct):
    uncorrected = project.plan()
    correct(FORMATS["obo"])
    assert project.plan().tables["terms"].folder != uncorrected.tables["terms"].folder
    assert "correct" not in keblm(*RUN).err.replace(str(project.folder), "")


def test_a_fine_tuning_is_told_once_that_its_dictionarys_reader_was_corrected(keblm, correct):
    write_tasks(Path())
    command = "finetune", "linking.yaml", "--model", "backbone", "--out", "out", "steps=1"
    assert "corrected" not in keblm(*command, "dictionary=terms.obo").err
    correct(FORMATS["obo"])
    assert "the format obo has been corrected" in keblm(*command, "dictionary=terms.obo").err
    assert "corrected" not in keblm(*command, "dictionary=terms.obo").err
    assert len(list(Path("out/trials").iterdir())) == 1
