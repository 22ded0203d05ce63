import random
import time
from contextlib import ExitStack

import pytest

from keblm_ray.train.room import Room


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def test_a_group_waits_a_moment_for_more_nodes_and_grows_later(clock):
    room = Room(8)
    with room.wanting("a", [2, 4, 8]):
        assert (room.enter("a"), room.missing) == (0, 8)
        room.update(5)
        assert room.enter("a") == 0
        clock[0] += 31
        assert (room.enter("a"), room.missing, room.could_grow("a")) == (4, 4, 0)
        room.update(8)
        assert room.could_grow("a") == 8
        with room.wanting("b", [8]):
            assert (room.could_grow("a"), room.enter("b"), room.missing) == (0, 0, 4)
        room.leave("a")
    assert room.missing == 0


def test_gpus_that_another_job_uses_are_not_free():
    room = Room(8)
    room.update(8, unused=3)
    with room.wanting("a", [1, 2, 4, 8]):
        assert room.enter("a") == 2


@pytest.mark.parametrize("seed", range(30))
def test_no_group_enters_without_room_and_all_get_their_turn(clock, seed):
    rng, room, held = random.Random(seed), Room(8), {}
    counts = {name: sorted(rng.sample(range(1, 9), rng.randint(1, 3))) for name in "abcd"}
    stacks = {name: ExitStack() for name in counts}
    for name, stack in stacks.items():
        stack.enter_context(room.wanting(name, counts[name]))
    for turn in range(400):
        clock[0] += 10
        room.update(rng.randint(0, 8) if turn < 100 else 8)
        name = rng.choice("abcd")
        if name in held:
            room.leave(name)
            stacks.pop(name).close()
            del held[name]
        elif name in stacks and (workers := room.enter(name)):
            held[name] = workers
            assert workers in counts[name]
            assert sum(held.values()) <= room.live
        assert room.missing + sum(held.values()) <= 8
    assert not stacks
