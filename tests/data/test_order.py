from itertools import pairwise

import numpy as np
import pytest

from keblm_ray.data.batches import Order


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_has_every_example_once_however_it_is_cut(seed):
    rng = np.random.default_rng(seed)
    examples = int(rng.integers(20, 300))
    order = Order(examples, int(rng.integers(1, 64)), seed, neighbours=1 + seed % 4)
    whole = order.rows(0, 3 * examples)

    epochs = whole.reshape(3, examples)
    assert (np.sort(epochs) == np.arange(examples)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 3
    cuts = sorted({0, 3 * examples, *rng.integers(3 * examples, size=9)})
    assert np.array_equal(np.concatenate([order.rows(*cut) for cut in pairwise(cuts)]), whole)


def test_neighbours_stay_together():
    runs = Order(256, row_group=64, seed=0, neighbours=4).rows(0, 512).reshape(-1, 4)
    assert (runs == runs[:, :1] + np.arange(4)).all()
    assert (np.diff(runs[:, 0]) != 4).mean() > 0.8
