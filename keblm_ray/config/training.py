"""Defines the recipe keys that every stage takes. Fine-tuning shares those of `Optimization`."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from keblm_ray.config.settings import Settings

Precision = Literal["auto", "bf16", "fp16", "fp32"]
InferencePrecision = Literal[Precision, "int8"]
Int8 = Literal[False, "auto", True]
Count = Annotated[int, Field(gt=0, strict=True)]
Whole = Annotated[int, Field(ge=0, strict=True)]
Length = Annotated[int, Field(ge=3, strict=True)]
Share = Annotated[float, Field(ge=0, lt=1)]


def _count_or_range(workers: object) -> object:
    bounds: Sequence[Any] = workers if isinstance(workers, list | tuple) else [workers] * 2
    is_whole = len(bounds) == 2 and all(type(n) is int for n in bounds)
    if not is_whole or not 0 < bounds[0] <= bounds[1]:
        raise ValueError("it should be a whole number above 0, or a range such as [2, 8]")
    return workers


Workers = Annotated[int | tuple[int, int], BeforeValidator(_count_or_range)]


def _distinct_list(names: object) -> object:
    """Also takes one name, or null for none."""
    if isinstance(names, list):
        return [name for place, name in enumerate(names) if name not in names[:place]]
    return [] if names is None else [names] if isinstance(names, str) else names


Trackers = Annotated[list[Literal["mlflow", "wandb"]], BeforeValidator(_distinct_list)]


class Execution(Settings):
    """These keys spread and watch the work. They change no result and no fingerprint."""

    workers: Workers | None = None
    """The number of workers, which divides `batch_size`, or a range such as `[2, 8]`. By default
    one on CPUs, while GPUs are shared out by work. A new stage rounds its default `batch_size` up
    to suit them, and one that has begun takes as many of them as can share its batch."""
    micro_batch_size: Count | None = None
    """The most examples in one worker's forward pass. By default as many as fit its GPU. It
    changes no loss, but a loss that compares a whole batch then computes each pass twice."""
    data_tasks: Count | None = None
    """The most Ray Data tasks that tokenize at once, each on one CPU. By default two for each
    worker, or four for each GPU."""
    zero: Literal[0, 1, 2] = 1
    """DeepSpeed's ZeRO stage: 0, 1 or 2."""
    compile: bool | None = None
    """Run each layer, and a masked-LM loss, through `torch.compile`, which delays the first step.
    It needs the padding-free path. By default it is on for a stage of several minutes on a GPU."""
    activation_checkpointing: bool = False
    """Keep only each layer's input, and compute the rest again in the backward pass. It needs the
    padding-free path."""
    checkpoint_every: Count = 1000
    """The most steps between two checkpoints."""
    checkpoint_minutes: PositiveFloat = 5
    """The most minutes between two checkpoints, to within `log_every` steps."""
    max_restarts: Whole = 3
    """The most restarts of a stage from one checkpoint. Losing a node resets the count."""
    log_every: Count = 10
    """The steps between readings of the loss, each of which makes the workers wait for their GPUs.
    The stage stops at a reading if the loss is not finite."""
    score_every: Count | None = None
    """The steps between held-out scores, to within `log_every`. By default a stage is scored ten
    times, or less often if that would take over a tenth of its time, or 1% of it on GPUs."""

    def tasks_for(self, workers: int, use_gpu: bool) -> int:
        """Returns the most Ray Data tasks that run at once."""
        return self.data_tasks or (4 if use_gpu else 2) * workers


class Optimization(Settings):
    """These keys set the optimizer and its schedule."""

    tiny_lr: ClassVar[float] = 2e-3
    """A backbone of width 128 gets this `lr` by default."""

    epochs: PositiveFloat = 1
    """The number of passes over the examples, which may be a fraction."""
    steps: Count | None = None
    """The number of optimizer steps. It overrides `epochs`."""
    batch_size: Count
    """The number of examples in a step, over all workers."""
    max_length: Length
    """The number of tokens at which a text is cut, or the backbone's limit if that is lower."""
    lr: PositiveFloat | None = None
    """AdamW's peak rate. By default it falls with the backbone's width to the power 1.5, from its
    value at width 128: 6e-3 for an adapter and 2.5e-3 for `consolidate`, or by KEBLM's method 2e-3
    and 1e-3, and 7e-4 for `joint`."""
    warmup: Share = 0.06
    """The share of steps over which the rate rises. It then falls linearly to zero."""
    weight_decay: NonNegativeFloat = 0
    """AdamW's weight decay."""
    clip: NonNegativeFloat = 1
    """The largest norm of a step's gradient, or 0 for no clipping."""
    dropout: Share | None = None
    """The rate that replaces every dropout rate of the backbone and the fusion. The padding-free
    path never drops attention weights."""
    precision: Precision = "auto"
    """The arithmetic is `bf16`, `fp16`, `fp32`, or `auto`: bf16 on Ampere and newer GPUs, fp16 on
    older ones, and fp32 on a CPU."""

    def total_steps(self, examples: int, adapters: Sequence[int] = ()) -> int:
        """Returns the stage's length. `adapters` are the lengths of those that it fuses."""
        return self.steps or math.ceil(self.epochs * examples / self.batch_size)

    def lr_at(self, step: int, steps: int) -> float:
        """Returns the rate of step number `step`, counted from 0. No step has a rate of zero."""
        assert self.lr is not None, "the plan fills in the default"
        rising = round(self.warmup * steps)
        if step < rising:
            return self.lr * (step + 1) / rising
        return self.lr * (steps - step) / (steps - rising)


class Training(Optimization, Execution):
    """Holds a pretraining stage's keys, and splits its batch among workers and passes."""

    int8: Int8 = False
    """Train with the frozen backbone's products in 8 bits. `auto` does so on a CPU, if the backbone
    is as little changed by it as MiniLM is. `true` admits other backbones, and GPUs that `compile`.
    A machine on which it is no faster stays exact, as do all scores and the saved model."""

    @property
    def accumulates(self) -> bool:
        """Says whether gradients add up over micro-batches. Otherwise the loss needs the whole
        batch, and `micro_batch_size` saves memory by recomputing."""
        return True

    @property
    def worker_range(self) -> tuple[int, int]:
        if isinstance(self.workers, tuple):
            return self.workers
        return self.workers or 1, self.workers or self.batch_size

    @property
    def default_batch_size(self) -> int:
        """Returns the default `batch_size`, rounded up if `workers` could not share it evenly."""
        field = type(self).model_fields["batch_size"]
        size: int = self.batch_size if field.is_required() else field.default
        if self.model_copy(update={"batch_size": size}).worker_counts(size):
            return size
        fewest = self.worker_range[0]
        return math.ceil(size / fewest) * fewest

    def worker_counts(self, limit: int) -> list[int]:
        """Returns the numbers of workers, up to `limit`, that the stage can train with."""
        fewest, most = self.worker_range
        return [n for n in range(fewest, min(most, limit) + 1) if self.batch_size % n == 0]

    @property
    def fewest_workers(self) -> int:
        return self.worker_counts(self.batch_size)[0]

    def passes(self, examples: int, workers: int) -> int:
        """Returns the number of forward passes over a worker's `examples` of a step."""
        # Where gradients accumulate, DeepSpeed needs one number for all steps, replay included.
        examples = self.batch_size // workers if self.accumulates else examples
        return math.ceil(examples / (self.micro_batch_size or examples))

    def accumulation(self, workers: int) -> int:
        """Returns the number of backward passes that each worker makes in a step."""
        return self.passes(self.batch_size // workers, workers) if self.accumulates else 1
