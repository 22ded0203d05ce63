"""Scores the output of `keblm annotate` on a split of an annotation task. Prints JSON Lines.

So it scores any way of annotating, such as a tagger with a fine-tuned linker's own dictionary.
"""

import argparse
import json
from pathlib import Path

from keblm_ray.store import Location
from keblm_ray.tasks.evaluator import Evaluator
from keblm_ray.tasks.grid import load_task


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linking.annotation", description=__doc__)
    parser.add_argument("task", help="a task file with `task: annotation`")
    parser.add_argument("split", choices=["dev", "test"])
    parser.add_argument("annotations", type=Path, help="the JSON Lines, with the split's ids")
    options = parser.parse_args()
    task = load_task(Location.of(options.task), ["test=null"] if options.split == "dev" else [])
    evaluator = Evaluator(task, task.read(), options.split)
    with options.annotations.open(encoding="utf-8") as lines:
        by_id = {document["id"]: document["spans"] for document in map(json.loads, lines)}
    found = [by_id[example.id] for example in evaluator.data.splits[options.split]]
    accepted = [[span for span in spans if span["decision"] == "accept"] for spans in found]
    for name, predictions in (("all", found), ("accepted", accepted)):
        hits, gold, predicted, *_ = evaluator.counts(predictions).sum((0, 1))
        scores = {"precision": hits / max(predicted, 1), "recall": hits / gold}
        scores |= evaluator.score(predictions)
        print(json.dumps({"spans": name} | {key: round(100 * x, 1) for key, x in scores.items()}))


if __name__ == "__main__":
    main()
