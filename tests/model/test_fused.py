"""The padding-free forward pass against the library's padded one, in float64."""

import numpy as np
import pytest
import torch

from keblm_ray.model import layer as layer_module
from keblm_ray.model.fused import BACKBONE, FUSION
from keblm_ray.model.weights import trainable
from keblm_ray.train.learners import make_learner
from tests.project import CPU, everywhere, on_the_librarys_path, scramble, whole_batches

EXACT = {"rtol": 1e-9, "atol": 1e-11}
FAST = ["bert", "albert", "modernbert", "distilbert", "electra", "roberta", "xlm-roberta"]


def both_paths(stage):
    fast = scramble(make_learner(stage, CPU))
    assert fast.fused.layers
    fast.fused.double()
    yield fast
    stock = scramble(make_learner(on_the_librarys_path(stage), CPU))
    assert not stock.fused.layers
    stock.fused.double()
    yield stock


def outcome(learner, part):
    loss = learner.loss(part)
    gradients = torch.autograd.grad(loss, list(learner.weights.values()), materialize_grads=True)
    assert max(gradient.abs().max() for gradient in gradients) > 1e-4
    return {
        "hidden": learner.fused(part.batch),
        "loss": loss,
        **dict(zip(learner.weights, gradients, strict=True)),
    }


def assert_paths_agree(stage, steps):
    parts = whole_batches(stage, 0, steps)
    paths = both_paths(stage)
    fast, stock = ([outcome(learner, part) for part in parts] for learner in paths)
    torch.testing.assert_close(fast, stock, **EXACT)


@pytest.mark.parametrize("model_type", FAST)
@pytest.mark.parametrize("name", ["descriptions", "relations", "synonyms"])
def test_adapter_stages_match_the_library(shared_project, model_type, name):
    stage = shared_project(model_type).stage(name, *everywhere("dropout=0"))
    assert_paths_agree(stage, 2)


@pytest.mark.parametrize("model_type", FAST[:4])
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_consolidation_matches_the_library(shared_project, model_type, count):
    objectives = ["synonyms", "relations", "descriptions", "synonyms"][:count]
    adapters = ", ".join(f"a{i}: {{objective: {kind}}}" for i, kind in enumerate(objectives))
    overrides = f"adapters={{{adapters}}}", "consolidate.dropout=0"
    stage = shared_project(model_type).stage("consolidate", *overrides)
    assert {part.teacher for part in whole_batches(stage, 0, 2 * count)} == {None, *range(count)}
    assert_paths_agree(stage, 2 * count)


@pytest.mark.parametrize("name", ["synonyms", "consolidate"])
def test_blocks_of_rows_match_the_library(shared_project, monkeypatch, name):
    monkeypatch.setattr(layer_module, "CPU_ROWS", 7)
    assert_paths_agree(shared_project().stage(name, *everywhere("dropout=0")), 2)


@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
def test_an_adapter_that_adds_nothing_leaves_the_backbone_as_it_is(shared_project, model_type):
    stage = shared_project(model_type).stage("synonyms", *everywhere("dropout=0"))
    batch = stage.backbone.tokenizer(["enlarged renal is a big kidney", "eye"], 32)
    for learner in both_paths(stage):
        for name, weight in learner.weights.items():
            if ".adapter_up." in name:
                torch.nn.init.zeros_(weight)
        torch.testing.assert_close(learner.fused(batch), learner.fused(batch, BACKBONE), **EXACT)


def test_fusion_dropout_matches_the_library(shared_project):
    """With dropout on the scores, k₀ no longer cancels in the softmax."""
    stage = shared_project().stage("consolidate", "consolidate.dropout=0")
    batch = stage.backbone.tokenizer(["enlarged renal is a big kidney"], 32)  # So no padding.
    outputs = []
    for learner in both_paths(stage):
        for layer in learner.fused.model.bert.encoder.layer:
            [fusion] = layer.output.adapter_fusion_layer.values()
            fusion.dropout.p = 0.5
        torch.manual_seed(0)
        outputs.append(learner.fused(batch))
    torch.testing.assert_close(*outputs, **EXACT)
    assert not torch.allclose(outputs[0], learner.fused(batch))


