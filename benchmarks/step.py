"""Times whole training steps, and inference, against the stock libraries. Prints JSON Lines."""

import argparse
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks import contenders, measure
from benchmarks.backbones import SIZES
from benchmarks.contenders import Contender, inference_work, random_stages, whole
from benchmarks.corpus import DATA_HELP
from benchmarks.joint import StockJoint, joint_workload
from benchmarks.lengths import Lengths, real_lengths, stored_lengths
from benchmarks.stock import Stock
from benchmarks.workloads import BATCH_SIZES, Workload, slots, text_and_triples, tokens
from keblm_ray.cluster.cost import CARDS, Hardware, StepWork, training_work
from keblm_ray.model.batch import Batch
from keblm_ray.model.device import is_ampere_or_newer
from keblm_ray.runs.stage import Stage
from keblm_ray.train.learners import make_learner
from keblm_ray.train.profiling import peak_bytes, seconds

STAGES = ("consolidate", "descriptions", "synonyms", "relations", "mentions", "joint", "inference")
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass
class Entry:
    """Holds a contender with its batches, and the tokens and seconds of each repeat."""

    contender: Contender
    batches: list[Batch]
    size: Callable[[Batch], int] = tokens
    """The contender's memory grows with this measure of a batch."""
    repeats: list[tuple[int, float]] = field(default_factory=list)

    def warm_up(self, device: torch.device) -> int:
        """Compiles, makes the optimizer's state, and returns the bytes of the largest step."""
        smallest, *_, largest = sorted(self.batches, key=self.size)
        # A GPU also plans its kernels for each shape.
        self.contender.run(self.batches if device.type == "cuda" else [smallest])
        peak = peak_bytes(partial(self.contender.run, [largest]), device)
        return self.contender.bytes_held() + peak

    def time(self, chosen: slice, device: torch.device) -> None:
        batches = self.batches[chosen]
        taken = seconds(partial(self.contender.run, batches), device)
        self.repeats.append((tokens(*batches), taken))

    @property
    def rate(self) -> float:
        return np.divide(*np.sum(self.repeats, axis=0)).item()

    @property
    def spread(self) -> float:
        rates = [count / taken for count, taken in self.repeats]
        return (np.ptp(rates) / np.median(rates)).item()


def workload_of(
    name: str, stage: Stage, lengths: Lengths, device: str, steps: int, scale: int = 1
) -> Workload:
    sizes = {kind: scale * size for kind, size in BATCH_SIZES[device].items()}

    def of(kind: str, masked: bool) -> Workload:
        size, tokenizer = sizes[kind], stage.backbone.tokenizer
        return Workload.of(lengths[kind], size, steps, tokenizer, masked, kind == "mentions")

    if name == "joint":
        return joint_workload(stage, lengths, sizes[name], steps)
    if name == "inference":
        return of("synonyms", masked=False) + of("consolidate", masked=False)
    return of(name, masked=stage.objective.loss.masked_share > 0)


def entries_of(
    name: str, stage: Stage, workload: Workload, options: argparse.Namespace
) -> dict[str, Entry]:
    device, entries = options.device, {}
    contender = contenders.inference if name == "inference" else contenders.training
    for key, settings in our_settings(name, options).items():
        learner = make_learner(stage.with_settings(**settings), device)
        if key != "int8" or learner.fused.training_products:  # Otherwise it would stay exact.
            entries[key] = Entry(contender(learner), workload.drawn)
    # On short texts, SDPA is faster than taking the padding off. The faster of the two counts.
    for unpads in (False, True) if is_ampere_or_newer(device) else (False,):
        if name == "joint":
            stock, grouped = (StockJoint(stage, device, apart, unpads) for apart in (False, True))
        else:
            stock = grouped = Stock(stage, device, unpads)  # type: ignore[assignment]
        suffix = "_unpadded" * unpads
        entries[f"stock{suffix}"] = Entry(contender(stock), workload.drawn, size=slots)
        entries[f"grouped{suffix}"] = Entry(contender(grouped), workload.grouped, size=slots)
    return entries


