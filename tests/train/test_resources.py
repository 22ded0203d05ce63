import threading
from types import SimpleNamespace

import pytest

from keblm_ray.errors import InputError
from keblm_ray.objectives.descriptions import Descriptions
from keblm_ray.train.resources import Capacity, Node, Queue

LAPTOP = Capacity([Node(2, 0)], "auto", 0.25)
CLUSTER = Capacity([Node(4, 0), Node(96, 8)], "auto", 0.25)


def groups(capacity, *workers):
    stages = [
        SimpleNamespace(name=f"a{i}", objective=Descriptions(workers=count, batch_size=64))
        for i, count in enumerate(workers)
    ]
    return list(capacity.groups(stages).values())


def test_every_node_keeps_a_cpu_for_ray_data():
    assert LAPTOP.workers == 4
    assert Capacity([Node(4, 0), Node(1, 0), Node(0, 0)], "auto", 1).workers == 3
    assert Capacity([Node(4, 0)], "auto", 0.1).workers == 30


def test_workers_share_the_cores_as_threads():
    assert [group.threads for group in groups(LAPTOP, None, None, None)] == [1, 1, 1]
    assert [group.threads for group in groups(LAPTOP, None)] == [2]
    assert [group.threads for group in groups(Capacity([Node(16, 0)], "cpu", 1), 2, 2)] == [4, 4]


def test_gpus_are_shared_out_in_counts_that_divide_the_batch():
    assert [str(group) for group in groups(CLUSTER, None, None, None)] == ["2 × 1 GPU"] * 3
    assert [group.workers for group in groups(CLUSTER, 1, None)] == [1, 4]
    assert [group.workers for group in groups(CLUSTER, 8, None)] == [8, 1]
    assert not groups(Capacity(CLUSTER.nodes, "cpu", 0.25), None)[0].use_gpu


@pytest.mark.parametrize(
    ("capacity", "workers", "arithmetic"),
    [
        (LAPTOP, 8, "8 × 0.25 CPU = 2 CPU, and .* 2 CPU less 1 for Ray Data, so room for 4"),
        (CLUSTER, 16, "16 × 1 GPU = 16 GPU, and .* 8 GPU"),
        (Capacity([Node(2, 0)], "cuda", 0.25), None, "1 × 1 GPU = 1 GPU, and .* 0 GPU"),
        (Capacity([Node(0, 8)], "auto", 0.25), 1, "Ray Data needs 1 CPU"),
    ],
)
def test_what_can_never_fit_is_refused(capacity, workers, arithmetic):
    with pytest.raises(InputError, match=arithmetic):
        capacity.check("a0", *groups(capacity, workers))


def test_a_group_waits_until_a_failed_one_has_made_room():
    queue, entered = Queue(4), threading.Event()

    def second():
        with queue.turn(2):
            entered.set()

    def first():
        with queue.turn(3), queue.turn(1):
            threading.Thread(target=second, daemon=True).start()
            assert not entered.wait(0.2)
            raise InterruptedError

    with pytest.raises(InterruptedError):
        first()
    assert entered.wait(30)