@pytest.mark.parametrize("model_type", FAST[:6])
@pytest.mark.parametrize("seed", range(3))
def test_bare_backbone_matches_each_text_alone(shared_project, model_type, seed):
    stage = shared_project(model_type).stage("synonyms")
    fused = make_learner(stage, CPU).fused.double().eval()
    rng = np.random.default_rng(seed)
    texts = ["sore eye " * length for length in [0, 100, *rng.integers(1, 25, 12)]]
    batch = stage.backbone.tokenizer(texts, 10_000)
    alone = [
        fused.model.base_model(torch.tensor(ids)[None]).last_hidden_state[0]
        for ids in np.split(batch.ids, batch.offsets[1:-1])
    ]
    packed = fused(batch, BACKBONE)
    torch.testing.assert_close(packed, torch.cat(alone), **EXACT)


@pytest.mark.parametrize(
    ("model_type", "in_a_layer"),
    [("albert", ("output_dropout", "albert_layers.0.dropout")), ("distilbert", ("ffn.dropout",))],
)
def test_layers_drop_where_the_library_does(shared_project, model_type, in_a_layer):
    """At a rate of nearly 1, all is dropped whoever draws."""
    stage, outputs = shared_project(model_type).stage("synonyms"), []
    for learner in both_paths(stage):
        learner.fused.set_dropout(0)
        for name, module in learner.fused.model.named_modules():
            if name.endswith(("embeddings.dropout", *in_a_layer)):
                module.p = 1 - 2**-16
        torch.manual_seed(1)
        outputs.append(learner.fused(stage.backbone.tokenizer(["eye"], 8)))
    torch.testing.assert_close(*outputs, **EXACT)


@pytest.mark.parametrize("name", ["descriptions", "relations", "synonyms", "consolidate"])
def test_bf16_stays_near_fp32(shared_project, name):
    losses = []
    for precision in ("fp32", "bf16"):
        key = name if name == "consolidate" else f"adapters.{name}"
        stage = shared_project().stage(name, f"{key}.dropout=0", f"{key}.precision={precision}")
        learner = scramble(make_learner(stage, CPU))
        losses.append(torch.stack([learner.loss(part) for part in whole_batches(stage, 0, 2)]))
    assert not torch.equal(*losses)
    torch.testing.assert_close(*losses, rtol=0.03, atol=0)


def test_the_fusion_takes_modernberts_largest_activations_in_fp16(shared_project):
    fused = scramble(make_learner(shared_project("modernbert").stage("consolidate"), CPU)).fused
    fusion = fused.knowledge(FUSION, is_learning=False)[fused.layers[0]]
    h = torch.zeros(1, 32).index_fill(1, torch.tensor(3), 30_000)
    with torch.autocast("cpu", torch.float16):
        rounded = fusion(h)
    assert (rounded - fusion(h)).norm() < 0.01 * fusion(h).norm()


def test_the_fusion_is_folded_once_for_inference_and_again_after_a_change(shared_project):
    stage = shared_project().stage("consolidate")
    fast, stock = (learner.fused.eval() for learner in both_paths(stage))
    batch = stage.backbone.tokenizer(["big kidney", "eye"], 16)
    with torch.no_grad():
        first = fast(batch)
        once, again = (fast.knowledge(FUSION, False)[fast.layers[0]] for _ in range(2))
        assert once is again
        for fused in (fast, stock):
            for weight in trainable(fused).values():
                weight *= 2
        torch.testing.assert_close(fast.eval()(batch), stock(batch), **EXACT)
        assert not torch.allclose(fast(batch), first)
