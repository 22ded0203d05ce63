import pyarrow as pa
import pytest

from keblm_ray.objectives.base import Holdout

KEYS = [f"HP:{number:07}" for number in range(10_000)]


def chosen(holdout, keys, among=10_000, **options):
    keys = pa.chunked_array([keys])
    return set(keys.filter(holdout.choose(keys, among, **options)).to_pylist())


def test_share_and_limit():
    assert len(chosen(Holdout(), KEYS)) == pytest.approx(500, abs=60)
    assert len(chosen(Holdout(limit=100), KEYS * 2)) == pytest.approx(100, abs=25)
    assert chosen(Holdout(limit=100), KEYS) < chosen(Holdout(limit=100), KEYS, among=5000)
    assert not chosen(Holdout(share=1e-9), KEYS)
    assert len(chosen(Holdout(share=1e-9), KEYS, at_least_one=True)) == 1


def test_only_the_seed_changes_the_choice():
    parts = (chosen(Holdout(limit=70), KEYS[start::3]) for start in range(3))
    assert chosen(Holdout(limit=70), KEYS[::-1]) == set().union(*parts)
    assert len(chosen(Holdout(seed=1), KEYS) & chosen(Holdout(), KEYS)) < 60
