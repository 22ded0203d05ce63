"""One step of the step benchmark, on the pretended GPU."""

from collections.abc import Callable

import torch

from benchmarks import contenders
from benchmarks.joint import StockJoint
from benchmarks.lengths import stored_lengths
from benchmarks.pretended.device import GPU, pretending
from benchmarks.step import workload_of
from benchmarks.stock import Stock
from keblm_ray.runs.stage import Stage
from keblm_ray.train.learners import Learner, make_learner


def counted_step(name: str, stage: Stage) -> dict[str, object]:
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
            "traffic_gb": round(counts.traffic / 1e9, 1),
            "peak_memory_gb": round(counts.peak_bytes / 1e9, 2),
        }

    stock = count(StockJoint if name == "joint" else Stock)
    return {"stage": name, "tokens": len(batch.ids), **count(make_learner), "stock": stock}
