"""Ray Data's part: tasks make a stage's batches ahead of time, and each worker gets its own."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data import DataIterator, Dataset, ExecutionOptions, ExecutionResources
from ray.train import DataConfig

from keblm_ray.data.batches import Part, make_steps
from keblm_ray.model.batch import Batch, offsets_of
from keblm_ray.stage import Stage

EXAMPLES_PER_TASK = 4096
BYTES_AHEAD_PER_WORKER = 128 << 20
ARRAYS = {"ids": np.int32, "lengths": np.int32, "rows": np.int32, "labels": np.int64}


@dataclass(frozen=True)
class Stream:
    """Steps `start` up to `stop` of a stage, as one dataset whose rows are `Part`s.

    A task makes a run of steps, and lists all of worker 0's parts, then all of worker 1's, and so
    on. The result is cut into one block for each worker, and Ray deals equal blocks in turn.
    """

    stage: Stage
    start: int
    stop: int
    workers: int

    @property
    def accumulation(self) -> int:
        return self.stage.objective.accumulation(self.workers)

    @property
    def steps_per_task(self) -> int:
        wanted = EXAMPLES_PER_TASK // self.stage.objective.batch_size
        return max(1, min(wanted, self.stop - self.start))

    def dataset(self) -> Dataset:
        tasks = max(1, -((self.start - self.stop) // self.steps_per_task))
        dataset = ray.data.range(tasks, override_num_blocks=tasks)
        dataset = dataset.map_batches(self.tokenize, batch_size=None, batch_format="pyarrow")
        return dataset.repartition(
            target_num_rows_per_block=self.steps_per_task * self.accumulation, strict=True
        )

    def tokenize(self, tasks: pa.Table) -> Iterator[pa.Table]:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A task has asked for one CPU.
        for task in tasks["id"].to_pylist():
            # The last task runs past `stop`, which keeps all blocks the same size.
            start = self.start + task * self.steps_per_task
            steps = make_steps(self.stage, start, start + self.steps_per_task)
            parts = [step.split(self.workers * self.accumulation) for step in steps]
            by_worker = (
                step[rank :: self.workers] for rank in range(self.workers) for step in parts
            )
            yield _to_table([part for own in by_worker for part in own])

    def read(self, shard: DataIterator) -> Iterator[list[Part]]:
        """In a worker: its parts of each step."""
        blocks = shard.iter_batches(batch_size=None, batch_format="pyarrow")
        parts = (part for block in blocks for part in _from_table(block))
        for number in range(self.start, self.stop):
            own = [next(parts) for _ in range(self.accumulation)]
            if any(part.step != number for part in own):
                raise RuntimeError(f"Ray Data delivered step {own[0].step} in place of {number}.")
            yield own


class DealInTurn(DataConfig):
    """Gives block i to worker i mod n. Ray's default holds blocks back to even out the last rows."""

    def configure(
        self, datasets: dict[str, Dataset], world_size: int, *args: Any, **kwargs: Any
    ) -> list[dict[str, DataIterator]]:
        [(name, dataset)] = datasets.items()
        dataset.context.execution_options = ExecutionOptions(
            preserve_order=True,
            resource_limits=ExecutionResources.for_limits(
                object_store_memory=BYTES_AHEAD_PER_WORKER * world_size
            ),
        )
        return [{name: shard} for shard in dataset.streaming_split(world_size)]


def _to_table(parts: list[Part]) -> pa.Table:
    columns = {
        "step": pa.array([part.step for part in parts]),
        "examples": pa.array([part.examples for part in parts]),
        "share": pa.array([part.share for part in parts]),
        "teacher": pa.array([part.teacher for part in parts], pa.int64()),
    }
    for name, dtype in ARRAYS.items():
        arrays = [getattr(part.batch, name) for part in parts]
        offsets = offsets_of(np.array([len(array) for array in arrays]))
        columns[name] = pa.LargeListArray.from_arrays(offsets, np.concatenate(arrays, dtype=dtype))
    return pa.table(columns)


def _from_table(table: pa.Table) -> Iterator[Part]:
    for row, fields in enumerate(table.drop_columns(list(ARRAYS)).to_pylist()):
        batch = Batch(**{name: table[name][row].values.to_numpy() for name in ARRAYS})
        yield Part(batch=batch, **fields)
