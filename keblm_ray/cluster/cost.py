"""Estimates time and memory for `plan`, `check` and `status`.

1. `Work` counts the tokens and the FLOP of a stage's real batches. GPUs are shared out by it.
2. A `StepCost` is the time and memory of one step. It comes from a timing, or from a card's rates.
3. A `StageEstimate` multiplies that by a stage's steps, and `run_seconds` adds up the stages.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from keblm_ray.data.batches import make_steps
from keblm_ray.errors import InputError
from keblm_ray.model.backbone import Shape
from keblm_ray.model.batch import Batch, Integers, MicroBatch
from keblm_ray.model.device import SHARE_OF_MEMORY
from keblm_ray.runs.stage import Progress, Stage

if TYPE_CHECKING:
    from keblm_ray.cluster.capacity import Capacity


class Card(NamedTuple):
    """Holds the rates that a GPU sustains. Its TFLOP/s are about two thirds of its data sheet's."""

    tflops: float
    memory_gb_per_second: float
    memory_gb: float
    peer_gb_per_second: float
    int8_speedup: float = 2
    """Each data sheet gives 2 for products of integers. On Hopper, torch runs Ampere's kernel."""


# The first two cards' rates for products and memory are fitted to timed steps. The rest is assumed.
CARDS = {
    "H200": Card(650, 3300, 141, 300, int8_speedup=0.9),
    "H100": Card(650, 2800, 80, 300, int8_speedup=0.9),
    "A100": Card(230, 1350, 40, 200),
    "L40S": Card(200, 700, 48, 10),
    "A10G": Card(60, 500, 24, 10),
    "L4": Card(60, 250, 24, 10),
    "T4": Card(30, 250, 16, 5),
}
SLOWDOWN = 1.2
"""An H100's step takes so many times as long as these rates give, mostly because of attention."""
SECONDS_PER_OPERATOR = 28e-6
"""A virtual Xeon takes this long, with or without `compile`."""
GPUS_PER_NODE, NETWORK_BYTES_PER_SECOND, HOST_BYTES_PER_SECOND = 8, 3e9, 5e9
SECONDS_TO_START, SECONDS_TO_COMPILE = 40, 60
CUDA_CONTEXT_BYTES = 0.7e9
"""CUDA's context and kernels leave less room, but are no part of torch's peak."""

# What `benchmarks.cuda_counts` counts in half precision. Bytes are for each token, layer and unit
# of the width, and those of logits are for each logit.
BYTES_MOVED, FUSION_BYTES_MOVED, LOGIT_BYTES_MOVED = 260, 50, 38
BYTES_HELD, FUSION_BYTES_HELD, LOGIT_BYTES_HELD = 30, 5, 10
SHARE_MOVED_WHEN_COMPILED = 0.6
INT8_BYTES_MOVED = 64
"""A compiled layer in 8 bits moves so many more, to round its inputs and read 32-bit sums."""
OPERATORS_PER_LAYER, OPERATORS_OUTSIDE_LAYERS = 62, 130

SAMPLED_STEPS = 24
"""By default, this is a whole number of rounds of replay for up to four adapters."""
UNITS_WORTH_COMPILING = 1e12
"""Compiling pays from this many tokens × layers × width on each worker. For BERT-base that is 110
million tokens, or three to four minutes on an H100, of which it saves about a fifth."""
TOKENS_WORTH_A_GPU = 12_000
"""With fewer tokens in a step, even an eager BERT-base waits for its host on an H100, and a further
GPU gains nothing."""


class Work(NamedTuple):
    tokens: float
    flop: float


class StepWork(NamedTuple):
    examples: int
    work: Work


@dataclass(frozen=True)
class StepCost:
    """Holds the time of a stage's average step on its workers, and the memory of its largest."""

    seconds: float
    peak_bytes: float = 0
    startup_seconds: float = 0
    """A card's figures include this time before the first step. A timing leaves it out."""
    is_batch_too_small: bool = False
    """If so, a GPU spends much of a step waiting for its host or for the others' gradients."""


class StageEstimate(NamedTuple):
    workers: int
    steps: int
    cost: StepCost

    @property
    def seconds(self) -> float:
        return self.cost.startup_seconds + self.steps * self.cost.seconds


def run_seconds(stages: Sequence[StageEstimate], capacity: "Capacity") -> float:
    """Returns the time until all the stages have ended. The last starts after all the others."""
    return capacity.total_seconds([(stage.workers, stage.seconds) for stage in stages])


def compile_seconds(stage: Stage) -> float:
    return SECONDS_TO_COMPILE if stage.objective.compile else 0


