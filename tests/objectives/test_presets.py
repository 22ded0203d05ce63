"""Only `method` chooses the losses, and nothing outside `objectives/` asks which it chose."""

import ast
from pathlib import Path

import pytest
import torch

import keblm_ray
from keblm_ray.errors import InputError
from keblm_ray.train.learners import make_learner
from tests.project import CONTRASTIVE, CPU, scramble, whole_batches
from tests.train.workers import train_to_the_end

PLAIN = (
    "adapters={a: {objective: synonyms}, b: {objective: relations}, c: {objective: descriptions}}"
)
TRIPLES = "adapters.triples={objective: triples, batch_size: 16, lr: 1e-2, held_out: {share: 0.2}}"


def losses(project, *overrides):
    recipe = project.recipe("method=null", PLAIN, *overrides)
    return [recipe.method, *(type(x.loss).__name__ for x in recipe.adapters.values())]


@pytest.mark.parametrize(
    "key",
    ["seed=0", "consolidate.mask_share=0.2", "consolidate.replay=0", "consolidate.replay_weight=5"],
)
def test_a_recipe_that_names_no_method_is_contrastive(project, key):
    assert losses(project, key) == ["contrastive", *["InfoNCELoss"] * 3]


def test_keblm_is_the_preset_of_the_papers_losses(project):
    expected = ["keblm", "MultiSimilarityLoss", "MarginRankingLoss", "MaskedLMLoss"]
    assert losses(project, "method=keblm") == expected


@pytest.mark.parametrize(
    ("method", "key", "other"),
    [
        ("null", "adapters.a.alpha", "keblm"),
        ("null", "adapters.b.negatives", "keblm"),
        ("null", "adapters.c.per_concept", "keblm"),
        ("contrastive", "adapters.b.margin", "keblm"),
        ("keblm", "adapters.a.scale", "contrastive"),
        ("keblm", "consolidate.fusion", "contrastive"),
    ],
)
def test_a_key_of_the_other_method_is_refused_with_what_to_write(project, method, key, other):
    value = "mean" if key.endswith("fusion") else 2
    with pytest.raises(InputError, match=f"^{key}: .* write `method: {other}`"):
        losses(project, f"method={method}", f"{key}={value}")
    assert losses(project, f"method={other}", f"{key}={value}")[0] == other


def test_the_methods_share_no_examples_or_weights(project):
    both = PLAIN, "adapters.a.pairs_per_concept=3", "adapters.a.candidates=100"
    plans = [project.plan(*both, f"method={method}") for method in ("keblm", "contrastive")]
    paper, ours = ({str(x.store.folder) for x in plan.stages} for plan in plans)
    assert paper.isdisjoint(ours)


def test_a_triples_adapter_changes_nothing_of_the_contrastive_ones(project):
    keys = *CONTRASTIVE, "method=null"
    for name in ("descriptions", "relations", "synonyms"):
        stages = project.stage(name, *keys), project.stage(name, *keys, TRIPLES)
        assert stages[0].fingerprint == stages[1].fingerprint
        values = [scramble(make_learner(x, CPU)).loss(*whole_batches(x, 0, 1)) for x in stages]
        assert torch.equal(*values)


@pytest.mark.usefixtures("one_worker")
def test_a_triples_adapter_is_consolidated_with_contrastive_ones(project):
    keys = *CONTRASTIVE, "method=null", TRIPLES, "consolidate.lr=1e-2"
    plan = project.prepared(*keys)
    for stage in plan.adapters:
        train_to_the_end(stage, 60)
    steps = whole_batches(plan.final, 0, 5)
    [replay] = [
        x for x in steps if x.teacher is not None and plan.adapters[x.teacher].name == "triples"
    ]

    def distance(learner):
        with torch.no_grad():
            return (
                (learner.fused(replay.batch) - learner.fused(replay.batch, "triples"))
                .square()
                .mean()
            )

    learner = make_learner(plan.final, CPU)
    torch.testing.assert_close(learner.loss(replay), 10 * distance(learner), atol=1e-3, rtol=1e-3)
    train_to_the_end(plan.final, 60)
    result = plan.final.result()
    assert "triple_accuracy" in result.after
    assert result.after["synonym_top1"] > result.before["synonym_top1"] + 0.05


def questions_about_objectives(source):
    """Yields the lines that test an objective's class, attributes or method."""
    tree, names = ast.parse(source), {"objective", "loss"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and "keblm_ray.objectives" in (node.module or ""):
            names |= {alias.asname or alias.name for alias in node.names}
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name("isinstance" | "issubclass" | "hasattr" | "type"), arguments):
                pass
            case ast.Call(ast.Name("getattr"), [_, _, _] as arguments):
                pass
            case ast.Compare(ast.Attribute(attr="method"), _, [ast.Constant(str())]):
                yield node.lineno
                continue
            case _:
                continue
        if any(ast.unparse(argument).rpartition(".")[2] in names for argument in arguments):
            yield node.lineno


@pytest.mark.parametrize(
    "line",
    [
        "isinstance(stage.objective, kind)",
        "from keblm_ray.objectives.texts import PairObjective; isinstance(x, PairObjective)",
        "hasattr(dataset.objective, 'mask_share')",
        "getattr(objective, 'mask_share', 0)",
        "recipe.method == 'keblm'",
    ],
)
def test_the_guard_finds_a_question(line):
    assert list(questions_about_objectives(line)) == [1]


def test_nothing_outside_objectives_asks_for_a_class_or_a_method():
    package = Path(keblm_ray.__file__).parent
    found = [
        f"{file.relative_to(package)}:{line}"
        for file in package.rglob("*.py")
        if file.parent.name != "objectives" and file.name != "migrate.py"
        for line in questions_about_objectives(file.read_text())
    ]
    assert not found
