import numpy as np
import pytest
import torch

from keblm_ray.model.attention import GroupedAttention, VarlenAttention
from tests.project import CPU


@pytest.mark.parametrize("seed", range(20))
def test_grouped_attention_is_attention_within_each_text(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    keys = rng.integers(1, 90, rng.integers(1, 30))
    queries = rng.integers(1, keys + 1)
    q, k, v = (torch.randn(n.sum(), 2, 4, dtype=torch.float64) for n in (queries, keys, keys))

    texts = zip(q.split([*queries]), k.split([*keys]), v.split([*keys]), strict=True)
    expected = [
        torch.einsum("hqk,khd->qhd", (torch.einsum("qhd,khd->hqk", q, k) / 2).softmax(-1), v)
        for q, k, v in texts
    ]
    torch.testing.assert_close(GroupedAttention(queries, keys, CPU)(q, k, v), torch.cat(expected))


def test_offsets_for_the_gpu_kernel():
    attention = VarlenAttention(np.array([1, 2, 1]), np.array([3, 7, 2]), CPU)
    assert attention.query_offsets.tolist() == [0, 1, 3, 4]
    assert attention.key_offsets.tolist() == [0, 3, 10, 12]
    assert attention.key_offsets.dtype == attention.query_offsets.dtype == torch.int32
    assert (attention.most_queries, attention.most_keys) == (2, 7)


def test_the_gpu_kernel_takes_our_arguments():
    """On the meta device, torch works out the shapes and computes nothing."""
    meta = torch.device("meta")
    q, k, v = (torch.empty(rows, 2, 8, device=meta, requires_grad=True) for rows in (4, 12, 12))
    output = VarlenAttention(np.array([1, 2, 1]), np.array([3, 7, 2]), meta)(q, k, v)
    output.sum().backward()
    assert (output.shape, k.grad.shape) == (q.shape, k.shape)
