import re
from unittest.mock import patch

import pytest
from huggingface_hub import ModelCard

from keblm_ray.errors import InputError, StageError
from keblm_ray.model.huggingface import load_masked_lm
from keblm_ray.model.saving import stage_backbone
from keblm_ray.pretrain.publish import publish_model
from keblm_ray.store import Location
from tests.cluster.runs import weights_in
from tests.project import Project, finish_at_random, full_disk


def test_a_model_stays_whole_when_the_disk_fills_under_the_next(project, monkeypatch):
    monkeypatch.setenv("KEBLM_STORE_SECONDS", "0")
    publish_model(plan := project.finished())
    model = plan.run.model
    before = {name: (model / name).digest() for name in model.files()}
    later = project.finished("consolidate.steps=7")
    with full_disk(2000), pytest.raises(StageError):
        publish_model(later)
    assert {name: (model / name).digest() for name in model.files()} == before

    with patch.object(Location, "move_to", side_effect=InterruptedError), pytest.raises(OSError):  # noqa: PT011
        publish_model(later)
    assert not (model / "manifest.json").exists()
    publish_model(later)
    assert model.files() == list(before)
    assert later.final.fingerprint in (model / "manifest.json").read_bytes().decode()


@pytest.mark.parametrize("safetensors", [True, False])
def test_a_worker_loads_the_runs_copy_of_a_folder_that_it_lacks(tmp_path, safetensors):
    project = Project.create(tmp_path, safetensors=safetensors)
    backbone = project.plan().final.backbone
    expected = load_masked_lm(backbone).state_dict()
    stage_backbone(backbone)
    Location.of(tmp_path / "backbone").delete()
    actual = load_masked_lm(backbone).state_dict()
    assert actual.keys() == expected.keys()
    assert all(actual[name].equal(expected[name]) for name in expected)


def test_a_backbone_at_a_uri_is_the_same_backbone(project):
    by_uri = project.plan(f"backbone=file://{project.folder}/backbone")
    assert by_uri.final.fingerprint == project.plan().final.fingerprint
    with pytest.raises(InputError, match=r"gone is not a model folder: it has no config\.json"):
        project.plan(f"backbone=file://{project.folder}/gone")


def test_the_card_has_sources_terms_recipe_and_scores_and_no_path(project):
    terms = project.folder / "terms.obo"
    terms.write_text(f'property_value: dcterms:license "CC BY 4.0" xsd:string\n{terms.read_text()}')
    publish_model(first := project.finished())
    publish_model(plan := project.plan('sources.diseases.licence="<b>Ours</b> |\\n\\e only"'))
    assert plan.final.fingerprint == first.final.fingerprint

    card = ModelCard.load(project.out / "model/README.md")
    assert card.data.library_name == "adapter-transformers"
    assert "| terms | obo | terms.obo | CC BY 4.0 |" in card.text
    assert r"| diseases | hpoa | diseases.hpoa | \<b\>Ours\</b\> \| only |" in card.text
    assert "| document_loss | 0.000 | 0.000 |" in card.text
    (project.folder / "recipe.yaml").write_text(re.search(r"```yaml\n([^`]*)", card.text)[1])
    assert project.plan().final.fingerprint == plan.final.fingerprint
    for name in plan.run.model.files():
        assert str(project.folder).encode() not in (plan.run.model / name).read_bytes(), name


def test_an_edited_card_stays_and_an_unedited_one_is_replaced(project, caplog):
    card, beside = (project.out / f"model/README{each}.md" for each in ("", ".new"))
    publish_model(project.finished())
    publish_model(project.plan("sources.terms.licence=First"))
    assert ("First" in card.read_text(), beside.exists()) == (True, False)

    card.write_text(edited := card.read_text().replace("First", "Ours"))
    (project.out / "model/fusion/adapter_fusion_config.json").unlink()
    publish_model(project.plan("sources.terms.licence=First"))
    assert (card.read_text(), beside.exists()) == (edited, False)
    publish_model(project.plan("sources.terms.licence=Second"))
    assert card.read_text() == edited
    assert "Second" in beside.read_text()
    assert str(beside) in caplog.text


def test_a_stage_that_was_trained_again_replaces_the_model(project):
    publish_model(plan := project.finished())
    finish_at_random(plan.final, seed=5)
    publish_model(plan)
    assert weights_in(plan.run.model / "fusion").equal(weights_in(plan.final.weights))
