import re
from unittest.mock import patch

import pytest
from huggingface_hub import ModelCard

from keblm_ray.errors import InputError, StageError
from keblm_ray.model.loading import load_model
from keblm_ray.model.shipping import share_backbone
from keblm_ray.pretrain.publish import publish_model
from keblm_ray.store import Location
from tests.project import Project, full_disk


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
    expected = load_model(backbone).state_dict()
    share_backbone(backbone)
    Location.of(tmp_path / "backbone").delete()
    actual = load_model(backbone).state_dict()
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
    publish_model(plan := project.plan('sources.diseases.licence="<b>Ours</b> |\\n only"'))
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
