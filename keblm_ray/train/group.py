"""One stage on its own Ray Train worker group."""

import os
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import ray
import ray.train
import ray.train.torch
import torch
from ray.data import DataIterator
from ray.train import RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks import DatasetsCallback
from ray.train.v2.api.callback import RayTrainCallback

from keblm_ray.data.batches import held_out_batches
from keblm_ray.data.stream import Stream
from keblm_ray.errors import InputError, StageError
from keblm_ray.stage import Stage
from keblm_ray.startup import collect_garbage_rarely
from keblm_ray.train.checkpoint import first_step
from keblm_ray.train.resources import Group

Item = TypeVar("Item")


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[RayTrainCallback]:
        """Ray 2.61 starts a process to hand out a group's datasets, even if it was given none."""
        callbacks = super()._create_default_callbacks()
        return [each for each in callbacks if not isinstance(each, DatasetsCallback)]


@dataclass(frozen=True)
class _Worker:
    stream: Stream
    shards: list[DataIterator]
    held_out: ray.ObjectRef
    group: Group

    def run(self) -> None:
        collect_garbage_rarely()
        rank, stream = ray.train.get_context().get_world_rank(), self.stream
        data = _started(stream.read(self.shards[rank]))
        device = ray.train.torch.get_device() if self.group.use_gpu else torch.device("cpu")
        # Left alone, DeepSpeed takes any GPU that it sees, and numbers it by the local rank.
        os.environ.update(DS_ACCELERATOR=device.type, LOCAL_RANK=str(device.index or 0))
        # Imported only now: DeepSpeed reads those once, and only workers need transformers.
        from keblm_ray.train.loop import train

        torch.set_num_threads(self.group.threads)
        held_out = ray.get(self.held_out) if rank == 0 else {}
        train(ray.get(stream.stage), stream.stop, data, held_out, device)


def run_group(stage: Stage, steps: int, group: Group) -> None:
    """Returns when the stage's result is stored. Groups run at once from several threads."""
    stream = Stream.of(stage, first_step(stage.checkpoint_file), steps, group.workers)
    # Not a second dataset: one that is read only now and then can stall the first.
    held_out = ray.remote(held_out_batches).remote(stream.stage)
    scratch = stage.folder / "ray"
    trainer = _Trainer(
        _Worker(stream, stream.shards(), held_out, group).run,
        scaling_config=ScalingConfig(
            num_workers=group.workers, use_gpu=group.use_gpu, resources_per_worker=group.per_worker
        ),
        # A new name each time: we resume from our own checkpoint, not from Ray Train's state.
        run_config=RunConfig(
            name=f"{stage.name}-{uuid.uuid4().hex[:8]}",
            storage_path=scratch.path,
            storage_filesystem=scratch.filesystem,
        ),
    )
    try:
        trainer.fit()
    except TrainingFailedError as error:
        raise StageError(_cause(error)) from error
    finally:
        scratch.delete()


def _started(items: Iterator[Item]) -> Iterator[Item]:
    """Asks for the first item now, so that Ray Data starts up while the model loads."""
    first = ThreadPoolExecutor(1).submit(next, items)

    def all_items() -> Iterator[Item]:
        yield first.result()
        yield from items

    return all_items()


def _cause(error: TrainingFailedError) -> str:
    """Our own message if a worker raised one, since the others may only have lost their peer."""
    failures = list(getattr(error, "worker_failures", {}).values()) or [error]
    for failure in failures:
        if isinstance(failure, StageError | InputError):
            return str(failure)
    last_line = str(failures[0]).strip().rpartition("\n")[2]
    return f"{type(failures[0]).__name__}: {last_line}"
