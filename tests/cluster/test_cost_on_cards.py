"""The projection, against what a pretended GPU counts for BERT-base."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from keblm_ray.cluster.capacity import Capacity
from keblm_ray.cluster.cost import (
    OPERATORS_PER_LAYER,
    SECONDS_PER_OPERATOR,
    Hardware,
    StageEstimate,
    StepCost,
    StepWork,
    Work,
    bytes_per_token,
    resolve_compile,
    run_seconds,
    sampled_steps,
)
from keblm_ray.errors import InputError
from keblm_ray.model.backbone import Shape
from keblm_ray.runs.stage import Progress
from tests.project import CONTRASTIVE, PRETENDED, padded

H100, T4 = Hardware(1, "H100"), Hardware(1, "T4")


@pytest.fixture(scope="module")
def on_bert_base(shared_project):
    def stage(name, **settings):
        own = next(each for each in shared_project().plan().stages if each.name == name)
        backbone = replace(own.backbone, shape=Shape(12, 768, 3072, 30522))
        return replace(own, backbone=backbone).with_settings(**{"batch_size": 512, **settings})

    return stage


@PRETENDED
def test_bytes_and_operators_are_those_that_are_counted(on_bert_base):
    command = [
        sys.executable,
        "-m",
        "benchmarks.cuda_counts",
        "--stages",
        "consolidate",
        "mentions",
    ]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[2]).splitlines()
    assert len(lines) == 2
    for counted in map(json.loads, lines):  # The project has no mentions, but an adapter is one.
        stage, tokens = (
            on_bert_base(counted["stage"].replace("mentions", "synonyms")),
            counted["tokens"],
        )
        moved, _ = bytes_per_token(stage)
        assert moved * tokens / 1e9 == pytest.approx(counted["traffic_gb"], rel=0.1)
        peak = H100.step_cost(stage, steps_of(tokens), 1).peak_bytes
        assert peak / 1e9 == pytest.approx(counted["peak_memory_gb"], rel=0.1)
        assert (counted["waits"], counted["stock"]["waits"] > 0) == (0, True)
        assert counted["operators"] < 950


def steps_of(*tokens):
    return [StepWork(512, Work(each, each * 345e6)) for each in tokens]


def test_a_small_step_takes_as_long_as_its_host_needs(on_bert_base):
    stage = on_bert_base("descriptions")
    tiny, small, large = (H100.step_cost(stage, steps_of(n), 1) for n in (500, 4000, 40_000))
    assert tiny.seconds == small.seconds < large.seconds / 2
    assert (small.is_batch_too_small, large.is_batch_too_small) == (True, False)


def test_a_batch_is_split_to_fit_a_small_card(on_bert_base):
    stage, whole = on_bert_base("descriptions"), steps_of(126_000)
    assert (
        T4.step_cost(stage, whole, 1).peak_bytes < 16e9 < H100.step_cost(stage, whole, 1).peak_bytes
    )


def test_memory_is_that_of_the_largest_step_and_time_that_of_each(on_bert_base):
    stage = on_bert_base("consolidate")
    small, large, mixed = (
        H100.step_cost(stage, steps_of(*tokens), 1) for tokens in ([9], [40_000], [9, 40_000])
    )
    assert mixed.peak_bytes == large.peak_bytes
    assert mixed.seconds == pytest.approx((small.seconds + large.seconds) / 2)


def test_where_gradients_accumulate_a_small_step_is_split_as_the_large_one_is(on_bert_base):
    stage = on_bert_base("consolidate")
    assert stage.objective.accumulates
    together = T4.step_cost(stage, steps_of(9, 110_000), 1).seconds
    small = 2 * together - T4.step_cost(stage, steps_of(110_000), 1).seconds
    # The large one holds 41 GB and a T4 has room for 11, so both take four passes.
    quarters = stage.with_settings(micro_batch_size=stage.objective.batch_size // 4)
    assert small == pytest.approx(T4.step_cost(quarters, steps_of(9), 1).seconds)
    assert small > 3 * T4.step_cost(stage, steps_of(9), 1).seconds


def test_a_replay_step_takes_the_passes_that_its_own_pairs_need(shared_project):
    settings = "batch_size=4", "micro_batch_size=4", "replay_batch_size=32", "replay=0.5"
    keys = (f"consolidate.{each}" for each in settings)
    stage = shared_project().stage("consolidate", *CONTRASTIVE, *keys)
    documents, replay = sampled_steps(stage, 0, 2)
    assert (documents.examples, replay.examples) == (4, 32)

    def beyond_one_pass(step):
        """In operators, since the host bounds so small a step."""
        whole = stage.with_settings(micro_batch_size=None)
        split, one = (H100.step_cost(each, [step], 1).seconds for each in (stage, whole))
        return (split - one) / SECONDS_PER_OPERATOR

    a_pass = OPERATORS_PER_LAYER * stage.backbone.shape.layers
    assert beyond_one_pass(documents) == 0
    assert beyond_one_pass(replay) == pytest.approx((8 * 1.5 - 1) * a_pass)


def test_8_bits_gain_where_products_are_slow_beside_memory_and_never_lose(on_bert_base):
    def share(card, **settings):
        exact, rounded = (
            Hardware(1, card).step_cost(
                on_bert_base("descriptions", int8=int8, **settings), steps_of(20_000), 1
            )
            for int8 in (False, True)
        )
        return rounded.seconds / exact.seconds

    assert 0.7 < share("A10G", compile=True) < 0.9 < share("H100", compile=True) <= 1
    assert share("A10G", compile=False) == 1


def test_a_second_node_gains_less_than_the_first(on_bert_base):
    stage, whole = on_bert_base("consolidate"), steps_of(180_000)
    four, eight, sixteen = (H100.step_cost(stage, whole, n).seconds for n in (4, 8, 16))
    assert four / eight > 1.5 > eight / sixteen
    assert [H100.step_cost(stage, whole, n).is_batch_too_small for n in (8, 9)] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("asked", "tokens", "gpus", "expected"),
    [(None, 1e9, 1, True), (None, 1e9, 16, False), (False, 1e9, 1, False), (True, 1, 1, True)],
)
def test_only_a_long_stage_compiles_unasked(on_bert_base, asked, tokens, gpus, expected):
    stage = on_bert_base("descriptions", compile=asked)
    assert resolve_compile(stage, Work(tokens, 0), gpus).objective.compile is expected


@pytest.mark.parametrize(("device", "compiles"), [("cuda", True), ("cpu", False)])
def test_a_gpu_that_has_rounded_compiles_its_last_steps_too(on_bert_base, device, compiles):
    earlier = Progress(started=0, device=device, is_int8=True)
    stage = resolve_compile(on_bert_base("descriptions", int8=True), Work(1, 0), 1, earlier)
    assert stage.objective.compile is compiles


def test_the_padded_path_never_compiles(on_bert_base):
    stage = on_bert_base("descriptions")
    stage = replace(stage, backbone=padded(stage.backbone))
    assert resolve_compile(stage, Work(1e12, 0), 1).objective.compile is False


def test_hardware_as_people_write_it():
    assert {Hardware.parse(x) for x in ("8xH100", "8 x h100", " 8×H100")} == {Hardware(8, "H100")}
    assert Hardware.parse("t4") == T4
    for wrong in ("0xH100", "8xH101", "8", "99999xT4"):
        with pytest.raises(InputError, match="it should be like 8xH100, with H200"):
            Hardware.parse(wrong)


def test_a_run_takes_its_longest_adapter_and_then_its_last_stage(on_bert_base):
    """A card's cost has 40 s to start and 60 s to compile, and a timing has neither."""
    card = H100.step_cost(on_bert_base("descriptions", compile=True), steps_of(40_000), 1)
    timed = StepCost(seconds=0.5)
    stages = [StageEstimate(1, 30, timed), StageEstimate(1, 10, timed), StageEstimate(2, 50, card)]
    expected = 15 + 100 + 50 * card.seconds
    assert run_seconds(stages, Capacity.of_gpus(2)) == pytest.approx(expected)
