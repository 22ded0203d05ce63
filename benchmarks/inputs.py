"""Times the input pipeline against the tokenizer alone on the same texts. Prints JSON Lines.

Rates are in tokens for each second of one core. The pipeline is charged for all CPU time that the
machine uses while it runs.
"""

import argparse
import json
import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import tokenizers

from benchmarks.corpus import DATA_HELP, TOKENIZER, prepared_plan
from keblm_ray.cluster.connection import connected
from keblm_ray.cluster.cost import stage_work
from keblm_ray.data.batches import make_steps
from keblm_ray.data.stream import Stream
from keblm_ray.model.batch import Batch
from keblm_ray.model.tokenizer import Tokenizer, _word_cache
from keblm_ray.runs.recipe import key_of
from keblm_ray.runs.stage import Stage

BATCH_SIZES = {"consolidate": 256, "descriptions": 2048, "synonyms": 256, "relations": 128}
"""These sizes are totals over all workers, as on a node with eight GPUs."""


def machine_seconds() -> float:
    """Returns the CPU time of all cores. A sum over Ray's processes would miss those that ended."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def rate(count_tokens: Callable[[], int], clock: Callable[[], float] = time.process_time) -> float:
    start = clock()
    return count_tokens() / (clock() - start)


def texts_of(stage: Stage, steps: int) -> list[list[str]]:
    """Returns the texts of each call that the pipeline makes to its tokenizer."""
    calls = []

    class Recorder(Tokenizer):
        def __call__(self, texts: list[str], max_length: int) -> Batch:
            calls.append(texts)
            return super().__call__(texts, max_length)

    backbone = replace(stage.backbone, tokenizer=Recorder(**vars(stage.backbone.tokenizer)))
    list(make_steps(replace(stage, backbone=backbone), 0, steps))
    return calls


def tokenize(backend: tokenizers.Tokenizer, calls: list[list[str]]) -> int:
    """Tokenizes by the library's quickest call, and counts the tokens without reading their ids."""
    return sum(sum(map(len, backend.encode_batch_fast(texts))) for texts in calls)


def stream(stage: Stage, steps: int) -> int:
    source = Stream.of(stage, 0, steps, workers=1)
    [iterator] = source.iterators()
    return sum(len(part.batch.ids) for part in source.read(iterator))


def first_pass(stage: Stage) -> int:
    """Counts the tokens of an epoch, up to 200 steps, made here with an empty word cache."""
    _word_cache.cache_clear()
    steps = stage.store.counts().train // stage.objective.batch_size
    return sum(len(step.batch.ids) for step in make_steps(stage, 0, min(steps, 200)))


def compare(stage: Stage, options: argparse.Namespace) -> dict[str, object]:
    steps = math.ceil(options.tokens / stage_work(stage, 0, 1).tokens)
    backend = tokenizers.Tokenizer.from_str(stage.backbone.tokenizer.definition)
    backend.enable_truncation(stage.objective.max_length)
    calls = texts_of(stage, math.ceil(steps / 40))
    alone, ours = np.transpose(
        [
            (
                rate(partial(tokenize, backend, calls)),
                rate(partial(stream, stage, steps), machine_seconds),
            )
            for _ in range(options.repeats)
        ]
    )
    # Streaming repeats the corpus, and so knows every word. Adding a first pass to its cost counts
    # some work twice, and bounds the rate on text that is all new.
    first = rate(partial(first_pass, stage))
    cold = 1 / (1 / median(ours) + 1 / first)
    return {
        "stage": stage.name,
        "tokens_per_core_second": round(median(ours)),
        "tokenizer_alone": round(median(alone)),
        "vs_tokenizer": round(median(ours / alone), 2),
        "repeats": np.round(ours / alone, 2).tolist(),
        "first_pass_without_ray": round(first),
        "cold_at_least": round(cold),
        "cold_vs_tokenizer": round(cold / median(alone), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.inputs", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=DATA_HELP)
    parser.add_argument("--tokens", type=int, default=30_000_000, help="in each repeat")
    parser.add_argument("--repeats", type=int, choices=range(1, 100), metavar="N", default=3)
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    sizes = [f"{key_of(name)}.batch_size={size}" for name, size in BATCH_SIZES.items()]
    with TemporaryDirectory() as folder:
        plan = prepared_plan(options.data, Path(folder), TOKENIZER, *sizes)
        with connected():
            stream(plan.adapters[0], 32)  # Ray's processes start, and import torch.
            for stage in plan.stages:
                print(json.dumps(compare(stage, options)), flush=True)


if __name__ == "__main__":
    main()
