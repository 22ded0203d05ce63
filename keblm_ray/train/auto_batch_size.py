"""Fits a stage to its device before the first step."""

import logging
from functools import partial

import torch
import torch.distributed as dist

from keblm_ray.errors import GpuMemoryError, on_out_of_memory
from keblm_ray.model.batch import MicroBatch
from keblm_ray.model.device import SHARE_OF_MEMORY
from keblm_ray.model.fused import LayerProducts
from keblm_ray.model.products import is_faster
from keblm_ray.train.engine import COPIES_OF_THE_WEIGHTS
from keblm_ray.train.learners import Learner

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 4096
"""The sample would have this many tokens if all its texts had `max_length`."""


def fit_to_device(learner: Learner, first: MicroBatch) -> list[str]:
    """Chooses `micro_batch_size` and tries `compile` and `int8`. Returns notes for the user.

    All workers must call it, each with its part of one step.
    """
    settings, notes = learner.stage.objective, []
    is_gpu, products = learner.device.type == "cuda", learner.fused.training_products
    tries_int8 = is_gpu and settings.int8 is True and learner.was_int8 is None
    if tries_int8:
        learner.fused.training_products = {}
    if is_gpu and not settings.micro_batch_size:
        learner.set_compiling(False)  # The compiler's own trials would count as memory.
        sample = first.head(min(first.examples, max(2, SAMPLE_TOKENS // settings.max_length)))
        with on_out_of_memory(GpuMemoryError(sample.examples)):
            most = _examples_that_fit(learner, sample)
        if most < settings.batch_size // dist.get_world_size():
            learner.stage = learner.stage.with_settings(micro_batch_size=most)
            notes.append(f"takes at most {most:,} examples in a pass, to fit its GPUs.")
    # The compiler tunes its kernels to the first pass that it sees, so this one has the real size.
    most = learner.stage.objective.micro_batch_size or first.examples
    part = first.head(min(most, first.examples))
    with on_out_of_memory(GpuMemoryError(part.examples)):
        if settings.compile and (problem := _try_compiling(learner, part)):
            notes.append(f"runs without torch.compile, which failed: {problem}")
    if tries_int8 and not _try_int8(learner, products, part):
        notes.append("trains without 8 bits, which need `compile` and are kept only if faster.")
    return notes


def _examples_that_fit(learner: Learner, sample: MicroBatch) -> int:
    """Goes by the worker that has the least room, since all must make as many passes."""
    device, weights = learner.device, list(learner.weights.values())
    torch.cuda.reset_peak_memory_stats(device)
    torch.autograd.grad(learner.loss(sample), weights, allow_unused=True)
    held = torch.cuda.memory_allocated(device)
    per_example = (torch.cuda.max_memory_allocated(device) - held) / sample.examples
    unused, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(torch.cuda.current_device())
    free = min(unused + torch.cuda.memory_reserved(device), allowed) - held
    free -= COPIES_OF_THE_WEIGHTS * sum(weight.nbytes for weight in weights)
    most = torch.tensor(max(1, int(SHARE_OF_MEMORY * free / per_example)), device=device)
    dist.all_reduce(most, dist.ReduceOp.MIN)
    return int(most)


def _try_compiling(learner: Learner, sample: MicroBatch) -> str | None:
    """Turns compiling on, or else returns why that failed."""
    learner.set_compiling(True)
    try:
        _trial_pass(learner, sample)
    except torch._dynamo.exc.TorchDynamoException as error:
        learner.set_compiling(False)
        cause = getattr(error, "inner_exception", error)
        return str(cause).strip().partition("\n")[0]
    return None


def _try_int8(learner: Learner, products: LayerProducts, part: MicroBatch) -> bool:
    """Keeps the 8-bit products if a compiled pass is faster with them."""
    fused, is_kept = learner.fused, False

    def run(chosen: LayerProducts) -> torch.Tensor:
        fused.training_products = chosen
        return _trial_pass(learner, part)

    try:
        if products and fused.compile_layers:
            is_kept = is_faster(partial(run, products), partial(run, {}))
    except RuntimeError as error:  # The compiler, the kernel or the GPU's memory has refused.
        log.debug(error)
    fused.training_products = products if is_kept else {}
    return is_kept


def _trial_pass(learner: Learner, sample: MicroBatch) -> torch.Tensor:
    """Makes a forward and a backward pass that change nothing and involve no other worker."""
    if learner.stage.objective.accumulates:
        total = learner.loss(sample)
    else:  # A loss that compares the whole batch would wait for a worker that has failed.
        with learner.arithmetic():
            total = learner.fused(sample.batch).sum()
    if total.requires_grad:
        torch.autograd.grad(total, list(learner.weights.values()), allow_unused=True)
    return total
