"""A checkpoint is one safetensors file, of a stage or of a fine-tuning's trial.

A record in its header says how far training has come. Its tensors are the weights that train, by
their names, and what is kept for each as `KIND/NAME`, such as Adam's `exp_avg`. The schedule, the
position in the data and the random state all follow from the step's number.
"""

import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import safetensors.torch
import torch
from torch import Tensor

from keblm_ray.errors import DamageError
from keblm_ray.model.parameters import copy_weights
from keblm_ray.runs.stage import Progress
from keblm_ray.store import Location, Record
from keblm_ray.store.checksums import safetensors_metadata

Standing = TypeVar("Standing", bound=Record)


@dataclass(frozen=True)
class Checkpoint(Generic[Standing]):
    progress: Standing
    tensors: dict[str, Tensor]

    def write(self, file: Location) -> None:
        self.snapshot(file)()

    def snapshot(self, file: Location) -> Callable[[], None]:
        """Copies the tensors now. What it returns writes them, while training may go on."""
        tensors, progress = copy_weights(self.tensors), self.progress.model_dump_json()

        def write() -> None:
            metadata = {"progress": progress, "checksum": _checksum(tensors)}
            file.write_bytes(safetensors.torch.save(tensors, metadata))

        return write

    @classmethod
    def find(cls, file: Location, kind: type[Standing]) -> "Checkpoint[Standing] | None":
        if not file.exists():
            return None
        try:
            tensors = safetensors.torch.load(file.read_bytes())
        except safetensors.SafetensorError:
            raise _damaged(file) from None
        if "history" not in tensors:
            if _metadata(file).get("checksum") not in (None, _checksum(tensors)):
                raise _damaged(file)
            return cls(_progress(file, kind), tensors)
        # In format 1, a trial had its record in a tensor, `NAME/now` and `NAME/KIND`.
        progress = kind.parse(tensors.pop("history").numpy().tobytes(), file)
        turned = {"/".join(key.split("/")[::-1]): tensor for key, tensor in tensors.items()}
        return cls(progress, {key.removeprefix("now/"): tensor for key, tensor in turned.items()})


class Background:
    """Stores one thing at a time, each of which replaces the last."""

    def __enter__(self) -> Self:
        self._thread = ThreadPoolExecutor(1)
        self._storing: Future[None] | None = None
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        self._thread.shutdown()
        if (failure := self.wait()) and kind is None:
            raise failure

    def start(self, *stores: Callable[[], None]) -> None:
        """After a failure it stores at once, and raises if that fails too."""

        def store_all() -> None:
            for store in stores:
                store()

        if self.wait():
            store_all()
        else:
            self._storing = self._thread.submit(store_all)

    def wait(self) -> BaseException | None:
        storing, self._storing = self._storing, None
        return storing.exception() if storing else None


def checkpoint_progress(file: Location) -> Progress:
    """Where a stage with this checkpoint file, or none, goes on. It reads no tensor."""
    return _progress(file, Progress) if file.exists() else Progress(started=0)


def _progress(file: Location, kind: type[Standing]) -> Standing:
    return kind.parse(_metadata(file).get("progress", ""), file)


def _metadata(file: Location) -> dict[str, str]:
    try:
        return safetensors_metadata(file)
    except (ValueError, KeyError):
        raise _damaged(file) from None


def _checksum(tensors: dict[str, Tensor]) -> str:
    """A CRC, which is several times as fast as a digest."""
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def _damaged(file: Location) -> DamageError:
    return DamageError(file, "Delete it to start that training again.")
