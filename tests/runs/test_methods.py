from contextlib import nullcontext

import pytest

from benchmarks.corpus import build_here
from keblm_ray.errors import InputError
from keblm_ray.pretrain.driver import driving
from keblm_ray.pretrain.plan import table_builds
from tests.runs.test_origin import first_release

PLAIN = "adapters={a: {objective: synonyms}, b: {objective: relations}}"


def kinds(project, *overrides):
    recipe = project.recipe("method=null", PLAIN, *overrides)
    return [recipe.method, *(type(each).__name__ for each in recipe.stages.values())]


def test_a_new_recipe_is_contrastive(project):
    expected = ["contrastive", "SynonymPairs", "RelationPairs", "ContrastiveConsolidation"]
    assert kinds(project) == kinds(project, "consolidate.mask_share=0.2") == expected


@pytest.mark.parametrize(
    "key",
    [
        *("adapters.a.alpha=3", "adapters.b.negatives=2", "method=keblm"),
        *("consolidate.replay=0", "consolidate.replay_weight=5"),
    ],
)
def test_a_key_of_keblms_losses_selects_them(project, key):
    assert kinds(project, key) == ["keblm", "Synonyms", "Relations", "Consolidation"]


def test_a_key_of_the_other_method_is_refused(project):
    with pytest.raises(InputError, match=r"adapters.b.margin: there is no such key here"):
        kinds(project, "method=contrastive", "adapters.b.margin=2")
    with pytest.raises(InputError, match=r"adapters.a.scale: there is no such key here"):
        kinds(project, "method=keblm", "adapters.a.scale=2")


def test_a_run_of_the_first_release_keeps_its_method(tmp_path):
    project = first_release(tmp_path)
    assert "method" not in (tmp_path / "recipe.yaml").read_text()
    assert type(project.recipe(PLAIN).adapters["a"]).__name__ == "Synonyms"


def test_an_objective_that_only_keblm_has_selects_it(project):
    assert kinds(project, "adapters.b.objective=triples")[0] == "keblm"


def test_the_methods_share_no_examples_or_weights(project):
    both = PLAIN, "adapters.a.pairs_per_concept=3", "adapters.a.candidates=100"
    plans = [project.plan(*both, f"method={method}") for method in ("keblm", "contrastive")]
    paper, ours = ({str(x.store.folder) for x in plan.stages} for plan in plans)
    assert paper.isdisjoint(ours)


def test_a_fusion_selects_the_contrastive_method(project):
    assert kinds(project, "consolidate={fusion: mean, replay: 0}")[0] == "contrastive"


def test_a_run_is_warned_when_a_key_changes_its_method(keblm, project):
    plain, triples = ("method=null", PLAIN), "adapters.c.objective=triples"
    plan = project.plan(*plain)
    with driving(plan.recipe, plan.run, plan.origin, lambda _: nullcontext(), trains=True):
        build_here(table_builds(plan.tables).values())
    assert "method:" not in keblm("prepare", "recipe.yaml", *plain).err
    assert "set method: contrastive" in keblm("prepare", "recipe.yaml", *plain, triples).err
    kept = project.plan(PLAIN, triples, "method=contrastive")
    assert kept.adapters[0].fingerprint == plan.adapters[0].fingerprint
