"""Decides how many workers a cluster holds, how many a stage gets, and which group starts next.

Ray would queue groups itself, but it waits for ever for a group that can never fit. It lets workers
take the last CPU, after which no batch is tokenized, and its elastic groups may have sizes that do
not divide the batch. So we do the arithmetic here, and nothing here talks to Ray.
"""

import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, Self

from keblm_ray.cluster.cost import Work
from keblm_ray.cluster.nodes import Node
from keblm_ray.errors import InputError
from keblm_ray.runs.stage import Stage

Device = Literal["auto", "cpu", "cuda"]
SLOWDOWN_OF_SMALL_STAGES = 2
"""A small stage also has to start, and its steps may be too small to keep a GPU busy."""
SECONDS_FOR_MORE_NODES = 30
"""A stage starts with less than its share once no node has arrived for this long."""
SECONDS_TO_SEE_A_RELEASE = 5
"""For this long, Ray may still count the GPUs of a group that has ended as used."""


@dataclass(frozen=True)
class WorkerGroup:
    """Holds the size and the resources of one stage's Ray Train group."""

    workers: int
    per_worker: dict[str, float]
    threads: int
    """A worker gets this share of the cores. More threads than cores is several times slower."""

    @property
    def use_gpu(self) -> bool:
        return "GPU" in self.per_worker

    @property
    def units(self) -> int:
        """Counts the group's GPUs, or else its threads."""
        return self.workers * self.threads

    def __str__(self) -> str:
        [(kind, amount)] = self.per_worker.items()
        return f"{self.workers} × {amount:g} {kind}"


@dataclass(frozen=True)
class Capacity:
    """Measures the room for workers on some nodes.

    A worker takes one GPU, or else `cpus_per_worker` of all but one of a node's CPUs.
    """

    nodes: Sequence[Node]
    device: Device
    cpus_per_worker: float
    autoscales: bool = False
    """If this is true, `nodes` are those of the cluster at its largest."""

    @classmethod
    def of_gpus(cls, gpus: int) -> Self:
        """Returns the capacity of an imagined machine, for a projection."""
        return cls([Node(cpus=8 * gpus, gpus=gpus)], "cuda", cpus_per_worker=1)

    @property
    def verb(self) -> str:
        """Gives the words for a message that says "the cluster has 4 GPU"."""
        return "can grow to" if self.autoscales else "has"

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
    def per_worker(self) -> dict[str, float]:
        return {"GPU": 1.0} if self.use_gpu else {"CPU": self.cpus_per_worker}

    @property
    def workers(self) -> int:
        """Counts the workers that can run at once."""
        if self.use_gpu:
            return self.gpus
        spare = (max(0, node.cpus - 1) for node in self.nodes)
        return sum(math.floor(round(cpus / self.cpus_per_worker, 6)) for cpus in spare)

    def on_nodes(self, nodes: Sequence[Node]) -> "Capacity":
        """Returns their room for the same kind of worker, whether or not they have GPUs."""
        return replace(self, nodes=nodes, device="cuda" if self.use_gpu else "cpu")

    def __str__(self) -> str:
        if self.use_gpu:
            return f"{self.gpus} GPU, so room for {self.workers} workers"
        kept = sum(min(1, node.cpus) for node in self.nodes)
        return (
            f"{self.cpus:g} CPU less {kept:g} for Ray Data, so room for {self.workers} workers "
            f"of {self.cpus_per_worker:g} CPU"
        )

    def groups(self, stages: Sequence[Stage], work: Mapping[str, Work]) -> dict[str, WorkerGroup]:
        """Returns a group for each of some stages that run at once, sized by their FLOPs."""
        if not self.use_gpu:  # More workers on the same cores gain nothing, unless asked for.
            asked = {stage.name for stage in stages if stage.objective.workers}
            work = {name: work[name] for name in work.keys() & asked}
        workers = _divide_slots(self.workers, stages, work)
        if self.use_gpu:
            workers = _queue_small_stages(self.workers, stages, work, workers)
        at_once = max(1, min(sum(workers.values()), self.workers))
        threads = max(1, int(min(self.cpus / at_once, max(node.cpus for node in self.nodes))))
        return {
            name: WorkerGroup(count, self.per_worker, 1 if self.use_gpu else threads)
            for name, count in workers.items()
        }

    def total_seconds(self, stages: Sequence[tuple[int, float]]) -> float:
        """Returns the seconds of a whole run, given each stage's workers and seconds.

        An adapter starts as soon as it has room, larger groups first, and the last stage after all.
        """
        free_at = [0.0] * self.workers
        for workers, seconds in sorted(stages[:-1], key=lambda stage: -stage[0]):
            free_at.sort()
            free_at[:workers] = [free_at[workers - 1] + seconds] * workers
        return max(free_at) + stages[-1][1] if stages else 0

    def concurrent_seconds(self, stages: Sequence[tuple[WorkerGroup, float]]) -> list[float]:
        """Returns the seconds of stages that run at once, given what each would take alone.

        Threads that outnumber the cores share them evenly, so a stage speeds up as the others end.
        """
        if self.use_gpu:
            return [seconds for _, seconds in stages]
        taken, clock, worked = {}, 0.0, 0.0
        for alone in sorted(seconds for _, seconds in stages):
            running = [group for group, seconds in stages if seconds >= alone]
            threads = min(sum(group.units for group in running), self.workers * running[0].threads)
            clock += (alone - worked) * max(1, threads / self.cpus)
            taken[alone], worked = clock, alone
        return [taken[seconds] for _, seconds in stages]

    def check(self, name: str, workers: int) -> None:
        """Refuses a group that could not start even if it had the cluster to itself."""
        if self.cpus < 1:
            raise InputError(f"Ray Data needs 1 CPU, but the cluster {self.verb} {self.cpus:g}.")
        if workers > self.workers:
            [(kind, amount)] = self.per_worker.items()
            other = "set device=cpu" if self.use_gpu else "cpus_per_worker"
            raise InputError(
                f"{name} can never start: it asks for {workers} × {amount:g} {kind} = "
                f"{workers * amount:g} {kind}, and the cluster {self.verb} {self}. "
                f"Lower its workers, or {other}."
            )


