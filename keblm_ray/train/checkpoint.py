"""A checkpoint is one safetensors file, of a stage or of a fine-tuning's trial.

A record in its header says how far training has come. Its tensors are the weights that train, by
their names, and what is kept for each as `KIND/NAME`, such as Adam's `exp_avg`. The schedule, the
position in the data and the random state all follow from the step's number.
"""

import json
from dataclasses import dataclass
from typing import Generic, TypeVar

import safetensors.torch
from torch import Tensor

from keblm_ray.errors import InputError
from keblm_ray.model.parameters import copy_weights
from keblm_ray.runs.stage import Progress
from keblm_ray.store import Location, Record

Standing = TypeVar("Standing", bound=Record)


@dataclass(frozen=True)
class Checkpoint(Generic[Standing]):
    progress: Standing
    tensors: dict[str, Tensor]

    def write(self, file: Location) -> None:
        metadata = {"progress": self.progress.model_dump_json()}
        file.write_bytes(safetensors.torch.save(copy_weights(self.tensors), metadata))

    @classmethod
    def find(cls, file: Location, kind: type[Standing]) -> "Checkpoint[Standing] | None":
        if not file.exists():
            return None
        try:
            tensors = safetensors.torch.load(file.read_bytes())
        except safetensors.SafetensorError:
            raise _damaged(file) from None
        if "history" not in tensors:
            return cls(_read_header(file, kind), tensors)
        # In format 1, a trial had its record in a tensor, `NAME/now` and `NAME/KIND`.
        progress = kind.parse(tensors.pop("history").numpy().tobytes(), file)
        turned = {"/".join(key.split("/")[::-1]): tensor for key, tensor in tensors.items()}
        return cls(progress, {key.removeprefix("now/"): tensor for key, tensor in turned.items()})


def checkpoint_progress(file: Location) -> Progress:
    """Where a stage with this checkpoint file, or none, goes on. It reads no tensor."""
    return _read_header(file, Progress) if file.exists() else Progress(started=0)


def _read_header(file: Location, kind: type[Standing]) -> Standing:
    """The file starts with the header's length in eight bytes, and then that much JSON."""
    with file.open() as stream:
        header = stream.read(min(int.from_bytes(stream.read(8), "little"), file.stamp()[0]))
    try:
        return kind.parse(json.loads(header)["__metadata__"]["progress"], file)
    except (ValueError, KeyError):
        raise _damaged(file) from None


def _damaged(file: Location) -> InputError:
    return InputError(f"{file} is damaged. Delete it to start that training again.")