def resolve_compile(stage: Stage, work: Work, gpus: int, earlier: Progress | None = None) -> Stage:
    """Turns `compile` on, if the recipe leaves it open and the stage is long enough to repay it."""
    if stage.objective.compile is not None:
        return stage
    if earlier and earlier.is_int8 and earlier.device == "cuda":  # It can round only if compiled.
        return stage.with_settings(compile=True)
    shape, is_possible = stage.backbone.shape, stage.backbone.architecture.layout is not None
    units = work.tokens / gpus * shape.layers * shape.width
    return stage.with_settings(compile=is_possible and units >= UNITS_WORTH_COMPILING)


def stage_work(stage: Stage, start: int, stop: int) -> Work:
    """Estimates the work of steps `start` up to `stop` from the first of them."""
    return total_work(sampled_steps(stage, start, stop), stop - start)


def sampled_steps(stage: Stage, start: int, stop: int) -> list[StepWork]:
    sample = make_steps(stage, start, min(stop, start + SAMPLED_STEPS))
    return [StepWork(step.examples, training_work(stage, *step.split(1))) for step in sample]


def total_work(sample: Sequence[StepWork], steps: int) -> Work:
    return Work(*(np.mean([step.work for step in sample], axis=0) * steps).tolist())


def training_work(stage: Stage, micro: MicroBatch) -> Work:
    """Counts the matrix products of a forward and a backward pass on the padding-free path.

    A product with a frozen matrix costs as much again in the backward pass, and a product with one
    that trains costs twice as much.
    """
    shape, batch, adapters = stage.backbone.shape, micro.batch, len(stage.adapters)
    d, m = shape.width, shape.width // stage.reduction_factor
    head = stage.objective.loss.head_products(shape, batch)
    if stage.objective.trains_backbone:
        return Work(len(batch.ids), 6 * (forward_work(shape, batch, 0) + head))

    # Nothing trains below the first layer's adapters, so no gradient goes there.
    products = _products(shape, batch)
    factors = [2, 3, 8 * adapters * d * m] if adapters else [2, 3, 6 * d * m]
    first_factors = [1, 1, 6 * adapters * d * m] if adapters else [1, 1, 5 * d * m]
    total = int(products[0] @ first_factors + products[1:].sum(0) @ factors)
    total += adapters * d * m * 7 * d * shape.layers  # Folding the fusion, and its gradient.
    if micro.teacher is None:
        total += 2 * head
    elif stage.objective.replay_of(stage.adapters[micro.teacher].objective).distillation:
        total += forward_work(shape, batch, 2 * d * m)  # The teacher's pass.
    return Work(len(batch.ids), 2 * total)


def forward_work(shape: Shape, batch: Batch, adapter_products: int) -> int:
    """Counts a forward pass's multiply-adds, where adapters add `adapter_products` for each row."""
    frozen, attention, rows = _products(shape, batch).sum(0).tolist()
    return frozen + attention + adapter_products * rows


def _products(shape: Shape, batch: Batch) -> Integers:
    """Returns [layers, 3]: each layer's multiply-adds with frozen matrices, those of its attention,
    and the rows that reach its adapters. The last layer runs only on the rows that are read."""
    d, keys = shape.width, batch.lengths.astype(np.int64)
    queries = np.stack([*[keys] * (shape.layers - 1), batch.rows_per_text])  # [layers, texts]
    frozen = 2 * d * (d * keys.sum() + (d + shape.inner) * queries.sum(1))
    return np.stack([frozen, 2 * d * (queries @ keys), queries.sum(1)], axis=1)


@dataclass(frozen=True)
class Hardware:
    """Names some GPUs of one kind, on which a step's cost is worked out and not timed."""

    gpus: int
    name: str

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"(?:([1-9]\d{0,3}) ?[X×] ?)?(\w+)", text.strip().upper())
        if not match or match[2] not in CARDS:
            raise InputError(f"--hardware: it should be like 8xH100, with {', '.join(CARDS)}.")
        return cls(int(match[1] or 1), match[2])

    def __str__(self) -> str:
        return f"{self.gpus} × {self.name}"

    def step_cost(self, stage: Stage, sample: Sequence[StepWork], workers: int) -> StepCost:
        """Works out each sampled step by itself, since a replay step is unlike one on documents.

        A step takes as long as the slower of the GPU and its host, and then exchanges gradients
        and pays its share of a checkpoint.
        """
        card, settings = CARDS[self.name], stage.objective
        passes = [_passes(card, stage, step, workers) for step in sample]
        if settings.accumulates:  # DeepSpeed then needs the same number in every step.
            passes = [max(passes)] * len(sample)
        busy, elapsed, held = [], [], []
        for step, count in zip(sample, passes, strict=True):
            share = Work(step.work.tokens / workers, step.work.flop / workers)
            on_gpu, on_host = _gpu_and_host_seconds(card, stage, share, count)
            busy.append(on_gpu)
            elapsed.append(max(on_gpu, on_host))
            held.append(_activation_bytes(stage, share.tokens / count))

        trained_bytes = 4 * _count_weights(stage)[1]
        is_one_node = workers <= GPUS_PER_NODE
        link = card.peer_gb_per_second * 1e9 if is_one_node else NETWORK_BYTES_PER_SECOND
        seconds = mean(elapsed) + 3 * (1 - 1 / workers) * trained_bytes / link
        checkpoint_seconds = 3 * trained_bytes / HOST_BYTES_PER_SECOND
        return StepCost(
            seconds=seconds + checkpoint_seconds / settings.checkpoint_every,
            peak_bytes=_weight_bytes(stage) + max(held),
            startup_seconds=SECONDS_TO_START + compile_seconds(stage),
            is_batch_too_small=seconds > 1.5 * mean(busy),
        )


