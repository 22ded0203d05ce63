from types import SimpleNamespace

import pytest
import torch

from keblm_ray.cli.terminal.planning import print_estimate
from keblm_ray.cluster.capacity import Capacity
from keblm_ray.cluster.cost import stage_work, training_work
from keblm_ray.cluster.nodes import Node
from keblm_ray.pretrain import estimating
from keblm_ray.pretrain.estimating import estimate_here
from keblm_ray.pretrain.job import StageJob
from tests.project import CONTRASTIVE, JOINT, everywhere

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


def test_memory_from_a_sample_is_about_that_of_the_whole_batch(project, monkeypatch):
    jobs = jobs_of(project.prepared(*everywhere("batch_size=64")))
    no_libraries = SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=0))
    monkeypatch.setattr(estimating, "psutil", SimpleNamespace(Process=lambda: no_libraries))
    whole = estimate_here(jobs, MACHINE)
    monkeypatch.setattr(estimating, "_sample", lambda stage, own, device: own.head(16))
    for name, scaled in estimate_here(jobs, MACHINE).items():
        assert scaled.peak_bytes == pytest.approx(whole[name].peak_bytes, rel=0.3), name


def test_a_plan_stands_if_its_timing_fails(project, monkeypatch, capsys):
    def too_large(stage, device):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(estimating, "make_learner", too_large)
    print_estimate(jobs_of(project.prepared()), MACHINE)
    assert "That failed: descriptions ran out of memory on the GPU." in capsys.readouterr().out