def our_settings(name: str, options: argparse.Namespace) -> dict[str, dict[str, bool]]:
    ways = {"ours": {"compile": False, "int8": False}}
    if options.compile and name != "inference":
        ways["compiled"] = {"compile": True, "int8": False}
    if options.int8 and name != "joint":
        ways["int8"] = {"compile": options.device.type == "cuda", "int8": True}
    return ways


def compare(name: str, stage: Stage, workload: Workload, options: argparse.Namespace) -> dict:
    device, repeats = options.device, options.repeats
    entries = entries_of(name, stage, workload, options)
    memory = {key: entry.warm_up(device) for key, entry in entries.items()}
    for repeat in range(repeats):
        for key in np.roll(list(entries), repeat):
            entries[key].time(slice(repeat, None, repeats), device)

    def fastest(baseline: str) -> str:
        keys = (key for key in entries if key.startswith(baseline))
        return max(keys, key=lambda key: entries[key].rate)

    def speed(key: str) -> dict[str, object]:
        rate = entries[key].rate
        figures: dict[str, object] = {"tokens_per_second": round(rate)}
        for baseline in ("stock", "grouped"):
            figures[f"vs_{baseline}"] = round(rate / entries[fastest(baseline)].rate, 2)
        if options.hardware and name != "inference":
            settled = stage.with_settings(**our_settings(name, options)[key])
            figures["predicted"] = predicted(settled, workload, options.hardware)
        if options.profile:
            run = partial(entries[key].contender.run, workload.drawn[:2])
            figures["profile"] = measure.operator_shares(run, device)
        return figures

    flop = sum(
        (inference_work(stage, b) if name == "inference" else training_work(stage, whole(b))).flop
        for b in workload.drawn
    )
    real, product_rate = (
        tokens(*workload.drawn),
        measure.product_rate(device, DTYPES[options.precision]),
    )
    passes = [part for batch in workload.grouped for part in text_and_triples(batch)]
    return {
        "stage": name,
        **speed("ours"),
        **{key: speed(key) for key in ("compiled", "int8") if key in entries},
        "all_tokens_per_second": {key: round(entry.rate) for key, entry in entries.items()},
        "spread": {key: round(entry.spread, 3) for key, entry in entries.items()},
        "peak_memory_mb": {key: round(size / 1e6) for key, size in memory.items()},
        "memory_vs_stock": round(memory["ours"] / memory[fastest("stock")], 2),
        "matmul_share": round(flop / real * entries["ours"].rate / product_rate, 2),
        "matmul_gflops": round(product_rate / 1e9),
        "mflop_per_token": round(flop / real / 1e6, 1),
        "real_tokens": {
            "stock": round(real / slots(*workload.drawn), 2),
            "grouped": round(tokens(*passes) / slots(*passes), 2),
        },
    }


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
        default=3 if device.type == "cpu" else 4,
        help="in each repeat",
    )
    parser.add_argument(
        "--scale", type=int, choices=range(1, 100), metavar="N", default=1, help="of the batches"
    )
    parser.add_argument("--compile", action="store_true", help="time our step compiled too")
    parser.add_argument("--activation-checkpointing", action="store_true", help="as the key does")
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
    settings = {key: getattr(options, key) for key in ("precision", "activation_checkpointing")}
    machine = {"device": measure.device_name(options.device), "size": options.size, **settings}
    with TemporaryDirectory() as folder:
        stages = random_stages(Path(folder), options.size, **settings)
        for name in options.stages:
            stage = stages["consolidate" if name == "inference" else name]
            steps = options.repeats * options.steps
            workload = workload_of(name, stage, lengths, options.device.type, steps, options.scale)
            torch.compiler.reset()  # It keeps only eight graphs of a function.
            line = compare(name, stage, workload, options)
            print(json.dumps(line | machine), flush=True)


if __name__ == "__main__":
    main()
