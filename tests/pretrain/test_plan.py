import shutil

import pytest

from keblm_ray.errors import InputError
from tests.project import Project, everywhere

ALL = {"descriptions", "relations", "synonyms", "consolidate"}


def fingerprints(plan):
    return {stage.name: stage.fingerprint for stage in plan.stages}


def redone(before, after):
    return {name for name, _ in fingerprints(after).items() - fingerprints(before).items()}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["adapters.synonyms.lr=1e-4"], {"synonyms", "consolidate"}),
        (["adapters.relations.margin=2"], {"relations", "consolidate"}),
        (["adapters.relations.sources=[terms]"], {"relations", "consolidate"}),
        (["adapters.more.objective=synonyms"], {"more", "consolidate"}),
        (["consolidate.replay=0"], {"consolidate"}),
        (["seed=1"], ALL),
        (["reduction_factor=2"], ALL),
        (everywhere("workers=2") + everywhere("zero=2") + ["cpus_per_worker=1"], set()),
        (everywhere("log_every=1") + everywhere("checkpoint_every=7"), set()),
        (everywhere("compile=true") + everywhere("activation_checkpointing=true"), set()),
        (everywhere("data_tasks=9"), set()),
        (["consolidate.micro_batch_size=4", "consolidate.epochs=9"], set()),
        (["adapters.relations.sources=[diseases, terms]", "sources.terms.scopes=[exact]"], set()),
    ],
)
def test_a_change_redoes_only_what_depends_on_it(shared_project, overrides, expected):
    assert redone(shared_project().plan(), shared_project().plan(*overrides)) == expected


def test_files_count_by_their_content(project, tmp_path_factory):
    before = project.plan()
    moved = Project(shutil.copytree(project.folder, tmp_path_factory.mktemp("x") / "moved"))
    assert redone(before, moved.plan()) == set()

    file = moved.folder / "diseases.hpoa"
    file.write_text(file.read_text().replace("syndrome 1\t", "syndrome X\t"))
    assert redone(before, moved.plan()) == {"relations", "consolidate"}

    file = project.folder / "backbone" / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    assert redone(before, project.plan()) == ALL


def test_a_new_source_for_a_new_adapter_leaves_the_others_alone(project):
    (project.folder / "more.obo").write_text("[Term]\nid: Y:1\nname: other\n")
    more = "sources.more={format: obo, path: more.obo}", "adapters.more.objective=relations"
    assert redone(project.plan(), project.plan(*more)) == {"more", "consolidate"}


def test_training_settings_do_not_rebuild_examples(shared_project):
    changes = [*everywhere("lr=1e-5"), "seed=3", "consolidate.replay=0"]
    before, after = (shared_project().plan(*each) for each in ([], changes))
    assert [stage.store for stage in before.stages] == [stage.store for stage in after.stages]


def test_too_few_examples_are_refused(project):
    plan = project.prepared("adapters.descriptions.batch_size=500")
    with pytest.raises(InputError, match=r"descriptions.batch_size: 500 takes more than the 1\d\d"):
        plan.steps(plan.adapters[0])


def test_an_ontology_of_bare_names_is_refused_for_every_objective(project):
    (project.folder / "terms.obo").write_text("[Term]\nid: X:1\nname: a\n")
    plan = project.prepared("adapters.relations.sources=[terms]")
    for stage in plan.stages:
        with pytest.raises(InputError, match=f"{stage.name}: .* 0 examples to train on"):
            plan.steps(stage)


@pytest.mark.parametrize("key", ["compile", "activation_checkpointing"])
def test_a_speed_setting_is_refused_where_it_would_do_nothing(shared_project, key):
    with pytest.raises(InputError, match=f"consolidate.{key}: this is only for the padding"):
        shared_project("deberta-v2").plan(f"consolidate.{key}=true")


def test_a_backbone_inside_the_model_folder_is_refused(project):
    shutil.copytree(project.folder / "backbone", project.out / "model" / "backbone")
    with pytest.raises(InputError, match="which this run replaces"):
        project.plan("backbone=runs/recipe/model/backbone")


def test_a_fusion_is_not_reused_with_an_adapter_that_was_trained_again(project):
    fused = project.stage("consolidate")
    fused.checkpoint_file.write_bytes(b"")
    fused.adapters[0].folder.delete()
    with pytest.raises(InputError, match="is gone, and the fusion was trained on that"):
        project.plan()
    fused.folder.delete()
    assert not project.plan().adapters[0].is_done
