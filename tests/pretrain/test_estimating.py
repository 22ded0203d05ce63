from functools import partial

import pytest
import torch

from keblm_ray.cli.terminal.planning import print_estimate
from keblm_ray.cluster.capacity import Capacity
from keblm_ray.cluster.cost import stage_work, training_work
from keblm_ray.cluster.nodes import Node
from keblm_ray.pretrain import estimating
from keblm_ray.pretrain.estimating import estimate_here
from keblm_ray.pretrain.job import StageJob
from keblm_ray.train.learners import make_learner
from keblm_ray.train.measuring import peak_bytes
from tests.project import CONTRASTIVE, CPU, JOINT, whole_batches

MACHINE = Capacity([Node(2, 0)], "cpu", 1)
"""Its stages take turns."""


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(estimating, "MOST_ROUNDS", 3)
    monkeypatch.setattr("torch.set_num_threads", lambda threads: None)


def jobs_of(plan):
    [group] = MACHINE.groups([plan.final], {}).values()
    return [StageJob(s, 60, group, "waiting", stage_work(s, 0, 60)) for s in plan.stages]


@pytest.mark.parametrize("overrides", [(), CONTRASTIVE, (JOINT,)], ids=["keblm", "pairs", "joint"])
def test_a_sample_is_scaled_up_to_all_steps(project, monkeypatch, overrides):
    """By a clock on which a pass takes a second for each million of its operations."""
    plan, examples = project.prepared(*overrides), []

    def seconds(action, device):
        if not hasattr(action, "args"):
            return 0.5  # The optimizer's.
        learner, sample = action.args
        examples.append(sample.examples)
        return training_work(learner.stage, sample).flop / 1e6

    monkeypatch.setattr(estimating.measuring, "seconds", seconds)
    monkeypatch.setitem(estimating.SAMPLE_BYTES, "cpu", 1)
    jobs, files = jobs_of(plan), plan.run.root.files()
    found = estimate_here(jobs, MACHINE)

    assert set(examples) == {2}
    assert plan.run.root.files() == files
    for job in jobs:
        bare = found[job.stage.name].seconds * estimating.SHARE_OF_A_BARE_LOOP
        assert bare == pytest.approx(job.work.flop / 1e6 + 60 * 0.5)


@pytest.mark.parametrize(
    "overrides",
    [("consolidate.replay_batch_size=128",), (*CONTRASTIVE, "consolidate.micro_batch_size=16")],
)
def test_memory_from_a_sample_is_that_of_the_largest_step(project, monkeypatch, overrides, capfd):
    stage = project.stage("consolidate", *overrides)
    learner = make_learner(stage, CPU)
    steps = (partial(estimating._pass, learner, own) for own in whole_batches(stage, 0, 6))
    expected = max(peak_bytes(step, CPU) for step in steps)

    monkeypatch.setattr(estimating, "_sample", lambda stage, own, device: own.head(8))
    timed = estimating._time(jobs_of(project.plan(*overrides))[-1], stage, CPU)
    assert timed.bytes_of_a_pass == pytest.approx(expected, rel=0.3)
    assert "profiler" not in capfd.readouterr().err


def test_a_plan_stands_if_its_timing_fails(project, monkeypatch, capsys):
    def too_large(stage, device):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(estimating, "make_learner", too_large)
    plan = project.prepared()
    print_estimate(plan, jobs_of(plan), MACHINE)
    assert "That failed: descriptions ran out of memory on the GPU." in capsys.readouterr().out
