"""Counts what one step of the step benchmark asks of a simulated GPU."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks import contenders
from benchmarks.compiled import compiled_layer, compiled_loss, eager_layer, eager_loss
from benchmarks.joint import StockJoint
from benchmarks.lengths import stored_lengths
from benchmarks.pretended.device import GPU, pretending
from benchmarks.step import workload_of
from benchmarks.stock import Stock
from keblm_ray.model.batch import Batch
from keblm_ray.objectives.texts import MaskedTextObjective
from keblm_ray.runs.stage import Stage
from keblm_ray.train.learners import Learner, make_learner


def counted_step(name: str, stage: Stage, is_compiled: bool = False) -> dict[str, object]:
    batch = workload_of(name, stage, stored_lengths(), "cuda", steps=1).drawn[-1]
    contender = contenders.inference if name == "inference" else contenders.training

    def count(make: Callable[[Stage, torch.device], Learner | Stock]) -> dict[str, float]:
        with pretending() as counting:
            step = contender(make(stage, GPU)).step
            step(batch)  # The first also makes the optimizer's state.
            counts = counting.start()
            step(batch)
        return {
            "operators": counts.operators,
            "waits": len(counts.waits),
            "tflop": round(counts.flop / 1e12, 2),
            **({"int8_tflop": round(counts.int8_flop / 1e12, 2)} if counts.int8_flop else {}),
            "traffic_gb": round(counts.traffic / 1e9, 1),
            "peak_memory_gb": round(counts.peak_bytes / 1e9, 2),
        }

    stock = count(partial(StockJoint if name == "joint" else Stock, unpads=True))
    ours = count(make_learner)
    line = {"stage": name, "tokens": len(batch.ids), **ours, "stock": stock}
    if is_compiled and name != "inference":
        line["compiled"] = _when_compiled(stage, batch, ours)
    if is_compiled and name not in ("inference", "joint"):
        line["compiled_int8"] = _when_compiled(stage, batch, ours, int8=True)
        line["int8_tflop"] = count(_rounding_learner)["int8_tflop"]
    return line


def _rounding_learner(stage: Stage, device: torch.device) -> Learner:
    """Returns a learner in 8 bits that is not compiled, since the simulated GPU cannot be."""
    learner = make_learner(stage.with_settings(int8=True, compile=True), device)
    learner.set_compiling(False)
    return learner


def _when_compiled(
    stage: Stage, batch: Batch, eager: dict[str, float], int8: bool = False
) -> dict[str, float]:
    """Returns the eager step's counts, less what compiling saves in the layers and the loss."""
    before, after = eager_layer(stage), compiled_layer(stage.with_settings(int8=int8))
    layers = stage.backbone.shape.layers
    rows = (layers - 1) * len(batch.ids) + len(batch.rows)
    saved_gb = rows * (before.bytes_a_row - after.bytes_a_row) / 1e9
    saved_kernels = layers * (before.kernels - after.kernels)
    if isinstance(stage.objective, MaskedTextObjective):
        vocabulary = stage.backbone.shape.vocabulary
        before, after = eager_loss(vocabulary), compiled_loss(vocabulary)
        saved_gb += len(batch.rows) * (before.bytes_a_row - after.bytes_a_row) / 1e9
        saved_kernels += before.kernels - after.kernels
    return {
        "kernels": eager["operators"] - saved_kernels,
        "traffic_gb": round(eager["traffic_gb"] - saved_gb, 1),
    }
