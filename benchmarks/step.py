"""Times whole training steps, and inference, against the stock libraries. Prints JSON Lines."""

import argparse
import json
import re
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks import contenders, measure
from benchmarks.backbones import SIZES
from benchmarks.contenders import inference_work, random_stages, whole
from benchmarks.corpus import DATA_HELP
from benchmarks.joint import StockJoint, joint_workload
from benchmarks.lengths import Lengths, real_lengths, stored_lengths
from benchmarks.stock import Stock
from benchmarks.workloads import BATCH_SIZES, Workload, slots, text_and_triples, tokens
from keblm_ray.cluster.cost import CARDS, Hardware, StepWork, training_work
from keblm_ray.runs.stage import Stage
from keblm_ray.train.learners import make_learner
from keblm_ray.train.profiling import peak_bytes, seconds

STAGES = ("consolidate", "descriptions", "synonyms", "relations", "mentions", "joint", "inference")
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def workload_of(name: str, stage: Stage, lengths: Lengths, device: str, steps: int) -> Workload:
    def of(kind: str, masked: bool) -> Workload:
        size, tokenizer = BATCH_SIZES[device][kind], stage.backbone.tokenizer
        return Workload.of(lengths[kind], size, steps, tokenizer, masked, kind == "mentions")

    if name == "joint":
        return joint_workload(stage, lengths, BATCH_SIZES[device][name], steps)
    if name == "inference":
        return of("synonyms", masked=False) + of("consolidate", masked=False)
    return of(name, masked=stage.objective.loss.masked_share > 0)


def compare(name: str, stage: Stage, workload: Workload, options: argparse.Namespace) -> dict:
    device, repeats = options.device, options.repeats
    contender = contenders.inference if name == "inference" else contenders.training
    ours = contender(make_learner(stage.with_settings(int8=False), device))
    if name == "joint":
        stock, grouped = (contender(StockJoint(stage, device, apart)) for apart in (False, True))
    else:
        stock = grouped = contender(Stock(stage, device))
    entries = {
        "ours": (ours, workload.drawn),
        "stock": (stock, workload.drawn),
        "grouped": (grouped, workload.grouped),
    }
    if options.int8 and name != "joint":
        rounding = make_learner(stage.with_settings(int8=True), device)
        if rounding.fused.training_products:  # Otherwise this machine would stay exact.
            entries["int8"] = contender(rounding), workload.drawn

    memory = {}
    for key, (entrant, batches) in entries.items():
        smallest, *_, largest = sorted(batches, key=tokens if key in ("ours", "int8") else slots)
        # Compiles, and makes the optimizer's state. A GPU also plans its kernels for each shape.
        entrant.run(batches if device.type == "cuda" else [smallest])
        memory[key] = entrant.bytes_held() + peak_bytes(partial(entrant.run, [largest]), device)

    times: dict[str, list[float]] = {key: [] for key in entries}
    for repeat in range(repeats):
        for key in np.roll(list(entries), repeat):
            entrant, batches = entries[key]
            times[key].append(seconds(partial(entrant.run, batches[repeat::repeats]), device))

    rate = {key: tokens(*batches) / sum(times[key]) for key, (_, batches) in entries.items()}
    real = tokens(*workload.drawn)
    rates = {
        key: [tokens(*batches[i::repeats]) / times[key][i] for i in range(repeats)]
        for key, (_, batches) in entries.items()
    }
    flop = sum(
        (inference_work(stage, b) if name == "inference" else training_work(stage, whole(b))).flop
        for b in workload.drawn
    )
    product_rate = measure.product_rate(device, DTYPES[options.precision])
    passes = [part for batch in workload.grouped for part in text_and_triples(batch)]
    line = {
        "stage": name,
        "tokens_per_second": round(rate["ours"]),
        "vs_stock": round(rate["ours"] / rate["stock"], 2),
        "vs_grouped": round(rate["ours"] / rate["grouped"], 2),
        "spread": {
            key: round(np.ptp(values) / np.median(values), 3) for key, values in rates.items()
        },
        "peak_memory_mb": {key: round(size / 1e6) for key, size in memory.items()},
        "memory_vs_stock": round(memory["ours"] / memory["stock"], 2),
        "matmul_share": round(flop / sum(times["ours"]) / product_rate, 2),
        "matmul_gflops": round(product_rate / 1e9),
        "mflop_per_token": round(flop / real / 1e6, 1),
        "real_tokens": {
            "stock": round(real / slots(*workload.drawn), 2),
            "grouped": round(tokens(*passes) / slots(*passes), 2),
        },
    }
    if "int8" in rate:
        ratios = {f"vs_{key}": rate["int8"] / rate[key] for key in ("stock", "grouped", "ours")}
        line["int8"] = {key: round(ratio, 2) for key, ratio in ratios.items()}
    if options.hardware and name != "inference":
        line["predicted"] = predicted(stage, workload, options.hardware)
    if options.profile:
        line["profile"] = measure.operator_shares(
            partial(ours.run, workload.drawn[::repeats]), device
        )
    return line


