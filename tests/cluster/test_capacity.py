import itertools
import operator
import random
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from keblm_ray.cluster.capacity import Capacity, WorkerSlots
from keblm_ray.cluster.cost import Work
from keblm_ray.cluster.nodes import Node
from keblm_ray.errors import InputError
from keblm_ray.objectives.descriptions import DescriptionsMaskedLM

LAPTOP = Capacity([Node(2, 0)], "auto", 0.25)
CLUSTER = Capacity([Node(4, 0), Node(96, 8)], "auto", 0.25)


def groups(capacity, *workers, flop=(1, 1, 1), batch_size=64):
    stages = [
        SimpleNamespace(
            name=f"a{i}", objective=DescriptionsMaskedLM(workers=count, batch_size=batch_size)
        )
        for i, count in enumerate(workers)
    ]
    work = {stage.name: Work(0, flop[i]) for i, stage in enumerate(stages)}
    return list(capacity.groups(stages, work).values())


def test_every_node_keeps_a_cpu_for_ray_data():
    assert LAPTOP.workers == 4
    assert Capacity([Node(4, 0), Node(1, 0), Node(0, 0)], "auto", 1).workers == 3
    assert Capacity([Node(4, 0)], "auto", 0.1).workers == 30


def test_workers_share_the_cores_as_threads():
    assert [group.threads for group in groups(LAPTOP, None, None, None)] == [1, 1, 1]
    assert [group.threads for group in groups(LAPTOP, None)] == [2]
    assert [group.threads for group in groups(Capacity([Node(16, 0)], "cpu", 1), 2, 2)] == [4, 4]


@pytest.mark.parametrize(
    ("workers", "flop", "batch_size", "expected"),
    [
        ([None] * 3, [100, 50, 50], 64, [4, 2, 2]),
        ([None] * 3, [100, 1, 10], 48, [6, 1, 1]),
        ([None] * 3, [100, 1, 10], 64, [4, 1, 1]),
        ([None] * 3, [100, 1, 5], 42, [7, 1, 1]),  # The two small ones take turns.
        ([None] * 3, [100, 1, 10], 42, [6, 1, 1]),
        ([None], [1], 64, [8]),
        ([None], [1], 7, [7]),
        ([1, None], [100, 1], 64, [1, 4]),
        ([8, None], [1, 100], 64, [8, 1]),
    ],
)
def test_gpus_are_shared_out_by_work(workers, flop, batch_size, expected):
    shared = groups(CLUSTER, *workers, flop=flop, batch_size=batch_size)
    assert list(map(str, shared)) == [f"{count} × 1 GPU" for count in expected]


@pytest.mark.parametrize("seed", range(50))
def test_no_other_split_of_the_gpus_ends_sooner(seed):
    rng = random.Random(seed)
    gpus, size = rng.randint(3, 40), rng.choice([32, 48, 60, 2048])
    flop = [rng.lognormvariate(0, 2) for _ in range(3)]
    capacity = Capacity([Node(9, gpus)], "auto", 1)
    shared = groups(capacity, *[None] * 3, flop=flop, batch_size=size)
    counts = [count for count in range(1, gpus + 1) if size % count == 0]
    ends = {
        split: max(map(operator.truediv, flop, split))
        for split in itertools.product(counts, repeat=3)
        if sum(split) <= gpus
    }
    own = [(group.workers, each / group.workers) for group, each in zip(shared, flop, strict=True)]
    assert capacity.total_seconds([*own, (1, 0)]) <= min(ends.values())


def test_gpus_can_be_left_alone():
    assert not groups(Capacity(CLUSTER.nodes, "cpu", 0.25), None)[0].use_gpu


