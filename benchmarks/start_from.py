"""Compares `start_from` with a run from nothing, when HPO gains a tenth of its concepts.

Each seed has three runs with the default settings: `earlier` on HPO without that tenth, `whole` on
all of it from nothing, and `continued` on all of it from `earlier`. The models then link synonyms
that no run has read to the preferred names of all concepts. The stages train in this process.
"""

import argparse
import csv
import gzip
import os
import re
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import torch
import torch.distributed as dist
import yaml

from benchmarks.corpus import FILES, TOKENIZER, build_here
from keblm_ray.config.settings import override, validate
from keblm_ray.data.batches import held_out_batches, make_steps
from keblm_ray.evaluation.commands import compare
from keblm_ray.pretrain.plan import make_plan, table_builds
from keblm_ray.pretrain.publish import publish_model
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.recipe import Recipe
from keblm_ray.sources.obo import Obo
from keblm_ray.store import Location, hashes

NEW_ONE_IN = 10
UNSEEN_ONE_IN = {"new": 2, "old": 5}
"""The tasks take this share of the synonyms. The new concepts are few, and so give more."""


def write_data(ontology: Path, folder: Path, draw: int) -> None:
    """Writes both releases, and a task for the new concepts and for the old."""

    def one_in(count: int, texts: Sequence[str]) -> set[str]:
        draws = hashes(pa.array(texts), salt=f"release {draw}")
        return {text for text, number in zip(texts, draws, strict=True) if number % count == 0}

    (folder / "tasks").mkdir(parents=True, exist_ok=True)
    text = gzip.decompress(ontology.read_bytes()).decode()
    (folder / "later.obo").write_text(text)
    tables = Obo(path=str(folder / "later.obo")).read(names_only=True).tables
    preferred = {row["concept_id"]: row["name"] for row in tables["concepts"].to_pylist()}
    new = one_in(NEW_ONE_IN, list(preferred))

    ids = ((re.match(r"\[Term]\nid: (\S+)", stanza), stanza) for stanza in text.split("\n\n"))
    lines = "\n\n".join(stanza for id, stanza in ids if not id or id[1] not in new).split("\n")
    kept = (line for line in lines if not (line.startswith("is_a: ") and line.split()[1] in new))
    (folder / "earlier.obo").write_text("\n".join(kept))

    names = [(row["name"], row["concept_id"]) for row in tables["names"].to_pylist()]
    for task, count in UNSEEN_ONE_IN.items():
        rows = [(n, id) for n, id in names if n != preferred[id] and (id in new) == (task == "new")]
        unseen = one_in(count, [name for name, _ in rows])
        with (folder / f"tasks/{task}.csv").open("w", newline="") as file:
            chosen = (row for row in rows if row[0] in unseen)
            csv.writer(file).writerows([("mention", "concept_id"), *chosen])
        dictionary = {"format": "obo", "path": "../later.obo", "scopes": []}
        keys = {"task": "linking", "format": "table", "dev": f"{task}.csv"}
        (folder / f"tasks/{task}.yaml").write_text(
            yaml.safe_dump(keys | {"dictionary": dictionary})
        )


def train_run(folder: Path, name: str, release: str, overrides: Sequence[str]) -> int:
    """Trains the stages that are not done, publishes the model, and returns the run's steps."""
    from keblm_ray.train.loop import train  # DeepSpeed reads the environment as it is imported.

    fields = {
        "backbone": TOKENIZER,
        "sources": {"hpo": {"format": "obo", "path": str(folder / f"{release}.obo")}},
        "adapters": {key: {"objective": key} for key in ("descriptions", "relations", "synonyms")},
        "evaluate": str(folder / "tasks"),
        "exclude_task_names": True,
    }
    run = RunFolder(Location.of(folder / name))
    plan = make_plan(validate(Recipe, override(fields, overrides)), run)
    run.open(plan.metadata)
    if plan.start:
        plan.start.copy_weights()
    build_here(table_builds(plan.tables).values())
    build_here(plan.example_builds().values())
    for stage in (stage for stage in plan.stages if not stage.is_done):
        steps = plan.steps(stage)
        batches = (step.split(1)[0] for step in make_steps(stage, 0, steps))
        unscored = stage.with_settings(score_every=steps, checkpoint_minutes=60)
        train(unscored, steps, batches, held_out_batches(stage), torch.device("cpu"))
    publish_model(plan)
    return sum(map(plan.steps, plan.stages))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"a folder with {FILES['obo']}")
    parser.add_argument("out", type=Path, help="a folder for the runs, which are reused")
    parser.add_argument("overrides", nargs="*", help="keys of the continued runs, as KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--draw", type=int, default=0, help="chooses the concepts and synonyms")
    arguments = parser.parse_args()
    folder, steps = arguments.out.resolve(), {}
    write_data(arguments.data / FILES["obo"], folder, arguments.draw)

    os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    with TemporaryDirectory() as scratch:
        dist.init_process_group("gloo", f"file://{scratch}/rendezvous", rank=0, world_size=1)
        for seed in arguments.seeds:
            start = f"start_from={folder}/earlier-{seed}", *arguments.overrides
            for name, keys in {"earlier": (), "whole": (), "continued": start}.items():
                release = "earlier" if name == "earlier" else "later"
                steps[name] = train_run(folder, f"{name}-{seed}", release, [f"seed={seed}", *keys])
        dist.destroy_process_group()

    print("Steps:", ", ".join(f"{name} {count:,}" for name, count in steps.items()))
    models = {name: [f"{folder}/{name}-{seed}" for seed in arguments.seeds] for name in steps}
    tasks, out = [str(folder / "tasks")], Location.of(folder / "scores")
    for other in ("whole", "earlier"):
        found = compare(tasks, models["continued"], models[other], "dev", out, nullcontext)  # type: ignore[arg-type]
        for score in found.scores:
            gain = [f"{100 * x:+.1f}" for x in (score.gain.mean, score.gain.low, score.gain.high)]
            print(
                f"{score.count:,} synonyms of {score.task} concepts: continued {score.model:.1%}, "
                f"{other} {score.baseline:.1%}, difference {gain[0]} ({gain[1]} to {gain[2]})"
            )


if __name__ == "__main__":
    main()
