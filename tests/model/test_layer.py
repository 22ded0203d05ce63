import pytest
import torch

from keblm_ray.model.layer import add_dropped
from keblm_ray.train.learners import make_learner
from tests.project import CPU, whole_batches


@pytest.mark.parametrize("rate", [0, 0.1, 0.5, 0.99])
def test_dropout_drops_independently_at_its_rate_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    x, y = torch.randn(1001, 999), torch.ones(1001, 999, requires_grad=True)
    output = add_dropped(x, y, rate)
    output.sum().backward()
    torch.testing.assert_close(output, x + y.grad)

    kept = y.grad.flatten() > 0
    torch.testing.assert_close(y.grad.max().item(), 1 / (1 - rate), rtol=2e-3, atol=0)
    lanes = kept[:-3].view(-1, 4).double()  # The four elements that share a draw.
    expected = torch.full((4, 4), (1 - rate) ** 2).double().fill_diagonal_(1 - rate)
    torch.testing.assert_close(lanes.T @ lanes / len(lanes), expected, rtol=0, atol=0.004)


def test_fusing_query_key_and_value_holds_no_weight_twice(shared_project):
    stage = shared_project().stage("synonyms")
    learner = make_learner(stage, CPU)
    own = learner.fused.model.bert.encoder.layer[0].attention.self
    before = [each.weight.clone() for each in (own.query, own.key, own.value)]
    learner.loss(*whole_batches(stage, 0, 1))

    fused = learner.fused.layers[0].qkv_matrix().weight
    assert torch.equal(fused, torch.cat(before))
    assert own.value.weight.untyped_storage().data_ptr() == fused.untyped_storage().data_ptr()
