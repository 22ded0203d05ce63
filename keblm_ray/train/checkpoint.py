"""Stores the checkpoint of a stage or of a fine-tuning trial, as one safetensors file.

A record in its header says how far training has come, and its tensors are `TrainStep.state`. The
schedule, the position in the data and the random state all follow from the step's number.
"""

import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import safetensors.torch
import torch
from torch import Tensor

from keblm_ray.errors import DamageError
from keblm_ray.runs.migrate import upgrade_checkpoint
from keblm_ray.runs.stage import Progress
from keblm_ray.store import Location, Record, thread_pool
from keblm_ray.store.record import safetensors_metadata

ProgressT = TypeVar("ProgressT", bound=Record)


@dataclass(frozen=True)
class Checkpoint(Generic[ProgressT]):
    progress: ProgressT
    tensors: dict[str, Tensor]

    @classmethod
    def snapshot(cls, progress: ProgressT, state: Iterable[tuple[str, Tensor]]) -> Self:
        """Copies each tensor to the host as it comes, so that a GPU needs no room for them all."""
        return cls(progress, {key: tensor.detach().to("cpu", copy=True) for key, tensor in state})

    def write(self, file: Location) -> None:
        header = {"progress": self.progress.model_dump_json(), "checksum": _checksum(self.tensors)}
        file.write_bytes(safetensors.torch.save(self.tensors, header))

    @classmethod
    def find(cls, file: Location, kind: type[ProgressT]) -> Self | None:
        if not file.exists():
            return None
        try:
            tensors = safetensors.torch.load(file.read_bytes())
        except safetensors.SafetensorError:
            raise _damaged(file) from None
        tensors, header = upgrade_checkpoint(tensors, _header(file))
        if header.get("checksum") not in (None, _checksum(tensors)):
            raise _damaged(file)
        return cls(kind.parse(header.get("progress", ""), file), tensors)


def checkpoint_progress(file: Location) -> Progress:
    """Returns where a stage with this checkpoint file, or without it, goes on. Reads no tensor."""
    if not file.exists():
        return Progress(started=0)
    return Progress.parse(_header(file).get("progress", ""), file)


class BackgroundWriter:
    """Writes one checkpoint at a time while training goes on.

    Each replaces the last, so one failure costs nothing. After it, the next is written at once, and
    raises if it fails too.
    """

    def __enter__(self) -> Self:
        self._thread = thread_pool(1)
        self._writing: Future[None] | None = None
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        self._thread.shutdown()
        if (failure := self.wait()) and kind is None:
            raise failure

    def start(self, write: Callable[[], None]) -> None:
        if self.wait():
            write()
        else:
            self._writing = self._thread.submit(write)

    def wait(self) -> BaseException | None:
        """Waits for the last write, and returns its failure without raising it."""
        writing, self._writing = self._writing, None
        return writing.exception() if writing else None


def _header(file: Location) -> dict[str, str]:
    try:
        return safetensors_metadata(file)
    except (ValueError, KeyError):
        raise _damaged(file) from None


def _checksum(tensors: dict[str, Tensor]) -> str:
    """Returns a CRC, which is several times as fast as a digest."""
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def _damaged(file: Location) -> DamageError:
    return DamageError(file, "Delete it to start that training again.")
