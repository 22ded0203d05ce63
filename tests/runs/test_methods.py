import pytest

from keblm_ray.errors import InputError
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
