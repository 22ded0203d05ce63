"""Counts the kernels and memory traffic of a layer and of the loss, eager and compiled.

The compiled counts are Inductor's own. It needs a real device, so they are its plan for the CPU in
bf16. For a GPU it fuses by the same rules, but not with the same limits. Its kernels are
never built, since only the plan is read.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch  # noqa: TID251

import torch
import torch._inductor.config
from torch import Tensor
from torch._inductor.async_compile import AsyncCompile

from benchmarks.pretended.device import GPU, pretending
from keblm_ray.model import products
from keblm_ray.model.layer import Products
from keblm_ray.objectives.losses import token_loss
from keblm_ray.runs.stage import Stage
from keblm_ray.train.learners import Learner, make_learner

ROWS = 1024


@dataclass
class LayerCounts:
    """Holds the counts of a forward and backward pass: a loss, or a layer without attention."""

    kernels: int = 0
    bytes_a_row: float = 0
    """This many bytes are read and written for each row, outside matrix products."""


def eager_layer(stage: Stage) -> LayerCounts:
    with pretending() as counting:
        one_pass = _OnePass(make_learner(stage, GPU))
        counts = counting.start()
        one_pass.run(one_pass.forward)
        return LayerCounts(counts.operators, counts.traffic / ROWS)


def compiled_layer(stage: Stage) -> LayerCounts:
    with (
        patch.object(products, "_CpuKernel", products._GpuKernel),
        patch("keblm_ray.model.fused.int8_pays", return_value=True),
    ):
        learner = make_learner(stage.with_settings(precision="bf16"), torch.device("cpu"))
    one_pass = _OnePass(learner)
    return _compiling(lambda: one_pass.run(torch.compile(one_pass.forward, fullgraph=True)))


def eager_loss(vocabulary: int) -> LayerCounts:
    with pretending() as counting:
        inputs = _logits_and_labels(vocabulary, GPU)
        counts = counting.start()
        torch.autograd.grad(token_loss(*inputs), inputs[0])
        return LayerCounts(counts.operators, counts.traffic / ROWS)


def compiled_loss(vocabulary: int) -> LayerCounts:
    inputs = _logits_and_labels(vocabulary, torch.device("cpu"))
    loss = torch.compile(token_loss, fullgraph=True)
    return _compiling(lambda: torch.autograd.grad(loss(*inputs), inputs[0]))


def _logits_and_labels(vocabulary: int, device: torch.device) -> tuple[Tensor, Tensor]:
    logits = torch.ones(ROWS, vocabulary, dtype=torch.bfloat16, device=device, requires_grad=True)
    return logits, torch.zeros(ROWS, dtype=torch.int64, device=device)


def _compiling(run: Callable[[], object]) -> LayerCounts:
    counts = LayerCounts()

    def count(nodes: list[Any]) -> list[Any]:
        counts.kernels += len(nodes)
        fused = (node for node in nodes if not node.is_extern())
        counts.bytes_a_row += sum(node.get_read_write_buffers_sizes() for node in fused) / ROWS
        return nodes

    torch.compiler.reset()
    settings = {
        "_post_fusion_custom_pass": count,
        "force_disable_caches": True,
        "cpp.vec_isa_ok": False,
    }
    with (
        torch._inductor.config.patch(settings),
        patch.object(AsyncCompile, "cpp_pybinding", return_value=lambda *_: None),
    ):
        run()
    return counts


class _OnePass:
    def __init__(self, learner: Learner) -> None:
        fused, shape = learner.fused, (ROWS, learner.stage.backbone.shape.width)
        self.learner, self.layer = learner, fused.layers[-1]
        self.hidden = torch.ones(shape, device=learner.device, requires_grad=True)
        with learner.arithmetic():
            half = torch.get_autocast_dtype(learner.device.type)
            self.context = torch.ones_like(self.hidden, dtype=half, requires_grad=True)
            self.rounded = torch.ones_like(self.context, requires_grad=True)
            self.knowledge = fused.knowledge(fused.route, is_learning=True).get(self.layer)
        self.products = fused.training_products.get(self.layer) or Products(*self.layer.matrices())
        projected = self.context.new_ones(ROWS, 3 * shape[1])
        self.gradients = projected, torch.ones_like(self.hidden), torch.ones_like(self.context)

    def forward(self, hidden: Tensor, context: Tensor, rounded: Tensor) -> tuple[Tensor, ...]:
        dropout = self.learner.fused.dropout.p
        output = self.layer.finish(hidden, context, self.products, self.knowledge, dropout)
        return self.products.qkv(rounded), *output

    def run(self, forward: Any) -> None:
        inputs = self.hidden, self.context, self.rounded
        with self.learner.arithmetic():
            outputs = forward(*inputs)
        torch.autograd.grad(outputs, inputs, self.gradients)
