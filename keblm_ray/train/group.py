"""One stage on its own Ray Train worker group."""

import os
import uuid
from dataclasses import dataclass

import ray
import ray.train
import ray.train.torch
import torch
from ray.data import DataIterator
from ray.train import RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer

from keblm_ray.data.batches import held_out_batches
from keblm_ray.data.stream import Stream
from keblm_ray.errors import InputError, StageError
from keblm_ray.stage import Stage
from keblm_ray.train.checkpoint import first_step
from keblm_ray.train.resources import Group


@dataclass(frozen=True)
class _Worker:
    stream: Stream
    shards: list[DataIterator]
    held_out: ray.ObjectRef
    group: Group

    def run(self) -> None:
        device = ray.train.torch.get_device() if self.group.use_gpu else torch.device("cpu")
        # Left alone, DeepSpeed takes any GPU that it sees, and numbers it by the local rank.
        os.environ.update(DS_ACCELERATOR=device.type, LOCAL_RANK=str(device.index or 0))
        # Imported only now: DeepSpeed reads those once, and only workers need transformers.
        from keblm_ray.train.loop import train

        torch.set_num_threads(self.group.threads)
        rank, stream = ray.train.get_context().get_world_rank(), self.stream
        held_out = ray.get(self.held_out) if rank == 0 else {}
        train(ray.get(stream.stage), stream.stop, stream.read(self.shards[rank]), held_out, device)


def run_group(stage: Stage, steps: int, group: Group) -> None:
    """Returns when the stage's result is stored. Groups run at once from several threads."""
    stream = Stream.of(stage, first_step(stage.checkpoint_file), steps, group.workers)
    # Not a second dataset: one that is read only now and then can stall the first.
    held_out = ray.remote(held_out_batches).remote(stream.stage)
    scratch = stage.folder / "ray"
    trainer = TorchTrainer(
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


def _cause(error: TrainingFailedError) -> str:
    """Our own message if a worker raised one, since the others may only have lost their peer."""
    failures = list(getattr(error, "worker_failures", {}).values()) or [error]
    for failure in failures:
        if isinstance(failure, StageError | InputError):
            return str(failure)
    last_line = str(failures[0]).strip().rpartition("\n")[2]
    return f"{type(failures[0]).__name__}: {last_line}"