@pytest.mark.parametrize(
    ("capacity", "workers", "arithmetic"),
    [
        (LAPTOP, 8, "8 × 0.25 CPU = 2 CPU, and .* 2 CPU less 1 for Ray Data, so room for 4"),
        (CLUSTER, 16, "16 × 1 GPU = 16 GPU, and .* 8 GPU"),
        (Capacity([Node(2, 0)], "cuda", 0.25), 1, "1 × 1 GPU = 1 GPU, and .* 0 GPU"),
        (Capacity([Node(0, 8)], "auto", 0.25), 1, "Ray Data needs 1 CPU"),
    ],
)
def test_what_can_never_fit_is_refused(capacity, workers, arithmetic):
    with pytest.raises(InputError, match=arithmetic):
        capacity.check("a0", workers)


def test_a_range_bounds_a_stages_share():
    assert [g.workers for g in groups(CLUSTER, [1, 2], [3, 9], None, flop=[99, 1, 9])] == [2, 4, 2]
    assert [g.workers for g in groups(LAPTOP, [1, 8], None)] == [2, 1]


def test_stages_that_share_cores_speed_up_as_others_end():
    three = groups(LAPTOP, None, None, None)
    # Until the first has had its 10 seconds, each has two thirds of a core.
    assert LAPTOP.concurrent_seconds(list(zip(three, (40, 10, 20), strict=True))) == [45, 15, 25]
    assert LAPTOP.concurrent_seconds([(group, 10) for group in three]) == [15] * 3
    on_gpus = [(group, 10) for group in groups(CLUSTER, None, None, None)]
    assert CLUSTER.concurrent_seconds(on_gpus) == [10] * 3


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def test_a_group_waits_a_moment_for_more_nodes_and_grows_later(clock):
    slots = WorkerSlots(8)
    with slots.request("a", [2, 4, 8]):
        assert (slots.take("a"), slots.missing) == (0, 8)
        slots.update(5)
        assert slots.take("a") == 0
        clock[0] += 31
        assert (slots.take("a"), slots.missing, slots.could_grow("a")) == (4, 4, 0)
        slots.update(8)
        assert slots.could_grow("a") == 8
        with slots.request("b", [8]):
            assert (slots.could_grow("a"), slots.take("b"), slots.missing) == (0, 0, 4)
        slots.release("a")
    assert slots.missing == 0


def test_small_groups_leave_a_large_one_its_room():
    slots = WorkerSlots(8)
    slots.update(8)
    with slots.request("large", [1, 6, 7]), slots.request("a", [1]), slots.request("b", [1]):
        assert [slots.take(name) for name in ("a", "b", "large", "a", "b")] == [0, 0, 7, 1, 0]


def test_gpus_that_another_job_uses_are_not_free():
    slots = WorkerSlots(8)
    slots.update(8, unused=3)
    with slots.request("a", [1, 2, 4, 8]):
        assert slots.take("a") == 2


@pytest.mark.parametrize("seed", range(30))
def test_no_group_enters_without_room_and_all_get_their_turn(clock, seed):
    rng, slots, held = random.Random(seed), WorkerSlots(8), {}
    counts = {name: sorted(rng.sample(range(1, 9), rng.randint(1, 3))) for name in "abcd"}
    stacks = {name: ExitStack() for name in counts}
    for name, stack in stacks.items():
        stack.enter_context(slots.request(name, counts[name]))
    for turn in range(400):
        clock[0] += 10
        slots.update(rng.randint(0, 8) if turn < 100 else 8)
        name = rng.choice("abcd")
        if name in held:
            slots.release(name)
            stacks.pop(name).close()
            del held[name]
        elif name in stacks and (workers := slots.take(name)):
            held[name] = workers
            assert workers in counts[name]
            assert sum(held.values()) <= slots.live
        assert slots.missing + sum(held.values()) <= 8
    assert not stacks


@pytest.mark.parametrize(("slots", "expected"), [(4, 35), (3, 45), (2, 65)])
def test_adapters_that_do_not_fit_at_once_take_turns(slots, expected):
    capacity = Capacity([Node(8, slots)], "cuda", 1)
    assert capacity.total_seconds([(2, 30), (1, 10), (1, 30), (2, 5)]) == expected
