"""A checkpoint is one safetensors file: the weights that train, Adam's moments and the progress.

The schedule, the position in the data and the random state all follow from the step's number.
"""

import json
from dataclasses import dataclass

import safetensors.torch
from torch import Tensor

from keblm_ray.errors import InputError
from keblm_ray.stage import Progress
from keblm_ray.storage import Location


@dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    tensors: dict[str, Tensor]
    """Weights by name, and moments as `exp_avg/NAME` and `exp_avg_sq/NAME`."""

    def write(self, file: Location) -> None:
        tensors = {name: tensor.detach().cpu().clone() for name, tensor in self.tensors.items()}
        metadata = {"progress": self.progress.model_dump_json()}
        file.write_bytes(safetensors.torch.save(tensors, metadata))

    @classmethod
    def read(cls, file: Location) -> "Checkpoint":
        return cls(checkpoint_progress(file), safetensors.torch.load(file.read_bytes()))


def checkpoint_progress(file: Location) -> Progress:
    """Where a stage with this checkpoint file, or none, goes on.

    Reads only the header: its length in eight bytes, then that much JSON.
    """
    if not file.exists():
        return Progress(started=0)
    with file.filesystem.open_input_file(file.path) as stream:
        header = stream.read(min(int.from_bytes(stream.read(8), "little"), stream.size()))
    try:
        return Progress.parse(json.loads(header)["__metadata__"]["progress"], file)
    except (ValueError, KeyError):
        raise InputError(f"{file} is damaged. Delete it to start that stage again.") from None
