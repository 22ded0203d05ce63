import pytest
import torch
from transformers import get_linear_schedule_with_warmup

from keblm_ray.objectives.consolidation import Consolidation
from keblm_ray.objectives.descriptions import DescriptionsMaskedLM
from keblm_ray.runs.metadata import RunMetadata


def test_schedule_is_the_usual_one_without_its_step_of_zero():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    schedule = get_linear_schedule_with_warmup(optimizer, 10, 100).lr_lambdas[0]
    expected = [0.5 * schedule(step + (step < 10)) for step in range(100)]
    settings = DescriptionsMaskedLM(lr=0.5, warmup=0.1)
    assert [settings.lr_at(step, 100) for step in range(100)] == pytest.approx(expected)


@pytest.mark.parametrize("warmup", [0, 0.06, 0.99])
def test_a_single_step_learns(warmup):
    assert DescriptionsMaskedLM(lr=0.5, warmup=warmup).lr_at(0, 1) == 0.5


def test_default_rate_follows_the_width():
    objective = DescriptionsMaskedLM()
    kept = RunMetadata().kept("any", objective)
    assert [kept.with_lr(objective, width).lr for width in (128, 768)] == [2e-3, 1.4e-4]


def test_steps_override_epochs():
    assert DescriptionsMaskedLM(batch_size=10, epochs=2).total_steps(101) == 21
    assert DescriptionsMaskedLM(batch_size=10, epochs=2, steps=5).total_steps(101) == 5


@pytest.mark.parametrize("replay", [0, 0.1, 0.25, 0.5, 0.7])
def test_replay_takes_its_share_and_the_adapters_in_turn(replay):
    settings = Consolidation(replay=replay, batch_size=10, epochs=3)
    teachers = [settings.draw_at(step, 3).teacher for step in range(settings.total_steps(300))]
    replayed = [teacher for teacher in teachers if teacher is not None]
    assert teachers.count(None) == 90  # Epochs count passes over the documents.
    assert len(replayed) == pytest.approx(replay * len(teachers), abs=1)
    assert replayed == [turn % 3 for turn in range(len(replayed))]
