"""Fits a stage to its device before the first step."""

import torch
import torch.distributed as dist

from keblm_ray.errors import GpuMemoryError, on_out_of_memory
from keblm_ray.model.batch import MicroBatch
from keblm_ray.model.device import SHARE_OF_MEMORY
from keblm_ray.train.engine import COPIES_OF_THE_WEIGHTS
from keblm_ray.train.learners import Learner

SAMPLE_TOKENS = 4096
"""The sample would have this many tokens if all its texts had `max_length`."""


def fit_to_device(learner: Learner, first: MicroBatch) -> list[str]:
    """Chooses `micro_batch_size` and tries `compile` on a few examples. Returns notes for the user.

    All workers must call it, each with its part of one step.
    """
    settings, notes = learner.stage.objective, []
    examples = min(settings.micro_batch_size or first.examples, first.examples)
    sample = first.head(min(examples, max(2, SAMPLE_TOKENS // settings.max_length)))
    learner.set_compiling(False)  # The compiler's own trials would count as memory.
    with on_out_of_memory(GpuMemoryError(sample.examples)):
        if learner.device.type == "cuda" and not settings.micro_batch_size:
            most = _examples_that_fit(learner, sample)
            if most < settings.batch_size // dist.get_world_size():
                learner.stage = learner.stage.with_settings(micro_batch_size=most)
                notes.append(f"takes at most {most:,} examples in a pass, to fit its GPUs.")
        if settings.compile and (problem := _try_compiling(learner, sample)):
            notes.append(f"runs without torch.compile, which failed: {problem}")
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
        if learner.stage.objective.accumulates:
            total = learner.loss(sample)
        else:  # A loss that compares the whole batch would wait for a worker that has failed.
            with learner.arithmetic():
                total = learner.fused(sample.batch).sum()
        if total.requires_grad:
            torch.autograd.grad(total, list(learner.weights.values()), allow_unused=True)
    except torch._dynamo.exc.TorchDynamoException as error:
        learner.set_compiling(False)
        cause = getattr(error, "inner_exception", error)
        return str(cause).strip().partition("\n")[0]
    return None
