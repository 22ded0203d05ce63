"""Counts a step's operators, waits and bytes on a simulated GPU, beside the stock libraries.

It prints JSON Lines.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.pretended import run_with_shim

STAGES = ("consolidate", "descriptions", "synonyms", "relations", "mentions", "joint", "inference")


def main(options: argparse.Namespace) -> None:
    from benchmarks.contenders import random_stages
    from benchmarks.counted import counted_step

    with TemporaryDirectory() as folder:
        stages = random_stages(Path(folder), options.size, precision=options.precision)
        for name in options.stages:
            stage = stages["consolidate" if name == "inference" else name]
            print(json.dumps(counted_step(name, stage, options.compile)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.cuda_counts", description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--size", choices=["base", "tiny"], default="base", help="of the BERT")
    parser.add_argument("--precision", choices=["bf16", "fp16", "fp32"], default="bf16")
    parser.add_argument("--compile", action="store_true", help="add it compiled, and in 8 bits")
    options = parser.parse_args()
    run_with_shim(lambda: main(options))
