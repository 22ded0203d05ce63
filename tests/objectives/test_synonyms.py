import itertools

import numpy as np
import pytest
import torch
from pytorch_metric_learning.losses import MultiSimilarityLoss
from pytorch_metric_learning.miners import MultiSimilarityMiner

from keblm_ray.objectives.synonyms import SynonymsMultiSimilarity, sample_pairs
from tests.objectives.partitions import examples_of


@pytest.mark.parametrize("seed", range(10))
def test_loss_is_pytorch_metric_learnings(seed):
    torch.manual_seed(seed)
    labels = torch.randint(12, (20,)).repeat_interleave(2)  # Some concepts have several pairs.
    centres = torch.randn(12, 8, dtype=torch.float64)
    vectors = (centres[labels] + 0.1 * (1 + seed) * torch.randn(40, 8)).requires_grad_()
    alpha, beta, base, epsilon = (2, 50, 0.5, 0.2) if seed % 2 else (1, 60, 0.3, 0.3)

    ours = SynonymsMultiSimilarity(alpha=alpha, beta=beta, base=base, epsilon=epsilon)
    loss = ours.multi_similarity(vectors, labels)
    mined = MultiSimilarityMiner(epsilon)(vectors, labels)
    expected = MultiSimilarityLoss(alpha, beta, base)(vectors, labels, mined)
    assert expected > 0
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, vectors) for each in (loss, expected)))


def test_a_batch_of_one_concept_has_no_loss_and_no_nan():
    vectors = torch.randn(4, 8, requires_grad=True)
    loss = SynonymsMultiSimilarity().multi_similarity(vectors, torch.zeros(4))
    assert loss == 0
    assert not torch.autograd.grad(loss, vectors)[0].any()


@pytest.mark.parametrize("seed", range(10))
def test_pairs_are_all_of_a_concepts_or_a_sample(seed):
    rng = np.random.default_rng(seed)
    counts = np.append(rng.integers(1, 16, 20), 3_000_000)  # Too many pairs to list.
    pairs = list(zip(*sample_pairs(counts, 50, rng.integers(100, size=21)), strict=True))
    assert len(set(pairs)) == len(pairs)

    for start, stop in itertools.pairwise([0, *np.cumsum(counts)]):
        own = {(a, b) for a, b in pairs if start <= a < stop}
        assert all(a < b < stop for a, b in own)
        if stop - start <= 10:
            assert own == set(itertools.combinations(range(start, stop), 2))
        else:
            assert len(own) == 50


def examples_for(objective, names):
    rows = [(id, name) for id, each in names.items() for name in each]
    return examples_of(objective, [(id, each[0], []) for id, each in names.items()], names=rows)


def test_names_are_lower_cased_and_distinct():
    names = {f"C{i}": [f"Big {i}", f"BIG {i}", f"large {i}"] for i in range(40)} | {"D": ["one"]}
    examples, _ = examples_for(SynonymsMultiSimilarity(), names)
    for row in examples.train.to_pylist():
        number = row["concept_id"][1:]
        assert (row["first"], row["second"]) == (f"big {number}", f"large {number}")
    assert len(examples.train) + len(examples.held_out) == 40
    assert sorted(examples.tally.dropped.values()) == [1, 40]


def test_top1_searches_the_preferred_names(shared_project):
    names = {f"C{i}": [f"{i} big", f"{i} large"] for i in range(100)}
    objective = SynonymsMultiSimilarity(held_out={"share": 0.5, "limit": 8}, candidates=30)
    examples, lookup = examples_for(objective, names)
    assert len(lookup["candidates"]) == 30
    tokenizer = shared_project().plan().final.backbone.tokenizer
    batches = objective.encode_held_out(examples.held_out, lookup, tokenizer)

    wrong = {int(name.split()[0]) for name in examples.held_out["name"].to_pylist()[:2]}
    numbers = {
        tuple(tokenizer([name], 25).ids): -1 if number in wrong and "large" in name else number
        for number in range(100)
        for name in names[f"C{number}"]
    }

    def encoder(batch):
        texts = np.split(batch.ids, batch.offsets[1:-1])
        vectors = torch.eye(101)[[numbers[tuple(text)] for text in texts]]
        vectors[:, list(wrong)] -= vectors[:, -1:]  # Two queries point away from their answers.
        return vectors

    assert objective.score(encoder, None, batches) == 1 - 2 / len(examples.held_out)
