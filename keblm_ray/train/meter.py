"""Adds up what the workers did, and stops on a loss that is not finite."""

import math
import time

import torch
import torch.distributed as dist
from torch import Tensor

from keblm_ray.errors import StageError
from keblm_ray.model.batch import MicroBatch, WorkerBatches
from keblm_ray.runs.stage import Progress


class Meter:
    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._losses: list[Tensor] = []
        self._examples = self._tokens = 0
        self._waited = 0.0
        self._read_at = time.monotonic()

    def timing(self, data: WorkerBatches) -> WorkerBatches:
        """`data`, noting how long each step's batch takes to come."""
        asked = time.monotonic()
        for own in data:
            self._waited += time.monotonic() - asked
            yield own
            asked = time.monotonic()

    def add(self, own: MicroBatch, loss: Tensor) -> None:
        """Note one step. The loss stays on its device until `read`."""
        self._losses.append(loss)
        self._examples += own.examples
        self._tokens += len(own.batch.ids)

    def skip(self) -> None:
        """The time since the last `read` was not spent on training."""
        self._read_at = time.monotonic()

    def read(self) -> Progress:
        """Sum over the workers, all of which must call it, and all of which raise together."""
        own = torch.stack(self._losses).double()
        sums = torch.cat([own, own.new_tensor([self._examples, self._tokens, self._waited])])
        dist.all_reduce(sums)
        *losses, examples, tokens, waited = sums.tolist()
        for step, loss in enumerate(losses, start=self.progress.step + 1):
            if not math.isfinite(loss):
                problem = f"the loss or its gradient is not finite at step {step}."
                raise StageError(f"{problem} Try a lower lr, or fp32 in place of fp16.")

        now = time.monotonic()
        self.progress = Progress(
            started=self.progress.started,
            step=self.progress.step + len(losses),
            examples=self.progress.examples + int(examples),
            tokens=self.progress.tokens + int(tokens),
            seconds=self.progress.seconds + now - self._read_at,
            seconds_waited=self.progress.seconds_waited + waited / dist.get_world_size(),
            loss=sum(losses) / len(losses),
            tokens_per_second=tokens / (now - self._read_at),
            device=self.progress.device,
            notes=self.progress.notes,
        )
        self._losses, self._examples, self._tokens, self._waited = [], 0, 0, 0.0
        self._read_at = now
        return self.progress