def _divide_slots(slots: int, stages: Sequence[Stage], work: Mapping[str, Work]) -> dict[str, int]:
    """Gives the stage that would end last its next number of workers, for as long as that fits.

    A count must divide the batch, so slots may be left over. No other split would end sooner.
    """
    workers = {stage.name: stage.objective.fewest_workers for stage in stages}
    undecided = [stage for stage in stages if stage.name in work]
    while undecided:
        last = max(undecided, key=lambda stage: work[stage.name].flop / workers[stage.name])
        current, free = workers[last.name], slots - sum(workers.values())
        more = [n for n in last.objective.worker_counts(last.objective.batch_size) if n > current]
        if not more:
            undecided = [stage for stage in undecided if stage is not last]
        elif more[0] > current + free:
            break
        else:
            workers[last.name] = more[0]
    return workers


def _queue_small_stages(
    slots: int, stages: Sequence[Stage], work: Mapping[str, Work], at_once: dict[str, int]
) -> dict[str, int]:
    """Gives the largest stage all GPUs but one, if the other stages can take turns on that one."""
    if len(stages) < 3 or slots < 2 or any(stage.name not in work for stage in stages):
        return at_once
    *small, largest = sorted(stages, key=lambda stage: work[stage.name].flop)
    most = max(largest.objective.worker_counts(slots - 1), default=0)
    if most <= at_once[largest.name] or any(s.objective.fewest_workers > 1 for s in small):
        return at_once
    in_turn = sum(work[stage.name].flop for stage in small)
    if SLOWDOWN_OF_SMALL_STAGES * in_turn > work[largest.name].flop / most:
        return at_once
    return dict.fromkeys(at_once, 1) | {largest.name: most}


class WorkerSlots:
    """Queues stages for the places that a cluster has. All numbers count workers."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        """The cluster holds this many workers at its largest."""
        self.live = 0
        self._unused = math.inf
        self._grew_at = self._released_at = -math.inf
        self.counts: dict[str, list[int]] = {}
        """Each waiting or running stage would take these numbers of workers, in rising order."""
        self._held: dict[str, int] = {}
        self._lock = threading.RLock()

    def update(self, live: int, unused: float = math.inf) -> None:
        """Notes how many slots are up, and how many of those no job of the cluster is using."""
        with self._lock:
            if live > self.live:
                self._grew_at = time.monotonic()
            self.live, self._unused = live, unused

    @property
    def free(self) -> int:
        with self._lock:
            free = self.live - sum(self._held.values())
            is_stale = time.monotonic() - self._released_at < SECONDS_TO_SEE_A_RELEASE
            return max(0, free if is_stale else int(min(free, self._unused)))

    @property
    def missing(self) -> int:
        """Counts the slots to ask an autoscaler for, beside those that running groups hold."""
        with self._lock:
            wanted = sum(counts[-1] for counts in self.counts.values())
            return max(0, min(wanted, self.limit) - sum(self._held.values()))

    @contextmanager
    def request(self, name: str, counts: list[int]) -> Iterator[None]:
        """Enters a stage in the queue. It would like the last of `counts`, and may take any."""
        with self._lock:
            self.counts[name], self._grew_at = counts, time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                del self.counts[name]

    def take(self, name: str) -> int:
        """Takes slots for a group and returns their number, or 0 if it has to wait.

        A larger group that has room goes first, or small ones could leave it too little.
        """
        with self._lock:
            waiting = (self.counts[other][-1] for other in self.counts.keys() - self._held.keys())
            if any(self.counts[name][-1] < wanted <= self.free for wanted in waiting):
                return 0
            if workers := self._largest_fit(name, self.free):
                self._held[name] = workers
            return workers

    def release(self, name: str) -> None:
        with self._lock:
            if self._held.pop(name, 0):
                self._released_at = time.monotonic()

    def could_grow(self, name: str, beyond: Sequence[int] = ()) -> int:
        """Returns the size to which a running group could grow, or 0. Waiting stages come first.

        Beside the counts that it wants, it may take any of `beyond` for which slots lie idle.
        """
        with self._lock:
            if name not in self._held or self.counts.keys() - self._held.keys():
                return 0
            slots = self._held[name] + self.free
            workers = max([self._largest_fit(name, slots), *(n for n in beyond if n <= slots)])
            return workers if workers > self._held[name] else 0

    def raise_request(self, name: str, workers: int) -> None:
        with self._lock:
            if name in self.counts and workers > self.counts[name][-1]:
                self.counts[name] = [*self.counts[name], workers]

    def _largest_fit(self, name: str, slots: int) -> int:
        counts = self.counts[name]
        is_growing = time.monotonic() - self._grew_at < SECONDS_FOR_MORE_NODES
        if is_growing and self.live < self.limit:
            counts = counts[-1:]
        return max((count for count in counts if count <= slots), default=0)
