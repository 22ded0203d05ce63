"""Prepares and streams 130 million descriptions and 5 million abstracts, in parts that resume.

Each part has a process and a Ray of its own. A journal in the folder keeps their time and memory.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from benchmarks import paper
from benchmarks.generate import write_pubmed, write_umls
from benchmarks.watching import Usage, watched
from keblm_ray.cluster.connection import connected
from keblm_ray.cluster.parallel import run_parallel
from keblm_ray.data.shards import run_builds
from keblm_ray.data.stream import Stream
from keblm_ray.pretrain import pipeline
from keblm_ray.store import Location

ABSTRACTS = 5_000_000
STAGES = {"descriptions": "umls", "consolidate": "pubmed"}
EXAMPLES_IN_A_PART = {"descriptions": 20_000_000, "consolidate": 1_000_000}
"""An epoch is streamed in parts of this many examples, which take about ten minutes each."""


class Journal(BaseModel):
    scale: float
    usage: dict[str, Usage] = {}
    """Holds each part's time and memory, including the attempts that were interrupted."""
    done: list[str] = []


def run(folder: Path, scale: float) -> Iterator[dict[str, object]]:
    root = Location.of(folder)
    parts = Parts(root / "journal.json", scale)
    concepts, abstracts = (
        max(paper.FEW, round(size * scale)) for size in (paper.CONCEPTS, ABSTRACTS)
    )
    parts.run("generate umls", partial(write_umls, folder / "sources/umls", concepts))
    parts.run("generate pubmed", partial(write_pubmed, folder / "sources/pubmed", abstracts))
    for name in STAGES:
        prepared = parts.run(f"prepare {name}", partial(_prepare, root, name))
        stage = paper.stage_of(paper.open_plan(root), name)
        examples, batch_size = stage.store.counts().train, stage.objective.batch_size
        steps, at_once = max(1, examples // batch_size), EXAMPLES_IN_A_PART[name] // batch_size
        streamed = [
            parts.run(
                f"stream {name} from step {start}",
                partial(_stream, root, name, start, min(steps, start + at_once)),
            )
            for start in range(0, steps, at_once)
        ]
        yield {
            "stage": name,
            "examples": examples,
            "prepare": prepared.as_line(),
            "stream": sum(streamed, Usage()).as_line(),
        }


class Parts:
    def __init__(self, file: Location, scale: float) -> None:
        self.file, self.journal = file, Journal(scale=scale)
        if file.exists():
            self.journal = Journal.model_validate_json(file.read_bytes())
        if self.journal.scale != scale:
            raise SystemExit(f"{file.parent} was begun with --scale {self.journal.scale:g}.")

    def run(self, name: str, action: Callable[[], object]) -> Usage:
        earlier = self.journal.usage.get(name, Usage())

        def note(usage: Usage) -> None:
            self.journal.usage[name] = earlier + usage
            self._save()

        if name not in self.journal.done:
            print(f"Next: {name}.", file=sys.stderr)
            watched(action, note)
            self.journal.done.append(name)
            self._save()
        return self.journal.usage[name]

    def _save(self) -> None:
        self.file.write_bytes(self.journal.model_dump_json(indent=2).encode())


def _prepare(root: Location, name: str) -> None:
    plan, source = paper.open_plan(root), STAGES[name]
    with connected():
        pipeline.prepare({source: plan.tables[source]}, plan.run)
        builds = [build for dataset, build in plan.example_builds().items() if dataset == name]
        run_builds(builds, run_parallel)


def _stream(root: Location, name: str, start: int, stop: int) -> None:
    stage = paper.stage_of(paper.open_plan(root), name)
    with connected():
        source = Stream.of(stage, start, stop, workers=1)
        [iterator] = source.iterators()
        for _ in source.read(iterator):
            pass
