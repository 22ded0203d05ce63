import numpy as np
import pytest
from scipy.stats import bootstrap

from keblm_ray.finetune.significance import paired_gains


def gain(ours, theirs, documents=None):
    """Both are [seeds, examples] of hits."""
    counts = [np.stack([hits, np.ones_like(hits)], -1) for hits in map(np.array, (ours, theirs))]
    documents = range(len(ours[0])) if documents is None else documents
    return paired_gains(*counts, documents, lambda sums: {"x": sums[..., 0] / sums[..., 1]})["x"]


def two_models(examples=400):
    chance = np.random.default_rng(0).random((2, examples))
    ours = chance[0] < 0.8
    return ours * 1.0, (ours ^ (chance[1] < 0.1)) * 1.0


def test_one_seed_gives_scipys_paired_interval():
    ours, theirs = two_models()
    expected = bootstrap([ours - theirs], np.mean, method="percentile", rng=0).confidence_interval
    found = gain([ours], [theirs])
    assert found.mean == pytest.approx(ours.mean() - theirs.mean())
    assert [found.low, found.high] == pytest.approx(list(expected), abs=0.003)
    assert found.p < 0.01
    assert gain([ours], [ours]).p == 1


def test_repeats_within_a_document_are_no_more_evidence():
    ours, theirs = two_models(60)
    repeated = gain([ours.repeat(10)], [theirs.repeat(10)], np.arange(60).repeat(10))
    assert repeated == gain([ours], [theirs])
    assert gain([ours.repeat(10)], [theirs.repeat(10)]).low > repeated.low


def test_one_lucky_seed_is_not_significant():
    ours, theirs = two_models()
    assert gain([ours, theirs, theirs], [theirs] * 3).p > 0.5
