"""That the step benchmark runs and is fair. No test asserts a speed."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.contenders import random_stages, whole
from benchmarks.joint import StockJoint, joint_workload
from benchmarks.lengths import stored_lengths
from benchmarks.stock import Stock
from benchmarks.workloads import POOL, Workload, slots, tokens
from keblm_ray.objectives.texts import MaskedTextObjective
from keblm_ray.train.learners import make_learner
from keblm_ray.train.profiling import peak_bytes
from tests.project import CPU, scramble, whole_batches

TRAINING = ["consolidate", "descriptions", "synonyms", "relations", "mentions"]


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    return random_stages(tmp_path_factory.mktemp("stages"), "tiny", dropout=0)


def workload(stage, batch_size, steps):
    lengths, masked = stored_lengths()[stage.name], isinstance(stage.objective, MaskedTextObjective)
    tokenizer, tagged = stage.backbone.tokenizer, stage.objective.finds_mentions
    return Workload.of(lengths, batch_size, steps, tokenizer, masked, tagged)


@pytest.mark.parametrize("name", TRAINING)
def test_the_baseline_trains_the_same_weights_on_the_same_loss(stages, name):
    ours, stock = scramble(make_learner(stages[name], CPU)), Stock(stages[name], CPU)
    state = ours.fused.state_dict()
    state |= {key.replace("head.", "model."): state[key] for key in state if "head.cls" in key}
    stock.fused.load_state_dict({key: state[key] for key in stock.fused.state_dict()})
    stock.fused.eval()

    part = whole(workload(stages[name], 4, 1).drawn[0])
    torch.testing.assert_close(stock.loss(part), ours.loss(part))
    trained = [weight.numel() for weight in stock.fused.parameters() if weight.requires_grad]
    assert sorted(trained) == sorted(weight.numel() for weight in ours.weights.values())


@pytest.mark.parametrize("architecture", ["bert", "modernbert"])
def test_flash_attention_leaves_the_baselines_gradient_as_it_is(shared_project, architecture):
    stage = shared_project(architecture).stage("descriptions")
    stock, [part], gradients = Stock(stage, CPU), whole_batches(stage, 0, 1), []
    weights = [weight for weight in stock.fused.eval().parameters() if weight.requires_grad]
    for stock.unpads in (False, True):
        gradients.append(torch.autograd.grad(stock.loss(part), weights))
    torch.testing.assert_close(*gradients)
    assert any(stock._windows) == (architecture == "modernbert")


@pytest.mark.parametrize("apart", [False, True])
def test_the_joint_baseline_has_the_same_loss(stages, apart):
    stage = stages["joint"]
    ours, stock = make_learner(stage, CPU), StockJoint(stage, CPU, apart)
    stock.fused.eval().load_state_dict(ours.fused.state_dict(), strict=False)
    part = whole(joint_workload(stage, stored_lengths(), 7, 1).drawn[0])
    torch.testing.assert_close(stock.loss(part), ours.loss(part))


@pytest.mark.parametrize("name", TRAINING)
def test_grouping_keeps_the_lengths_and_pads_less(stages, name):
    each = workload(stages[name], 16, POOL)
    drawn, grouped = (
        np.concatenate([b.lengths for b in way]) for way in (each.drawn, each.grouped)
    )
    assert sorted(drawn) == sorted(grouped)
    assert slots(*each.grouped) < 0.85 * slots(*each.drawn)

    few = workload(stages[name], 16, 9).grouped
    assert tokens(*few) / 9 == pytest.approx(tokens(*each.grouped) / POOL, rel=0.1)
    assert tokens(*few) / slots(*few) > 0.97 * tokens(*each.grouped) / slots(*each.grouped)


def test_peak_memory_is_the_most_at_one_time():
    def action():
        for size in (1000, 3000, 2000):
            torch.empty(size, dtype=torch.uint8)

    assert peak_bytes(action, CPU) == 3000


def test_the_command_needs_no_ray_and_no_download():
    program = "import sys; sys.modules['ray'] = None; import benchmarks.step as s; s.main()"
    options = ["--size", "tiny", "--repeats", "2", "--steps", "1", "--precision", "fp32"]
    options += ["--stages", *(chosen := ["joint"]), "--hardware", "T4"]
    out = subprocess.check_output(
        [sys.executable, "-c", program, *options], cwd=Path(__file__).parents[2]
    )
    lines = [json.loads(line) for line in out.splitlines()]
    assert [line["stage"] for line in lines] == chosen
    for line in lines:
        assert min(line[key] for key in ("tokens_per_second", "vs_stock", "vs_grouped")) > 0
        assert set(line["peak_memory_mb"]) == set(line["spread"]) == {"ours", "stock", "grouped"}
        assert set(line["predicted"]) == {"tokens_per_second", "peak_memory_mb"}