def predicted(stage: Stage, workload: Workload, hardware: Hardware) -> dict[str, int]:
    """Returns the speed and memory that `keblm plan --hardware` would predict for these batches."""
    works = [training_work(stage, whole(batch)) for batch in workload.drawn]
    size = stage.objective.batch_size
    cost = hardware.step_cost(stage, [StepWork(size, work) for work in works], workers=1)
    return {
        "tokens_per_second": round(tokens(*workload.drawn) / (len(works) * cost.seconds)),
        "peak_memory_mb": round(cost.peak_bytes / 1e6),
    }


def card_of(device: torch.device) -> str | None:
    words = re.split(r"\W", measure.device_name(device))
    return next((word for word in words if word in CARDS), None)


def parse_options() -> argparse.Namespace:
    device = measure.best_device()
    parser = argparse.ArgumentParser("python -m benchmarks.step", description=__doc__)
    parser.add_argument("--data", type=Path, help=f"{DATA_HELP}; by default, stored lengths")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--size", choices=SIZES, default="base", help="the random backbone")
    parser.add_argument("--precision", choices=DTYPES, default=measure.fastest_precision(device))
    parser.add_argument("--repeats", type=int, choices=range(2, 100), metavar="N", default=3)
    parser.add_argument(
        "--steps",
        type=int,
        choices=range(1, 1000),
        metavar="N",
        default=3 if device.type == "cpu" else 12,
        help="in each repeat",
    )
    parser.add_argument("--compile", action="store_true", help="our layers, as the setting does")
    parser.add_argument("--activation-checkpointing", action="store_true", help="likewise")
    parser.add_argument("--int8", action="store_true", help="time our step in 8 bits too")
    parser.add_argument("--profile", action="store_true", help="add our slowest operators")
    parser.add_argument(
        "--hardware",
        type=Hardware.parse,
        default=card_of(device),
        help="add the prediction for this card; by default for the one in use",
    )
    options = parser.parse_args(namespace=argparse.Namespace(device=device))
    if options.size == "modernbert":  # It has no heads for joint pretraining.
        options.stages = [name for name in options.stages if name != "joint"]
    return options


def main() -> None:
    options = parse_options()
    lengths = real_lengths(options.data) if options.data else stored_lengths()
    settings = {
        key: getattr(options, key) for key in ("precision", "compile", "activation_checkpointing")
    }
    machine = {"device": measure.device_name(options.device), "size": options.size, **settings}
    with TemporaryDirectory() as folder:
        stages = random_stages(Path(folder), options.size, **settings)
        for name in options.stages:
            stage = stages["consolidate" if name == "inference" else name]
            steps = options.repeats * options.steps
            workload = workload_of(name, stage, lengths, options.device.type, steps)
            line = compare(name, stage, workload, options)
            print(json.dumps(line | machine), flush=True)


if __name__ == "__main__":
    main()
