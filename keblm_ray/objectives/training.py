"""The recipe keys that every stage takes. Fine-tuning shares those of `Optimization`."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from keblm_ray.model.device import Precision
from keblm_ray.settings import Settings

Count = Annotated[int, Field(gt=0, strict=True)]
Length = Annotated[int, Field(ge=3, strict=True)]
Share = Annotated[float, Field(ge=0, lt=1)]


def _count_or_range(workers: object) -> object:
    bounds: Sequence[Any] = workers if isinstance(workers, list | tuple) else [workers] * 2
    if (
        len(bounds) != 2
        or not all(type(n) is int for n in bounds)
        or not 0 < bounds[0] <= bounds[1]
    ):
        raise ValueError("it should be a whole number above 0, or a range such as [2, 8]")
    return workers


Workers = Annotated[int | tuple[int, int], BeforeValidator(_count_or_range)]


class Execution(Settings):
    """How the work is spread and watched, not what is learned. No fingerprint has these keys."""

    workers: Workers | None = None
    """A number, or the fewest and the most. By default one on CPUs, and any number on GPUs."""
    micro_batch_size: Count | None = None
    """The most examples in one worker's forward pass. Gradients accumulate over the rest."""
    data_tasks: Count | None = None
    """The most Ray Data tasks that tokenize at once, each on one CPU. By default two a worker."""
    zero: Literal[0, 1, 2] = 1
    """DeepSpeed's ZeRO stage."""
    compile: bool = False
    """Run each layer through `torch.compile`, which delays the first step."""
    activation_checkpointing: bool = False
    """Keep only each layer's input, and compute the rest again in the backward pass."""
    checkpoint_every: Count = 1000
    """Steps between checkpoints, at most."""
    checkpoint_minutes: PositiveFloat = 5
    """Minutes between checkpoints, at most, give or take `log_every` steps."""
    max_restarts: Annotated[int, Field(ge=0, strict=True)] = 3
    """Restarts in a row from one checkpoint, with no node lost, before the stage is given up."""
    log_every: Count = 10
    """Steps between looks at the loss. Each makes the workers wait for their GPUs."""

    def tasks_for(self, workers: int) -> int:
        return self.data_tasks or 2 * workers


class Optimization(Settings):
    tiny_lr: ClassVar[float] = 2e-3
    """The default `lr` for a backbone of width 128."""

    epochs: PositiveFloat = 1
    """Passes over the examples."""
    steps: Count | None = None
    """Optimizer steps. Overrides `epochs`."""
    batch_size: Count
    """Examples in a step, over all workers."""
    max_length: Length
    """Tokens at which a text is cut, or the backbone's limit if that is lower."""
    lr: PositiveFloat | None = None
    """AdamW's peak learning rate. By default it follows the backbone's width."""
    warmup: Share = 0.06
    """The share of steps over which the rate rises. It then falls linearly to zero."""
    weight_decay: NonNegativeFloat = 0
    clip: NonNegativeFloat = 1
    """The largest norm of a step's gradient, or 0 for no clipping."""
    dropout: Share | None = None
    """Replaces the backbone's own rates."""
    precision: Precision = "auto"

    def default_lr(self, width: int) -> float:
        """A rate that suits BERT-tiny wrecks BERT-base, which gets a fifteenth of it."""
        return float(f"{self.tiny_lr * (128 / width) ** 1.5:.2g}")

    def total_steps(self, examples: int) -> int:
        return self.steps or self.steps_for_epochs(examples)

    def steps_for_epochs(self, examples: int) -> int:
        return math.ceil(self.epochs * examples / self.batch_size)

    def lr_at(self, step: int, steps: int) -> float:
        """The rate of step number `step`, counted from 0. No step has a rate of zero."""
        assert self.lr is not None, "the plan fills in the default"
        rising = round(self.warmup * steps)
        if step < rising:
            return self.lr * (step + 1) / rising
        return self.lr * (steps - step) / (steps - rising)


class Training(Optimization, Execution):
    def adam_steps(self, steps: int) -> int:
        """How many of the first `steps` steps are Adam's. Any others come before, and are SGD."""
        return steps

    @property
    def worker_range(self) -> tuple[int, int]:
        if isinstance(self.workers, tuple):
            return self.workers
        return self.workers or 1, self.workers or self.batch_size

    def worker_counts(self, room: int) -> list[int]:
        """The numbers of workers, up to `room`, that the stage can train with."""
        fewest, most = self.worker_range
        return [n for n in range(fewest, min(most, room) + 1) if self.batch_size % n == 0]

    @property
    def fewest_workers(self) -> int:
        return self.worker_counts(self.batch_size)[0]

    def accumulation(self, workers: int) -> int:
        """Forward passes that each worker makes in a step."""
        per_worker = self.batch_size // workers
        return math.ceil(per_worker / (self.micro_batch_size or per_worker))
