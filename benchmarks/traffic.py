"""Counts the requests and bytes that preparation costs at an object store."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import paper
from benchmarks.counting_store import CountingStore, Traffic, counting_store
from benchmarks.generate import Texts, write_pubmed, write_umls
from benchmarks.inputs import stream
from keblm_ray.cluster.connection import connected
from keblm_ray.cluster.parallel import run_parallel
from keblm_ray.data import shards
from keblm_ray.data.shards import BuildTask, run_builds
from keblm_ray.pretrain.plan import Plan, table_builds
from keblm_ray.store import Location

Line = dict[str, object]
Run = Callable[[list[BuildTask]], object]

SMALL_PARTITION, SMALL_ROW_GROUP = 256 << 10, 8 << 10
SMALL = {"pubmed": 7000, "umls": 14_000}
"""This many abstracts or concepts fill more small partitions than a phase has tasks."""
STAGES = {"pubmed": ["consolidate"], "umls": ["descriptions", "relations", "synonyms"]}
SAMPLES = {"pubmed": 25, "umls": 10}
"""The paper's data is this many times as large as the sample that the projection counts."""
EPOCH_SAMPLE = 20
"""An epoch is this many times as long as the part of it that is counted."""


def tenfold(scale: float) -> Iterator[Line]:
    """Counts the traffic of an input, and of one ten times as large.

    Partitions are made small so that there are hundreds. Only the ratios apply to real sizes.
    """
    for source, size in SMALL.items():
        counted = []
        for count in (math.ceil(size * scale), 10 * math.ceil(size * scale)):
            with counting_store() as store, small_partitions():
                _upload(store, source, count, in_a_file=135)
                plan = paper.open_plan(store.root, per_concept=4)
                _prepare(plan, STAGES[source][:1], lambda jobs: [job() for job in jobs])
                counted.append(store.take_total())
                yield _sizes(plan, source) | counted[-1].as_line()
        small, large = counted
        ratios = {f"{name}_ratio": count / vars(small)[name] for name, count in vars(large).items()}
        yield {"source": source} | {name: round(ratio, 2) for name, ratio in ratios.items()}


def projection(texts_of: Texts, scale: float) -> Iterator[Line]:
    """Counts the traffic of a sample of the paper's data in real partitions, and scales it up."""
    prepared, streamed = Traffic(), Traffic()
    for source, size in {"pubmed": paper.ABSTRACTS, "umls": paper.CONCEPTS}.items():
        factor = SAMPLES[source] / scale
        in_a_file = math.ceil(paper.ABSTRACTS / paper.PUBMED_FILES)
        with counting_store() as store, connected():
            input_bytes = _upload(store, source, round(size / factor), in_a_file, texts_of)
            plan = paper.open_plan(store.root)
            _prepare(plan, STAGES[source], run_parallel)
            counts = store.take_counts()
            input, rest = counts.pop("sources"), sum(counts.values(), Traffic())
            epoch = _epoch(plan, STAGES[source][0], store)
            yield _sizes(plan, source) | {
                "input_gb": round(input_bytes / 1e9, 3),
                "counted_on_input": input.as_line(),
                "counted_on_the_run": rest.as_line(),
                "epoch": epoch.as_line(),
            }
        # Real records have far more markup than generated ones.
        input_factor = paper.PUBMED_BYTES / input_bytes if source == "pubmed" else factor
        prepared += input.times(input_factor) + rest.times(factor)
        streamed += epoch.times(factor)
    yield {"projected_preparation": prepared.as_line(), "projected_epoch": streamed.as_line()}


@contextmanager
def small_partitions() -> Iterator[None]:
    """Shrinks partitions and row groups, in this process only."""
    earlier = shards.PARTITION_BYTES, shards.ROW_GROUP_BYTES
    shards.PARTITION_BYTES, shards.ROW_GROUP_BYTES = SMALL_PARTITION, SMALL_ROW_GROUP
    try:
        yield
    finally:
        shards.PARTITION_BYTES, shards.ROW_GROUP_BYTES = earlier


def _upload(
    store: CountingStore, source: str, count: int, in_a_file: int, texts_of: Texts | None = None
) -> int:
    """Uploads generated sources, resets the counts, and returns the size of `source` in bytes."""
    counts = {"umls": paper.FEW, "pubmed": paper.FEW, source: count}
    with TemporaryDirectory() as folder:
        write_umls(Path(folder, "umls"), counts["umls"], texts_of)
        write_pubmed(Path(folder, "pubmed"), counts["pubmed"], texts_of, in_a_file)
        Location.of(folder).copy_to(store.root / "sources")
        store.take_counts()
        return sum(Location.of(Path(folder, source)).sizes().values())


def _prepare(plan: Plan, stages: list[str], run: Run) -> None:
    run_builds(table_builds(plan.tables).values(), run)
    run_builds([build for name, build in plan.example_builds().items() if name in stages], run)


def _epoch(plan: Plan, name: str, store: CountingStore) -> Traffic:
    stage = paper.stage_of(plan, name)
    steps = stage.store.counts().train / stage.objective.batch_size
    sample = math.ceil(steps / EPOCH_SAMPLE)
    store.take_counts()
    stream(stage, sample)
    return store.take_total().times(steps / sample)


def _sizes(plan: Plan, source: str) -> Line:
    tables = plan.tables[source]
    examples = paper.stage_of(plan, STAGES[source][0]).store.counts()
    return {
        "source": source,
        "partitions": {"tables": tables.counts().partitions, "examples": len(examples.files)},
        "examples": examples.train,
    }
