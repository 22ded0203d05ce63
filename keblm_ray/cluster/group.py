"""Trains one stage on a Ray Train worker group of its own."""

import os
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import gettempdir
from typing import Any, TypeVar

import ray
import ray.train
import ray.train.torch
import torch
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.data import DataIterator
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchConfig, TorchTrainer

from keblm_ray.cluster import ray_internals
from keblm_ray.cluster.capacity import WorkerGroup
from keblm_ray.cluster.connection import usable_cores
from keblm_ray.cluster.startup import collect_garbage_rarely
from keblm_ray.data.batches import held_out_batches
from keblm_ray.data.stream import Stream
from keblm_ray.errors import InputError, StageError
from keblm_ray.model.device import choose_device, has_usable_gpu
from keblm_ray.runs.stage import Stage
from keblm_ray.tasks.evaluator import Evaluator

Item = TypeVar("Item")


class WorkersUnavailableError(Exception):
    """Ray could not place the workers in time, so nothing was started."""


class WorkerLostError(Exception):
    """A worker died without raising an error. The message says why."""


class _Backend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        """Uses Gloo if a node declares GPUs that it lacks, as in `cluster/local.yaml`."""
        if not all(worker_group.execute(has_usable_gpu)):
            backend_config = replace(backend_config, backend="gloo")
        if backend_config.is_private:
            file = Path(gettempdir(), f"rendezvous-{uuid.uuid4().hex}")
            ray_internals.join_through_file(worker_group, backend_config, file)
        else:
            super().on_start(worker_group, backend_config)


@dataclass
class _Config(TorchConfig):
    is_private: bool = False
    backend_cls = _Backend


@dataclass(frozen=True)
class _Worker:
    """Holds what each worker of a group is sent, and runs."""

    stream: Stream
    iterators: list[DataIterator]
    held_out: ray.ObjectRef
    group: WorkerGroup
    tasks: ray.ObjectRef

    def run(self) -> None:
        collect_garbage_rarely()
        rank, stream = ray.train.get_context().get_world_rank(), self.stream
        data = _prefetch_first(stream.read(self.iterators[rank]))
        has_gpu = torch.distributed.get_backend() == "nccl"
        device = choose_device(str(ray.train.torch.get_device()) if has_gpu else "cpu")
        # Left alone, DeepSpeed takes any GPU that it sees, and numbers it by the local rank.
        os.environ.update(DS_ACCELERATOR=device.type, LOCAL_RANK=str(device.index or 0))
        # Imported only now: DeepSpeed reads those once, and only workers need transformers.
        from keblm_ray.train.loop import train

        # A private Ray declares two CPUs even on a machine with one.
        torch.set_num_threads(min(self.group.threads, usable_cores()))
        stage = ray.get(stream.stage)
        held_out = ray.get(self.held_out) if rank == 0 else {}
        tasks = ray.get(self.tasks) if rank == 0 else ()
        train(stage, stream.stop, data, held_out, device, tasks)


def run_group(
    stage: Stage,
    start: int,
    steps: int,
    group: WorkerGroup,
    is_private: bool,
    tasks: Sequence[Evaluator] = (),
    abort: ray_internals.AbortSignal | None = None,
) -> None:
    """Makes one attempt, from the checkpoint of step `start`. Several threads may call it."""
    stream = Stream.of(stage, start, steps, group.workers, group.use_gpu)
    # A second dataset that is read only now and then could stall the first, so this is a task.
    held_out = ray.remote(held_out_batches).remote(stream.stage)
    scaling = ScalingConfig(
        num_workers=group.workers,
        use_gpu=group.use_gpu,
        resources_per_worker=group.per_worker,
        placement_strategy="PACK",  # Gradients are exchanged faster within a node.
    )
    # Ray must neither resume nor retry, since the supervisor restarts from our own checkpoint.
    run = RunConfig(
        name=f"{stage.name}-{uuid.uuid4().hex[:8]}",
        # Ray stores nothing of ours, and its test of a store needs rights to the whole bucket.
        storage_path="/unused",
        storage_filesystem=PyFileSystem(FSSpecHandler(MemoryFileSystem())),
        failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
        callbacks=[abort.callback()] if abort else [],
    )
    iterators = stream.iterators()
    try:
        work = _Worker(stream, iterators, held_out, group, ray.put(tasks)).run
        config = _Config(backend="nccl" if group.use_gpu else "gloo", is_private=is_private)
        trainer = TorchTrainer(work, torch_config=config, scaling_config=scaling, run_config=run)
        ray_internals.drop_helper_processes(trainer, is_private)
        trainer.fit()
    except TrainingFailedError as error:
        raise _root_cause(error) from error
    finally:
        ray_internals.close_split(iterators)


def _prefetch_first(items: Iterator[Item]) -> Iterator[Item]:
    """Asks for the first item now, so that Ray Data starts up while the model loads."""
    first = ThreadPoolExecutor(1).submit(next, items)

    def all_items() -> Iterator[Item]:
        yield first.result()
        yield from items

    return all_items()


def _root_cause(error: TrainingFailedError) -> Exception:
    """Returns the failure that matters, since other workers may only have lost their peer."""
    failures = [*getattr(error, "worker_failures", {}).values()]
    failures += [getattr(error, "controller_failure", error)]
    for failure in failures:
        if isinstance(failure, StageError | InputError):
            return failure
    for failure in failures:
        if ray_internals.is_startup_timeout(failure):
            return WorkersUnavailableError()
        death = ray_internals.cause_of_death(failure)
        if isinstance(death, ray.exceptions.OutOfMemoryError):
            return WorkerLostError("a worker's node ran out of memory.")
        if death:
            return WorkerLostError("a worker or its node died.")
    return failures[0]
