"""The part of this machine that we were given. Left alone, Ray would take all of it."""

import logging
import os
import shutil
from dataclasses import dataclass
from typing import Self

from keblm_ray.cluster import ray_internals
from keblm_ray.model.device import NVIDIA_DRIVER, why_no_gpu

log = logging.getLogger(__name__)

SHARE_FOR_OBJECTS = 0.3
"""Of the memory, as in Ray."""


@dataclass(frozen=True)
class Allotment:
    cpus: int
    memory: int | None
    """Bytes, or None where Ray finds the limit itself, as it does in a container."""
    gpus: int | None
    """None for those that `CUDA_VISIBLE_DEVICES` shows."""

    @classmethod
    def here(cls) -> Self:
        """Slurm states a job's share in variables, and not every site also enforces it."""
        cpus = ray_internals.cpus_here()
        if hasattr(os, "sched_getaffinity"):  # macOS lacks it.
            cpus = min(cpus, len(os.sched_getaffinity(0)))
        if "SLURM_JOB_ID" not in os.environ:
            return cls(cpus, None, _usable_gpus())
        given = _number("SLURM_CPUS_ON_NODE") or cpus
        megabytes = _number("SLURM_MEM_PER_NODE") or _number("SLURM_MEM_PER_CPU") * given
        gpus = None if "CUDA_VISIBLE_DEVICES" in os.environ else _number("SLURM_GPUS_ON_NODE")
        if gpus != 0 and _usable_gpus() == 0:
            gpus = 0
        elif gpus == 0 and NVIDIA_DRIVER.exists():
            log.warning("Slurm gave this job no GPU. If some are yours, set CUDA_VISIBLE_DEVICES.")
        return cls(min(cpus, given), megabytes << 20 or None, gpus)

    def as_ray_options(self) -> dict[str, int | None]:
        # One CPU is kept for Ray Data, so a single core must count as two.
        options = {"num_cpus": max(2, self.cpus), "num_gpus": self.gpus}
        if self.memory:
            shared = shutil.disk_usage("/dev/shm").free  # Ray refuses a larger object store.
            objects = int(min(SHARE_FOR_OBJECTS * self.memory, max(0.9 * shared, 2**30)))
            options |= {"object_store_memory": objects, "_memory": self.memory - objects}
        return options


def _usable_gpus() -> int | None:
    """Ray would count any GPU, and a stage would then train on one thread of the CPU."""
    if reason := why_no_gpu():
        log.warning(f"Only the CPU is used, since {reason}.")
        return 0
    return None


def _number(variable: str) -> int:
    return int(os.environ.get(variable, 0))
