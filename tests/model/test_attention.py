import numpy as np
import pytest
import torch

from keblm_ray.model import attention
from keblm_ray.model.attention import (
    EfficientAttention,
    FlashAttention,
    GroupedAttention,
    PackedAttention,
    packed_for,
    plan_attention,
)
from keblm_ray.model.batch import Batch
from keblm_ray.train.learners import make_learner
from tests.project import CPU, scramble, whole_batches

CUDA = torch.device("cuda")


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
    offsets = FlashAttention(np.array([1, 2, 1]), np.array([3, 7, 2]), CPU).offsets
    assert offsets.queries.tolist() == [0, 1, 3, 4]
    assert offsets.keys.tolist() == [0, 3, 10, 12]
    assert offsets.keys.dtype == offsets.queries.dtype == torch.int32
    assert (offsets.most_queries, offsets.most_keys) == (2, 7)


@pytest.mark.parametrize("kind", [FlashAttention, EfficientAttention])
def test_the_gpu_kernels_take_our_arguments(kind):
    """On the meta device, torch works out the shapes and computes nothing."""
    meta = torch.device("meta")
    q, k, v = (torch.empty(rows, 2, 8, device=meta, requires_grad=True) for rows in (4, 12, 12))
    output = kind(np.array([1, 2, 1]), np.array([3, 7, 2]), meta)(q, k, v)
    output.sum().backward()
    assert (output.shape, k.grad.shape) == (q.shape, k.shape)


def texts_of(batch):
    """Each text's tokens with their types."""
    tokens = np.split(np.stack([batch.ids, batch.segments], 1), batch.offsets[1:-1])
    return sorted(text.tolist() for text in tokens)


@pytest.mark.parametrize("seed", range(20))
def test_blocks_hold_whole_texts_and_give_the_rows_back(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 70)
    lengths = rng.integers(1, size + 1, rng.integers(1, 60))
    ids = 1 + rng.permutation(lengths.sum())
    rows = np.union1d(np.cumsum(lengths) - 1, rng.choice(len(ids), len(ids) // 3))
    batch = Batch(ids, lengths, rows, rows, segments=rng.integers(0, 2, len(ids)))
    packed, places = batch.in_blocks(size)

    fillers = len(packed.ids) - len(ids)
    assert texts_of(packed) == [[[0, 0]]] * fillers + texts_of(batch)
    assert set(range(0, len(packed.ids) + size, size)) <= set(packed.offsets)
    assert packed.rows_per_text.min() == 1 or fillers == 0
    assert packed.ids[packed.rows[places]].tolist() == ids[rows].tolist()


@pytest.mark.parametrize("architecture", ["bert", "modernbert"])
def test_a_packed_batch_gives_the_same_loss_and_gradient(shared_project, monkeypatch, architecture):
    stage = shared_project(architecture).stage("descriptions").with_settings(dropout=0)
    learner, [part] = scramble(make_learner(stage, CPU)), whole_batches(stage, 0, 1)

    def outcome():
        loss = learner.loss(part)
        return loss, torch.autograd.grad(loss, list(learner.weights.values()))

    expected, size = outcome(), part.batch.lengths.max() + 3
    monkeypatch.setattr("keblm_ray.model.fused.packed_for", lambda batch, _: batch.in_blocks(size))
    torch.testing.assert_close(outcome(), expected)


@pytest.mark.parametrize(
    ("count", "shortest", "longest", "expected"),
    [
        (64, 100, 512, FlashAttention),
        (512, 10, 80, EfficientAttention),
        (2000, 3, 25, PackedAttention),
        (100, 3, 25, EfficientAttention),
        (2000, 33, 33, EfficientAttention),  # Half of each tile would be fillers.
    ],
)
def test_a_gpus_kernel_suits_the_lengths(monkeypatch, count, shortest, longest, expected):
    monkeypatch.setattr(attention, "to_device", lambda array, *_: torch.tensor(array))
    monkeypatch.setattr(attention, "is_ampere_or_newer", lambda _: True)
    monkeypatch.setattr(attention, "autocast_type", lambda _: torch.bfloat16)
    lengths = np.random.default_rng(0).integers(shortest, longest + 1, count)
    batch = Batch.of_all_tokens(np.ones(lengths.sum(), int), lengths)
    assert packed_for(batch, CPU) is None
    batch, _ = packed_for(batch, CUDA) or (batch, None)
    assert type(plan_attention(batch.lengths, batch.lengths, 64, CUDA)) is expected
