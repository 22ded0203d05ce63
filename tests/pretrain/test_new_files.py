import shutil
from unittest.mock import patch

import pytest

from benchmarks import generate
from keblm_ray.pretrain import pipeline
from keblm_ray.pretrain.source_changes import source_changes
from keblm_ray.sources import FORMATS
from tests.train.workers import interrupt, train_to_the_end

pytestmark = pytest.mark.usefixtures("one_worker")
KEYS = "sources.pubmed={format: pubmed, path: pubmed}", "consolidate.checkpoint_every=2"


@pytest.fixture
def begun(keblm, project, monkeypatch):
    """Consolidation, as a run began it before PubMed gained its third file."""
    monkeypatch.setattr(generate, "ABSTRACTS_IN_A_FILE", 30)
    generate.write_pubmed(project.folder / "pubmed", 90)
    update = shutil.move(project.folder / "pubmed/pubmed00n0003.xml.gz", project.folder)
    with patch.object(pipeline, "_train_and_publish"), patch.object(pipeline, "_report"):
        project.opened(*KEYS)
        plan = project.finished(*KEYS)
        pipeline.overview_of(plan).write(plan.run.overview)
        stage = plan.final
        keblm("run", "recipe.yaml", *KEYS)
    stage.result_file.delete()
    shutil.move(update, project.folder / "pubmed")
    return stage


def test_a_new_file_waits_for_a_stage_that_has_a_checkpoint(project, begun):
    with_update = project.plan(*KEYS).final.fingerprint
    assert with_update != begun.fingerprint

    interrupt(begun, 6, at=3)
    plan = project.plan(*KEYS)
    assert plan.final.fingerprint == begun.fingerprint
    assert "sources.pubmed has gained pubmed00n0003.xml.gz. Since consolidate" in plan.note
    assert project.plan(*KEYS, "take_new_files=true").final.fingerprint == with_update
    assert not project.plan(*KEYS, "consolidate.steps=7").note

    train_to_the_end(plan.final, 6)
    plan = project.plan(*KEYS)
    assert plan.final.fingerprint == with_update
    assert plan.note.endswith("0003.xml.gz, and so these stages train again: consolidate.")


def test_a_new_file_also_waits_when_the_reader_has_been_corrected(project, begun, monkeypatch):
    interrupt(begun, 6, at=3)
    monkeypatch.setattr(FORMATS["pubmed"], "version", FORMATS["pubmed"].version + 1)
    plan = project.plan(*KEYS)
    assert (plan.final.folder, len(plan.tables["pubmed"].files)) == (begun.folder, 2)

    # Once `plan` has found that the examples differ, there is no checkpoint to wait for.
    plan.metadata.same_examples = dict.fromkeys(plan.uncompared[0].uncompared, False)
    plan.metadata.write(plan.run.mark)
    plan = project.plan(*KEYS)
    assert len(plan.tables["pubmed"].files) == 3
    assert plan.note.endswith("these stages train again: consolidate.")


def test_a_file_that_was_taken_away_is_not_trained_on(project, begun):
    interrupt(begun, 6, at=3)
    (project.folder / "pubmed/pubmed00n0001.xml.gz").unlink()
    assert project.plan(*KEYS).final.fingerprint != begun.fingerprint
    assert begun.checkpoint_file.exists()


@pytest.mark.usefixtures("without_ray")
def test_the_end_and_the_report_name_a_file_that_waited(keblm, project, begun, monkeypatch):
    monkeypatch.setattr(pipeline, "_train", lambda plan, *_: train_to_the_end(plan.final, 6))
    interrupt(begun, 6, at=3)
    last = keblm("run", "recipe.yaml", *KEYS).out.splitlines()[-1]
    assert last.startswith("Since the run began, sources.pubmed has gained pubmed00n0003.xml.gz.")
    assert last in (project.out / "report.html").read_text()

    assert keblm("run", "recipe.yaml", *KEYS).out.splitlines()[-1].startswith("The report is")
    assert "Since the run began" not in (project.out / "report.html").read_text()


def test_files_that_come_change_or_go_while_a_run_trains_are_named(project, begun):
    plan, pubmed = project.plan(*KEYS), project.folder / "pubmed"
    (project.folder / "terms.obo").touch()
    assert source_changes(plan) == []

    for number in (4, 5):
        shutil.copy(pubmed / "pubmed00n0001.xml.gz", pubmed / f"pubmed00n000{number}.xml.gz")
    (pubmed / "pubmed00n0002.xml.gz").unlink()
    with (project.folder / "terms.obo").open("a") as terms:
        terms.write("\n[Term]\nid: X:1\nname: new\n")
    (project.folder / "diseases.hpoa").unlink()
    terms, diseases, articles = source_changes(plan)
    assert "sources.terms has changed terms.obo. " in terms
    assert "sources.diseases has been moved or changed" in diseases
    assert "gained pubmed00n0004.xml.gz and 1 more, and lost pubmed00n0002.xml.gz. " in articles
