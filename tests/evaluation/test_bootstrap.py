import numpy as np
import pytest
from scipy.stats import binomtest, bootstrap

from keblm_ray.evaluation.bootstrap import Difference, paired_bootstrap


def gain(ours, theirs, documents=None):
    """Both are [seeds, examples] of hits."""
    counts = [np.stack([hits, np.ones_like(hits)], -1) for hits in map(np.array, (ours, theirs))]
    documents = range(len(ours[0])) if documents is None else documents
    found = paired_bootstrap(*counts, documents, lambda sums: {"x": sums[..., 0] / sums[..., 1]})
    return found["x"].gain()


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


def test_the_interval_of_a_mean_over_tasks_is_that_of_independent_samples():
    rng = np.random.default_rng(0)
    sides = [rng.random((2, 1, 400, 1)) < 0.5 for _ in range(4)]
    documents = list(map(str, range(400)))
    tasks = [
        paired_bootstrap(*1.0 * pair, documents, lambda x: {"m": x[..., 0] / 400}, task)["m"]
        for task, pair in enumerate([sides[0]] * 2 + sides[2:])
    ]
    errors = [np.std(1.0 * a - b) / 20 for a, b in [sides[0]] * 2 + sides[2:]]
    mean = Difference.mean_of(tasks).gain()
    assert mean.high - mean.low == pytest.approx(2 * 1.96 * np.linalg.norm(errors) / 4, rel=0.05)


@pytest.mark.parametrize("wins", range(1, 9))
def test_a_few_wins_are_no_more_evidence_than_by_the_sign_test(wins):
    found = gain([np.arange(200) < 100 + wins], [np.arange(200) < 100])
    is_significant = binomtest(wins, wins).pvalue < 0.05
    assert (found.low > 0, found.p < 0.05) == (is_significant, is_significant)
