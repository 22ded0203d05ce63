from functools import partial

import pytest
import torch

from keblm_ray.data.batches import make_steps
from keblm_ray.train.engine import MOMENTS, Engine, TrainStep
from keblm_ray.train.learners import make_learner
from tests.project import CPU, JOINT, LR, Project, everywhere, scramble, update_of, whole_batches
from tests.train.workers import APART, CASES, STEPS, own_parts, stage_of

NO_DROPOUT = everywhere("dropout=0")


def plain_torch(stage):
    """One process, one pass over each whole batch, and no DeepSpeed."""
    learner, settings = scramble(make_learner(stage, CPU)), stage.objective
    adam = torch.optim.AdamW(learner.weights.values(), LR, weight_decay=settings.weight_decay)
    sgd, losses = torch.optim.SGD(learner.weights.values(), LR), []
    for part in whole_batches(stage, 0, STEPS):
        adam.zero_grad(set_to_none=False)
        losses.append(learner.loss(part))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(learner.weights.values(), settings.clip or torch.inf)
        (sgd if part.step < getattr(settings, "sgd_steps", 0) else adam).step()
    return learner, adam, torch.stack(losses).detach()


def in_float32(stage):
    return stage.with_settings(precision="fp32")


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: "{}-zero{}-{}".format(*case))
def test_two_workers_equal_plain_torch_on_the_whole_batch(two_workers, case):
    stage = stage_of(two_workers, case)
    if case[0] in ("descriptions", "consolidate"):
        halves = [step.split(2) for step in make_steps(stage, 0, STEPS) if step.teacher is None]
        assert any(len(one.batch.rows) != len(other.batch.rows) for one, other in halves)
    start = flat(scramble(make_learner(stage, CPU)).weights.values())
    learner, adam, losses = plain_torch(in_float32(stage) if "fp16" in case[2] else stage)
    tolerance = {"precision=bf16": 0.1, "precision=fp16": 0.02}.get(case[2], 2e-4)

    def assert_near(actual, expected, tolerance=tolerance):
        assert (actual - expected).norm() <= tolerance * expected.norm()

    for rank in range(2):
        stepped = torch.load(two_workers.folder / f"stepped-{rank}.pt", weights_only=True)[case]
        assert_near(stepped["losses"], losses, tolerance / 10)
        # Adam's update hides a gradient's scale, and its moments show it.
        for moment in MOMENTS:
            actual = flat(stepped[f"{moment}/{name}"] for name in learner.weights)
            assert_near(actual, flat(adam.state[w][moment] for w in learner.weights.values()))
        # The fusion's k₀ has a gradient of rounding errors here, which Adam makes full steps of.
        sound = flat(adam.state[w]["exp_avg_sq"] for w in learner.weights.values()) > 1e-12
        moved = flat(stepped[name] for name in learner.weights) - start
        assert_near(moved[sound], (flat(learner.weights.values()) - start)[sound], 3 * tolerance)


@pytest.mark.slow
def test_between_nodes_gradients_are_exchanged_before_the_backward_pass_ends(two_workers):
    stepped = torch.load(two_workers.folder / "stepped-0.pt", weights_only=True)
    together = stepped["descriptions", 2, "micro_batch_size=3"]["events"]
    assert together[:2] == ["first layer", "exchange"]
    assert stepped["descriptions", 2, APART]["events"][0] == "exchange"
    # ZeRO 1 exchanges only in a step's last pass.
    last_pass = stage_of(two_workers, ("descriptions", 1, APART)).objective.accumulation(2) - 1
    assert stepped["descriptions", 1, APART]["events"].index("exchange") == last_pass


@pytest.mark.parametrize("zero", [0, 1, 2])
@pytest.mark.usefixtures("one_worker")
def test_the_first_steps_are_plain_sgd(shared_project, zero):
    settings = f"joint.zero={zero}", f"joint.sgd_steps={STEPS}"
    stage = shared_project("albert").stage("joint", JOINT, *settings)
    engine = Engine(scramble(make_learner(stage, CPU)))
    start = flat(engine.weights.values())
    for parts in own_parts(stage, 0, STEPS):
        engine.step(parts, update_of(stage, parts))
    moved, expected = (flat(x.weights.values()) - start for x in (engine, plain_torch(stage)[0]))
    assert (moved - expected).norm() < 1e-3 * expected.norm()


def in_layers(module, *names):
    return {
        f"model.bert.encoder.layer.{layer}.output.{module}.{name}"
        for layer in range(2)
        for name in names
    }


def adapter(name):
    weights = "adapter_down.0.weight", "adapter_down.0.bias", "adapter_up.weight", "adapter_up.bias"
    return in_layers(f"adapters.{name}", *weights)


FUSION = in_layers(
    "adapter_fusion_layer.descriptions,relations,synonyms",
    *("query.weight", "query.bias", "key.weight", "key.bias", "value.weight"),
)
HEAD = {
    f"head.cls.predictions.{name}"
    for name in (
        "bias",
        *("transform.dense.weight", "transform.dense.bias"),
        *("transform.LayerNorm.weight", "transform.LayerNorm.bias"),
    )
}


