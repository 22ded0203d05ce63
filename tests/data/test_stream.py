from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest

from keblm_ray.cluster.connection import connected
from keblm_ray.data import stream as stream_module
from keblm_ray.data.batches import Order, make_steps
from keblm_ray.data.stream import Stream
from keblm_ray.runs.examples import ROW_GROUP
from tests.project import JOINT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def ray():
    with connected():
        yield


def plain(parts):
    def arrays(batch):
        return {name: list(array) for name, array in vars(batch).items() if array is not None}

    return [(p.step, p.examples, p.share, p.teacher, arrays(p.batch)) for p in parts]


@pytest.mark.parametrize(
    ("name", "workers", "start", "stop"),
    [("consolidate", 1, 0, 5), ("consolidate", 4, 0, 23), ("joint", 2, 7, 40)],
)
def test_each_worker_gets_its_parts(shared_project, monkeypatch, name, workers, start, stop):
    monkeypatch.setattr(stream_module, "MAX_STEPS_PER_TASK", 3)
    stage = shared_project().stage(name, *[JOINT] * (name == "joint"))
    stream = Stream.of(stage, start, stop, workers)
    with ThreadPoolExecutor(workers) as pool:
        delivered = list(pool.map(lambda own: list(stream.read(own)), stream.iterators()))

    steps = [step.split(workers) for step in make_steps(stage, start, stop)]
    for rank, own in enumerate(delivered):
        assert plain(own) == plain([parts[rank] for parts in steps])


def test_each_step_is_tokenized_once(shared_project, monkeypatch, tmp_path):
    class Noting(Stream):
        def tokenize(self, tasks):
            with (tmp_path / "tasks").open("a") as file:
                file.writelines(f"{task}\n" for task in tasks["id"].to_pylist())
            yield from super().tokenize(tasks)

    monkeypatch.setattr(stream_module, "MAX_STEPS_PER_TASK", 3)
    stream = Noting.of(shared_project().stage("synonyms"), 0, 12, workers=1)
    assert len(list(stream.read(*stream.iterators()))) == 12
    assert sorted((tmp_path / "tasks").read_text().split()) == ["0", "1", "2", "3"]


def test_one_task_makes_the_blocks_that_workers_read(shared_project):
    stream = Stream.of(shared_project().stage("synonyms"), 0, 4, workers=1)
    [iterator] = stream.iterators()
    list(stream.read(iterator))
    assert "ReadRange->MapBatches(Stream.tokenize)->StreamingRepartition" in iterator.stats()


@pytest.mark.parametrize("replay", [0, 0.5])
def test_an_epoch_of_long_documents_reads_few_row_groups_twice(shared_project, replay):
    stage = shared_project().stage("consolidate")
    stage = stage.with_settings(batch_size=512, max_length=512, replay=replay, steps=None, epochs=1)
    groups, objective = 200, stage.objective
    examples = groups * ROW_GROUP - 1000
    steps, order = objective.total_steps(examples), Order(examples, ROW_GROUP, seed=0)
    starts = [*range(0, steps, Stream.of(stage, 0, steps, workers=8).steps_per_task), steps]
    places = [objective.draw_at(step, 3).batch_index * 512 for step in starts]
    read = sum(len(np.unique(order.rows(*part) // ROW_GROUP)) for part in pairwise(places))
    assert groups <= read < 1.15 * groups
