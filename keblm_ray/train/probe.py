"""A head for the bare backbone. A random one would score below chance, and flatter any adapter."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from keblm_ray.data.batches import make_steps
from keblm_ray.model.batch import Batch, Forward
from keblm_ray.model.device import autocast
from keblm_ray.model.parameters import trainable
from keblm_ray.objectives.base import HELD_OUT_TOKENS
from keblm_ray.runs.stage import Progress, Stage
from keblm_ray.train.loss_scale import LossScale

SHARE, MOST_TOKENS = 0.2, 500_000
"""It learns from that share of the stage's first steps, or from fewer if they have more tokens."""
PASSES, LR = 10, 3e-3


def fit_head(stage: Stage, done: Progress, backbone: Forward, head: nn.Module) -> None:
    """By the stage's own loss. The backbone is frozen, so it reads each batch only once."""
    weights = list(trainable(head).values())
    arithmetic = autocast(weights[0].device, stage.objective.precision)
    with torch.no_grad(), arithmetic:
        sample = [(batch, backbone(batch)) for batch in _first_batches(stage, done)]
    optimizer, updates = torch.optim.Adam(weights, fused=True), PASSES * len(sample)
    scale = LossScale(weights[0].device, stage.objective.precision)
    for number, (batch, hidden) in enumerate(sample * PASSES):
        optimizer.param_groups[0]["lr"] = LR * (1 - number / updates)
        with arithmetic:
            loss = stage.objective.loss(_giving(hidden), head.eval(), batch)
        scale.scaled(loss).backward()
        scale.prepare(optimizer, clip=0)
        optimizer.step()
        optimizer.zero_grad()


def _first_batches(stage: Stage, done: Progress) -> Iterator[Batch]:
    """In parts that one worker can hold."""
    steps = math.ceil(done.step * min(SHARE, MOST_TOKENS / done.tokens))
    for step in make_steps(stage, 0, steps):
        if step.teacher is None:
            parts = min(step.examples, math.ceil(len(step.batch.ids) / HELD_OUT_TOKENS))
            yield from (micro.batch for micro in step.split(parts))


def _giving(hidden: Tensor) -> Forward:
    return lambda batch: hidden
