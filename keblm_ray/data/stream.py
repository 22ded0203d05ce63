"""Makes a stage's batches ahead of time in Ray Data's tasks, and gives each worker its part."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import ray.data

from keblm_ray.model.batch import Batch, MicroBatch, WorkerBatches, offsets_of
from keblm_ray.runs.examples import ROW_GROUP

if TYPE_CHECKING:
    from keblm_ray.runs.stage import Stage

TOKENS_PER_TASK = 4_000_000
"""A task has at least this size if all texts have `max_length`. Ray Data spends 0.1 s on any."""
FEWEST_ROW_GROUPS = 8
"""A task reads whole row groups, and shares its first and last with its neighbours."""
MAX_STEPS_PER_TASK = 256
BYTES_AHEAD_PER_WORKER = 128 << 20
NUMBERS = ("step", "examples", "share", "teacher")
ARRAYS = {
    **dict.fromkeys(["ids", "lengths", "rows"], np.int32),
    **{"labels": np.int64, "segments": np.int8, "kinds": np.int8, "weights": np.float64},
}


@dataclass(frozen=True)
class Stream:
    """Streams steps `start` up to `stop` of a stage, as one dataset whose rows are workers' parts.

    A task makes a run of steps, and lists all that is worker 0's, then all of worker 1's, and so
    on. The result is cut into one block for each worker, and Ray deals equal blocks in turn.
    """

    stage: ray.ObjectRef
    """The stage goes by reference, so that Ray's coordinator need not import torch to unpickle."""
    start: int
    stop: int
    workers: int
    steps_per_task: int
    tasks_at_once: int

    @classmethod
    def of(
        cls, stage: "Stage", start: int, stop: int, workers: int, use_gpu: bool = False
    ) -> "Stream":
        objective = stage.objective
        most = math.ceil(TOKENS_PER_TASK / (objective.batch_size * objective.max_length))
        own = objective.draw_at(MAX_STEPS_PER_TASK, max(1, len(stage.adapters))).batch_index
        examples_a_step = objective.examples_per_step * max(own, 1) / MAX_STEPS_PER_TASK
        most = max(most, math.ceil(FEWEST_ROW_GROUPS * ROW_GROUP / examples_a_step))
        tasks = math.ceil((stop - start) / min(most, MAX_STEPS_PER_TASK))
        steps_per_task = math.ceil((stop - start) / tasks)
        at_once = objective.tasks_for(workers, use_gpu)
        return cls(ray.put(stage), start, stop, workers, steps_per_task, at_once)

    def iterators(self) -> list[ray.data.DataIterator]:
        """Starts the dataset, and returns an iterator for each worker to `read`."""
        tasks = len(range(self.start, self.stop, self.steps_per_task))
        # Ray fuses these three into one task, unless one is strict or has a limit of its own.
        # Apart, the first step would wait while each ran as far ahead as it may.
        dataset = (
            ray.data.range(tasks, override_num_blocks=tasks)
            .map_batches(self.tokenize, batch_size=None, batch_format="pyarrow")
            .repartition(target_num_rows_per_block=self.steps_per_task, strict=False)
        )
        limits = ray.data.ExecutionResources.for_limits(
            cpu=self.tasks_at_once, object_store_memory=BYTES_AHEAD_PER_WORKER * self.workers
        )
        options = ray.data.ExecutionOptions(preserve_order=True, resource_limits=limits)
        dataset.context.execution_options, dataset.context.enable_progress_bars = options, False
        # Not `equal=True`, which Ray Train's own split uses: it deals the last blocks out of turn.
        return dataset.streaming_split(self.workers)

    def tokenize(self, tasks: pa.Table) -> Iterator[pa.Table]:
        """Runs in a Ray Data task, and yields the workers' parts of a run of steps."""
        from keblm_ray.data.batches import make_steps

        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A task has asked for one CPU.
        stage = ray.get(self.stage)
        for task in tasks["id"].to_pylist():
            # The last task may run past `stop`, which keeps all blocks the same size.
            start = self.start + task * self.steps_per_task
            steps = make_steps(stage, start, start + self.steps_per_task)
            split = [step.split(self.workers) for step in steps]
            yield _to_table([parts[rank] for rank in range(self.workers) for parts in split])

    def read(self, iterator: ray.data.DataIterator) -> WorkerBatches:
        """Runs in a worker, and yields its part of each step."""
        # Without `iter`, each loop over the blocks would run the whole dataset anew.
        blocks = iter(iterator.iter_batches(batch_size=None, batch_format="pyarrow"))
        micro_batches = (micro for block in blocks for micro in _from_table(block))
        for number in range(self.start, self.stop):
            part = next(micro_batches)
            if part.step != number:
                raise RuntimeError(f"Ray Data delivered step {part.step} in place of {number}.")
            yield part
        for _ in blocks:  # Ray Data gives up its share of the cluster only at the end.
            pass


def _to_table(micro_batches: list[MicroBatch]) -> pa.Table:
    columns = {name: pa.array([vars(micro)[name] for micro in micro_batches]) for name in NUMBERS}
    columns["teacher"] = columns["teacher"].cast(pa.int64())  # Also where all are None.
    for name, dtype in ARRAYS.items():
        arrays = [getattr(micro.batch, name) for micro in micro_batches]
        if arrays[0] is None:
            continue
        offsets = offsets_of(np.array([len(array) for array in arrays]))
        columns[name] = pa.LargeListArray.from_arrays(offsets, np.concatenate(arrays, dtype=dtype))
    return pa.table(columns)


def _from_table(table: pa.Table) -> Iterator[MicroBatch]:
    arrays = [name for name in ARRAYS if name in table.column_names]
    for row, fields in enumerate(table.drop_columns(arrays).to_pylist()):
        batch = Batch(**{name: table[name][row].values.to_numpy() for name in arrays})
        yield MicroBatch(batch=batch, **fields)
