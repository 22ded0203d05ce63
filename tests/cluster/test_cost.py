"""Our arithmetic against torch's count of the products that really run."""

from unittest.mock import patch

import numpy as np
import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.contenders import inference_work, random_stages, whole
from benchmarks.joint import joint_workload
from benchmarks.workloads import Workload
from keblm_ray.cluster.cost import stage_work, training_work
from keblm_ray.model.batch import Batch, MicroBatch
from keblm_ray.objectives.texts import MaskedTextObjective
from keblm_ray.train.learners import make_learner
from tests.project import CPU, infer, whole_batches


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    return random_stages(tmp_path_factory.mktemp("stages"), "tiny")


def batch_for(stage):
    """Lengths for which attention pads next to nothing."""
    texts = {"synonyms": 2, "relations": 9}.get(stage.name, 1)
    lengths = np.repeat([[32], [48], [208]], texts, axis=1)
    masked = isinstance(stage.objective, MaskedTextObjective)
    return Workload.of(lengths, 12, 1, stage.backbone.tokenizer, masked).drawn[0]


def counted(action):
    """torch's counter knows neither oneDNN's products nor the CPU's fused attention."""
    plain = patch("keblm_ray.model.products._onednn_is_faster", return_value=False)
    with plain, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        action()
    return counter.get_total_flops()


def assert_just_below(ours, real):
    """The fusion's constant units and its padding to a multiple of 8 are not work that counts."""
    assert 0.9 * real < ours <= real


@pytest.mark.parametrize(
    ("name", "teacher"),
    [
        *((name, None) for name in ("descriptions", "relations", "synonyms", "consolidate")),
        ("consolidate", 1),
    ],
)
def test_a_training_step(stages, name, teacher):
    batch = batch_for(stage := stages[name])
    if teacher is not None:
        batch = Batch.of_all_tokens(batch.ids, batch.lengths)
    part, learner = MicroBatch(0, batch, 12, 1, teacher), make_learner(stage, CPU)
    real, ours = counted(lambda: learner.loss(part).backward()), training_work(stage, part).flop
    if stage.adapters:
        assert_just_below(ours, real)
    else:
        assert ours == pytest.approx(real, rel=0.005)


def test_a_joint_step(stages):
    stage, lengths = stages["joint"], {"pairs": np.array([[144]]), "triples": np.array([[32, 32]])}
    part = whole(joint_workload(stage, lengths, 14, 1).drawn[0])
    learner = make_learner(stage, CPU)
    real = counted(lambda: learner.loss(part).backward())
    assert training_work(stage, part).flop == pytest.approx(real, rel=0.005)


def test_inference(stages):
    batch, learner = batch_for(stages["synonyms"]), make_learner(stages["consolidate"], CPU)
    forward = infer(learner)
    assert_just_below(inference_work(learner.stage, batch).flop, counted(lambda: forward(batch)))


@pytest.mark.parametrize("name", ["relations", "consolidate"])
def test_a_sample_of_steps_gives_a_whole_stage(shared_project, name):
    stage = shared_project().stage(name)
    parts, estimate = whole_batches(stage, 50, 300), stage_work(stage, 50, 300)
    assert estimate.tokens == pytest.approx(sum(len(part.batch.ids) for part in parts), rel=0.03)
    assert estimate.flop == pytest.approx(
        sum(training_work(stage, p).flop for p in parts), rel=0.03
    )
