"""How many workers a cluster can hold, and a queue for the groups that do not fit at once.

Ray would queue groups itself, but it waits for ever for one that can never fit, and it lets workers
take the last CPU, after which no batch is ever tokenized.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from keblm_ray.errors import InputError
from keblm_ray.stage import Stage

Device = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: int


@dataclass(frozen=True)
class Group:
    workers: int
    per_worker: dict[str, float]
    threads: int
    """Each worker's share of the cores. More threads than cores is several times slower."""

    @property
    def use_gpu(self) -> bool:
        return "GPU" in self.per_worker

    def __str__(self) -> str:
        [(kind, amount)] = self.per_worker.items()
        return f"{self.workers} × {amount:g} {kind}"


@dataclass(frozen=True)
class Capacity:
    """A worker takes one GPU, or else `cpus_per_worker` of all but one of a node's CPUs."""

    nodes: Sequence[Node]
    device: Device
    cpus_per_worker: float

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)

    @property
    def cpus(self) -> float:
        return sum(node.cpus for node in self.nodes)

    @property
    def use_gpu(self) -> bool:
        return self.gpus > 0 if self.device == "auto" else self.device == "cuda"

    @property
    def workers(self) -> int:
        """How many can run at once."""
        if self.use_gpu:
            return self.gpus
        spare = (max(0, node.cpus - 1) for node in self.nodes)
        return sum(math.floor(round(cpus / self.cpus_per_worker, 6)) for cpus in spare)

    def __str__(self) -> str:
        if self.use_gpu:
            return f"{self.gpus} GPU, so room for {self.workers} workers"
        kept = sum(min(1, node.cpus) for node in self.nodes)
        return (
            f"{self.cpus:g} CPU less {kept:g} for Ray Data, so room for {self.workers} workers "
            f"of {self.cpus_per_worker:g} CPU"
        )

    def groups(self, stages: Sequence[Stage]) -> dict[str, Group]:
        """A group for each of some stages that run at the same time."""
        asked = sum(stage.objective.workers or 0 for stage in stages)
        undecided = sum(stage.objective.workers is None for stage in stages)
        share = max(1, (self.gpus - asked) // max(1, undecided)) if self.use_gpu else 1
        workers = {
            stage.name: stage.objective.workers or _divisor(stage.objective.batch_size, share)
            for stage in stages
        }
        at_once = max(1, min(sum(workers.values()), self.workers))
        threads = max(1, int(min(self.cpus / at_once, max(node.cpus for node in self.nodes))))
        per_worker = {"GPU": 1.0} if self.use_gpu else {"CPU": self.cpus_per_worker}
        return {
            name: Group(count, per_worker, 1 if self.use_gpu else threads)
            for name, count in workers.items()
        }

    def check(self, name: str, group: Group) -> None:
        """Refuse a group that could not start even if it had the cluster to itself."""
        if self.cpus < 1:
            raise InputError(f"Ray Data needs 1 CPU, but the cluster has {self.cpus:g}.")
        if group.workers > self.workers:
            [(kind, amount)] = group.per_worker.items()
            other = "set device=cpu" if self.use_gpu else "cpus_per_worker"
            raise InputError(
                f"{name} can never start: it asks for {group} = {group.workers * amount:g} {kind}, "
                f"and there are {self}. Lower its workers, or {other}."
            )


class Queue:
    """Lets a group in when there is room for all of its workers."""

    def __init__(self, workers: int) -> None:
        self._free = workers
        self._changed = threading.Condition()

    @contextmanager
    def turn(self, workers: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._free >= workers)
            self._free -= workers
        try:
            yield
        finally:
            with self._changed:
                self._free += workers
                self._changed.notify_all()


def _divisor(number: int, most: int) -> int:
    return next(n for n in range(most, 0, -1) if number % n == 0)