@pytest.mark.parametrize(
    ("name", "has_head", "expected"),
    [
        ("descriptions", True, adapter("descriptions")),
        ("descriptions", False, adapter("descriptions") | HEAD),
        ("relations", True, adapter("relations") | {"head.weight"}),
        ("synonyms", True, adapter("synonyms")),
        ("consolidate", True, FUSION | HEAD),
        ("consolidate", False, FUSION | HEAD),
    ],
)
@pytest.mark.usefixtures("one_worker")
def test_exactly_the_stages_own_weights_change(tmp_path, name, has_head, expected):
    key = name if name == "consolidate" else f"adapters.{name}"
    stage = Project.create(tmp_path, head=has_head).stage(name, f"{key}.weight_decay=0.1")
    learner = make_learner(stage, CPU)
    before = {key: weight.clone() for key, weight in learner.fused.named_parameters()}
    engine = Engine(learner)
    for parts in own_parts(stage, 0, 4):
        engine.step(parts, update_of(stage, parts))

    after = dict(learner.fused.named_parameters())
    assert set(learner.weights) == expected
    assert {key for key in after if not torch.equal(after[key], before[key])} == expected


@pytest.mark.parametrize("zero", [0, 1, 2])
@pytest.mark.usefixtures("one_worker")
def test_a_gradient_that_is_not_finite_shows_in_the_loss(shared_project, zero):
    stage = shared_project().stage("relations", f"adapters.relations.zero={zero}")
    learner = make_learner(stage, CPU)
    learner.fused.head.weight.register_hook(lambda gradient: gradient * torch.inf)
    engine = Engine(learner)
    assert [engine.step(parts, update_of(stage, parts)) for parts in own_parts(stage, 0, 2)][
        -1
    ].isnan()


@pytest.mark.usefixtures("one_worker")
def test_scaling_keeps_a_gradient_that_fp16_would_round_to_zero(shared_project, monkeypatch):
    stage = shared_project().stage("descriptions", *everywhere("precision=fp16"), *NO_DROPOUT)

    def gradient(stage):
        learner = scramble(make_learner(stage, CPU))
        learner.loss = lambda micro, loss=learner.loss: 1e-5 * loss(micro)
        engine, [own] = Engine(learner), own_parts(stage, 0, 1)
        engine.step(own, update_of(stage, own))
        return flat(dict(engine.state())[f"exp_avg/{name}"] for name in engine.weights)

    exact, scaled = gradient(in_float32(stage)), gradient(stage)
    monkeypatch.setattr("keblm_ray.train.engine.INITIAL_SCALE", 1.0)
    assert (scaled - exact).norm() < 0.01 * exact.norm() < (gradient(stage) - exact).norm() / 10


@pytest.mark.usefixtures("one_worker")
def test_an_overflow_is_skipped_and_one_that_no_scale_mends_shows_in_the_loss(shared_project):
    stage = shared_project().stage("relations", *everywhere("precision=fp16"))
    learner = make_learner(stage, CPU)
    learner.fused.head.weight.register_hook(lambda gradient: gradient * torch.inf)
    engine = Engine(learner)
    start = flat(engine.weights.values())
    losses = [engine.step(own, update_of(stage, own)) for own in own_parts(stage, 0, 15)]
    assert [loss.isnan().item() for loss in losses] == [False] * 14 + [True]
    assert torch.equal(flat(engine.weights.values()), start)


@pytest.mark.parametrize("zero", [1, 2])
@pytest.mark.usefixtures("one_worker")
def test_weights_stay_aligned_for_compiled_kernels(shared_project, zero):
    stage = shared_project().stage("synonyms", "reduction_factor=16", *everywhere(f"zero={zero}"))
    engine = Engine(make_learner(stage, CPU))
    assert any(weight.nbytes % 16 for weight in engine.weights.values())
    assert {weight.data_ptr() % 16 for weight in engine.weights.values()} == {0}


def test_a_step_in_one_process_equals_torchs_grad_scaler(monkeypatch):
    """The scale starts too high, so that steps are skipped, and later grows again."""
    monkeypatch.setattr("keblm_ray.train.engine.INITIAL_SCALE", 2.0**20)
    monkeypatch.setattr("keblm_ray.train.engine.GROWTH_INTERVAL", 3)
    torch.manual_seed(0)
    ours, theirs, halves = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), torch.randn(2, 16, 8)
    theirs.load_state_dict(ours.state_dict())

    def loss_of(layer, inputs):
        return layer(inputs).float().square().mean()

    groups = [{"params": [ours.weight]}, {"params": [ours.bias], "lr_factor": 3}]
    step = TrainStep(
        dict(ours.named_parameters()), torch.optim.AdamW(groups, fused=True), "fp16", 0.1
    )
    adam = torch.optim.AdamW([{"params": [theirs.weight]}, {"params": [theirs.bias], "lr": 3e-3}])
    scaler = torch.amp.GradScaler("cpu", 2.0**20, growth_interval=3)
    for _ in range(20):
        loss = step.run([partial(loss_of, ours, half) for half in halves], lr=1e-3)
        adam.zero_grad()
        expected = 0
        for half in halves:
            with torch.autocast("cpu", torch.float16):
                share = loss_of(theirs, half) / 2
            scaler.scale(share).backward()
            expected += share.item()
        scaler.unscale_(adam)
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        scaler.step(adam)
        scaler.update()
        assert (loss.item(), step.scale.factor) == (pytest.approx(expected), scaler.get_scale())
    assert 0 < step.scale.skipped_steps == 20 - adam.state[theirs.weight]["step"]
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    moments = dict(step.state())
    torch.testing.assert_close(moments["exp_avg/weight"], adam.state[theirs.weight]["exp_avg"])