def bytes_per_token(stage: Stage) -> tuple[float, float]:
    """Returns the bytes that a pass moves outside matrix products, and those at its peak."""
    shape, fuses = stage.backbone.shape, bool(stage.adapters)
    units = shape.layers * shape.width
    logits = stage.objective.loss.masked_share * shape.vocabulary
    return (
        units * (BYTES_MOVED + fuses * FUSION_BYTES_MOVED) + logits * LOGIT_BYTES_MOVED,
        units * (BYTES_HELD + fuses * FUSION_BYTES_HELD) + logits * LOGIT_BYTES_HELD,
    )


def recompute_factor(stage: Stage, is_split: bool, checkpoints_layers: bool) -> float:
    """Returns how much longer a step takes for the forward passes that it repeats to save memory.

    A loss that compares the whole batch repeats them once its batch `is_split`.
    """
    return 1 + (checkpoints_layers + (is_split and not stage.objective.accumulates)) / 2


def _passes(card: Card, stage: Stage, step: StepWork, workers: int) -> int:
    """Returns the passes that the recipe asks for, or more if the step would not fit the card."""
    free = card.memory_gb * 1e9 - CUDA_CONTEXT_BYTES - _weight_bytes(stage)
    room = max(1e9, SHARE_OF_MEMORY * free)
    asked = stage.objective.passes(max(1, step.examples // workers), workers)
    return max(asked, math.ceil(_activation_bytes(stage, step.work.tokens / workers) / room))


def _gpu_and_host_seconds(card: Card, stage: Stage, work: Work, passes: int) -> tuple[float, float]:
    settings = stage.objective
    repeats = recompute_factor(stage, passes > 1, settings.activation_checkpointing)
    moved = work.tokens * bytes_per_token(stage)[0]
    moved *= SHARE_MOVED_WHEN_COMPILED if settings.compile else 1
    on_gpu = work.flop / card.tflops / 1e12 + moved / card.memory_gb_per_second / 1e9
    if _has_int8(stage):  # A stage keeps them only if they are faster.
        on_gpu -= work.tokens * max(0, _seconds_saved_by_int8(card, stage.backbone.shape))
    operators = repeats * passes * OPERATORS_PER_LAYER * stage.backbone.shape.layers
    on_host = (operators + OPERATORS_OUTSIDE_LAYERS) * SECONDS_PER_OPERATOR
    return SLOWDOWN * repeats * on_gpu, on_host


def _seconds_saved_by_int8(card: Card, shape: Shape) -> float:
    """Returns what one token gains in its frozen products, less what it loses in memory traffic.

    The first layer has no backward pass, and the last reads few rows, so they count as one.
    """
    d, layers = shape.width, shape.layers - 1
    exact = layers * 4 * d * (4 * d + 2 * shape.inner) / card.tflops / 1e12
    moving = layers * d * INT8_BYTES_MOVED / card.memory_gb_per_second / 1e9
    return exact - exact / card.int8_speedup - moving


def _has_int8(stage: Stage) -> bool:
    return stage.objective.int8 is True and bool(stage.objective.compile)


def _activation_bytes(stage: Stage, tokens: float) -> float:
    share = 2 / stage.backbone.shape.layers if stage.objective.activation_checkpointing else 1
    return tokens * bytes_per_token(stage)[1] * share


def _weight_bytes(stage: Stage) -> int:
    frozen, trained = _count_weights(stage)
    frozen *= 1 + _has_int8(stage)  # Each direction has a copy of one byte.
    return 2 * frozen + 20 * trained  # In float32: weight, gradient, moments and a buffer.


def _count_weights(stage: Stage) -> tuple[int, int]:
    """Returns how many weights are frozen, and how many train."""
    shape = stage.backbone.shape
    d, layers = shape.width, shape.layers
    backbone = shape.layer_weights + 2 * shape.vocabulary * d
    if stage.objective.trains_backbone:
        return 0, backbone
    return backbone, layers * (3 * d * d if stage.adapters else 2 * d * d // stage.reduction_factor)
