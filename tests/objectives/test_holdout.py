import pyarrow as pa
import pytest

from keblm_ray.objectives.holdout import Holdout, hashes

KEYS = [f"HP:{number:07}" for number in range(10_000)]


def chosen(holdout, keys, among=None):
    keys = pa.array(keys)
    return set(keys.filter(holdout.choose(keys, among and pa.array(among))).to_pylist())


def test_the_hash_never_changes():
    """The value is `printf HP:0000001 | b2sum -l 64`."""
    digest = int.from_bytes(bytes.fromhex("9f7d99286fecd648"), "little")
    assert hashes(pa.array(["HP:0000001"])).tolist() == [digest >> 1]


def test_share_and_limit():
    assert len(chosen(Holdout(), KEYS)) == pytest.approx(500, abs=60)
    assert len(chosen(Holdout(limit=70), KEYS * 2)) == 70
    assert chosen(Holdout(limit=70), KEYS) < chosen(Holdout(), KEYS)
    assert len(chosen(Holdout(share=1e-9), KEYS)) == 1


def test_only_the_seed_changes_the_choice():
    assert chosen(Holdout(limit=70), KEYS) == chosen(Holdout(limit=70), KEYS[::-1])
    assert len(chosen(Holdout(seed=1), KEYS) & chosen(Holdout(), KEYS)) < 60


def test_objectives_with_different_examples_agree_on_concepts():
    everything = chosen(Holdout(limit=70), KEYS)
    assert chosen(Holdout(limit=70), KEYS[::3], among=KEYS) == everything & set(KEYS[::3])
