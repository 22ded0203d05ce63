"""Prepares and streams generated files, in a child process whose memory is measured."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.generate import write_pubmed, write_umls

OBJECT_STORE = 512 << 20
BATCH_SIZES = {"descriptions": 2048, "relations": 128, "synonyms": 256, "consolidate": 256}


def measure(
    stages: list[str], concepts: int, per_concept: int, abstracts: int
) -> dict[str, object]:
    """Prepares all of `stages`, and streams one epoch of the first."""
    cap_object_store()
    with TemporaryDirectory() as folder:
        with _process() as pool:
            pool.submit(write_umls, Path(folder, "umls"), concepts).result()
            pool.submit(write_pubmed, Path(folder, "pubmed"), abstracts).result()
        with _process() as pool:
            job, peak = pool.submit(_prepare_and_stream, Path(folder), stages, per_concept), 0
            while wait([job], timeout=1).not_done:
                peak = max(peak, memory_of_children())
            return job.result() | {"peak_memory_mb": round(peak / 1e6)}


def cap_object_store() -> None:
    """Caps Ray's object store in child processes. Ray reads the cap once, as it is imported."""
    os.environ["RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES"] = str(OBJECT_STORE)


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def memory_of_children() -> int:
    """Returns the bytes that all descendants of this process use, counting shared pages once."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with (
            suppress(FileNotFoundError, ProcessLookupError),
            Path(f"/proc/{child.pid}/smaps_rollup").open() as file,
        ):
            total += sum(int(line.split()[1]) << 10 for line in file if line.startswith("Pss:"))
    return total


def _prepare_and_stream(folder: Path, stages: list[str], per_concept: int) -> dict[str, object]:
    os.dup2(2, 1)  # Standard output is for the results.
    import ray

    from benchmarks.corpus import TOKENIZER
    from benchmarks.inputs import stream
    from keblm_ray.cluster.connection import connected
    from keblm_ray.cluster.parallel import run_parallel
    from keblm_ray.data.shards import run_builds
    from keblm_ray.pretrain import pipeline
    from keblm_ray.pretrain.plan import make_plan
    from keblm_ray.runs.folder import RunFolder
    from keblm_ray.runs.recipe import Recipe
    from keblm_ray.store import Location

    *adapters, consolidate = ({"objective": k, "batch_size": n} for k, n in BATCH_SIZES.items())
    adapters[0]["per_concept"] = per_concept
    recipe = {
        "backbone": TOKENIZER,
        "method": "keblm",
        "sources": {
            kind: {"format": kind, "path": str(folder / kind)} for kind in ("umls", "pubmed")
        },
        "adapters": {adapter["objective"]: adapter for adapter in adapters},
        "consolidate": {"batch_size": consolidate["batch_size"], "replay": 0},
    }
    plan = make_plan(Recipe.model_validate(recipe), RunFolder(Location.of(folder / "run")))
    stage = next(planned for planned in plan.stages if planned.name == stages[0])
    plan.run.open(plan.metadata)
    with connected():
        assert ray.cluster_resources()["object_store_memory"] <= OBJECT_STORE
        # A fixed cost would flatter the ratio, so Ray's processes import torch before the clock.
        run_parallel([stage.objective.example_keys] * 2 * int(ray.cluster_resources()["CPU"]))
        start = time.perf_counter()
        pipeline.prepare(plan.tables, plan.run)
        run_builds([b for name, b in plan.example_builds().items() if name in stages], run_parallel)
        prepared = time.perf_counter()
        tokens = stream(stage, plan.steps(stage))
        streamed = time.perf_counter()

    wanted = [planned for planned in plan.stages if planned.name in stages]
    return {
        "rows": {k: n for source in plan.tables.values() for k, n in source.counts().rows.items()},
        "examples": {planned.name: planned.store.counts().train for planned in wanted},
        "prepare_seconds": round(prepared - start, 1),
        "stream_seconds": round(streamed - prepared, 1),
        "tokens": tokens,
        "tokens_per_second": round(tokens / (streamed - prepared)),
    }
