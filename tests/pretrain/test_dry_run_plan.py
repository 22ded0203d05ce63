import pytest
import torch

from keblm_ray.cli.summaries import print_estimate
from keblm_ray.cluster.capacity import Capacity
from keblm_ray.cluster.cost import stage_work, training_work
from keblm_ray.cluster.nodes import Node
from keblm_ray.pretrain import dry_run
from keblm_ray.pretrain.dry_run import time_locally
from keblm_ray.pretrain.supervisor import ScheduledStage
from keblm_ray.train.learners import Learner, make_learner
from keblm_ray.train.profiling import peak_bytes
from tests.project import CONTRASTIVE, CPU, JOINT, whole_batches

MACHINE = Capacity([Node(2, 0)], "cpu", 1)
"""Its stages take turns."""


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(dry_run, "LOCAL_ROUNDS", 3)
    monkeypatch.setattr("torch.set_num_threads", lambda threads: None)


def jobs_of(plan):
    [group] = MACHINE.groups([plan.final], {}).values()
    return [ScheduledStage(s, 60, group, "waiting", stage_work(s, 0, 60)) for s in plan.stages]


@pytest.mark.parametrize("overrides", [(), CONTRASTIVE, (JOINT,)], ids=["keblm", "pairs", "joint"])
def test_a_sample_is_scaled_up_to_all_steps(project, monkeypatch, overrides):
    """By a clock on which a pass takes a second for each million of its operations."""
    plan, examples, flop, loss = project.prepared(*overrides), [], [0], Learner.loss

    def counted_loss(learner, sample):
        examples.append(sample.examples)
        flop[0] = training_work(learner.stage, sample).flop
        return loss(learner, sample)

    def seconds(action, device):
        flop[0] = 0
        action()
        return flop[0] / 1e6 or 0.5  # The optimizer's.

    monkeypatch.setattr(Learner, "loss", counted_loss)
    monkeypatch.setattr(dry_run.profiling, "seconds", seconds)
    monkeypatch.setitem(dry_run.SAMPLE_BYTES, "cpu", 1)
    jobs, files = jobs_of(plan), plan.run.root.files()
    found = time_locally(jobs, MACHINE)

    assert set(examples) == {2}
    assert plan.run.root.files() == files
    for job in jobs:
        bare = found[job.stage.name].seconds * dry_run.SHARE_OF_A_BARE_LOOP
        assert bare == pytest.approx(job.work.flop / 1e6 + 60 * 0.5)


@pytest.mark.parametrize(
    "overrides",
    [("consolidate.replay_batch_size=128",), (*CONTRASTIVE, "consolidate.micro_batch_size=16")],
)
def test_memory_from_a_sample_is_that_of_the_largest_step(project, monkeypatch, overrides, capfd):
    stage = project.stage("consolidate", *overrides)
    learner = make_learner(stage, CPU)
    parts = whole_batches(stage, 0, 6)
    expected = max(peak_bytes(lambda p=part: learner.loss(p).backward(), CPU) for part in parts)

    monkeypatch.setattr(dry_run, "_sample", lambda stage, own, device: own.head(8))
    timed = dry_run._profile(jobs_of(project.plan(*overrides))[-1], learner)
    assert timed.pass_bytes == pytest.approx(expected, rel=0.3)
    assert "profiler" not in capfd.readouterr().err


def test_a_plan_stands_if_its_timing_fails(project, monkeypatch, capsys):
    def too_large(stage, device):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("keblm_ray.train.learners.make_learner", too_large)
    plan = project.prepared()
    print_estimate(plan, jobs_of(plan), MACHINE)
    assert "That failed: descriptions ran out of memory on the GPU." in capsys.readouterr().out


def test_a_small_plan_starts_no_ray(keblm, project):
    """The fixture would fail if it did."""
    assert "On this machine, that is about" in keblm("plan", "recipe.yaml").out
    assert all(dataset.store.is_done for dataset in project.plan().datasets)
