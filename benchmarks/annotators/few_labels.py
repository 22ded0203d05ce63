"""Fine-tunes models on a few of NCBI-disease's sentences, and scores `annotate --tagger`.

Every model gets the same draws and the default settings. A row for `predict` scores a tagger's own
spans, without the dictionary. It prints JSON Lines. The last has the means, and the first model's
lead over the other rows with its paired 95% interval.
"""

import argparse
import json
import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import keblm_ray
from benchmarks.annotators.__main__ import percentages
from benchmarks.linking.tasks import TASKS
from keblm_ray.evaluation.annotating import annotate_split
from keblm_ray.evaluation.bootstrap import compare_predictions
from keblm_ray.store import Location
from keblm_ray.tasks.evaluator import Evaluator
from keblm_ray.tasks.grid import load_task


def write_draw(draw: int, sentences: int, folder: Path) -> Path:
    """Writes a task of tagging whose only file has that many training sentences."""
    task = load_task(Location.of(TASKS / "small/ncbi-disease-raw-tagging.yaml"), ["test=null"])
    parts = [part for text in task.read().splits["train"] for part in text.parts_as_documents()]
    rows = (
        {"id": part.id, "text": part.text, "spans": [span._asdict() for span in part.spans]}
        for part in random.Random(draw).sample(parts, sentences)
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (file := folder / "task.yaml").write_text(f"task: tagging\ntrain: train.jsonl\nseed: {draw}\n")
    return file


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.annotators.few_labels", description=__doc__
    )
    add = parser.add_argument
    add("out", type=Path, help="the folder for the draws and the taggers")
    add("--model", action="append", required=True, help="the first also links")
    add("--sentences", type=int, default=100)
    add("--draws", type=int, default=5)
    add("--split", default="dev", choices=["dev", "test"])
    add("--precision", default="fp32")
    options = parser.parse_args()
    scored = Location.of(TASKS / "suite/ncbi-disease-annotation.yaml")
    task = load_task(scored, ["test=null"] if options.split == "dev" else [])
    evaluator = Evaluator(task, task.read(), options.split)
    linker = keblm_ray.load(options.model[0], precision=options.precision)
    texts = [example.text for example in evaluator.data.splits[options.split]]
    predictions = defaultdict(list)
    for draw in range(options.draws):
        file = write_draw(draw, options.sentences, options.out / f"{options.sentences}-{draw}")
        for number, model in enumerate(options.model):
            out, precision = file.with_name(f"tagger-{number}"), f"precision={options.precision}"
            finetune = ["finetune", str(file), precision, "--model", model, "--out", str(out)]
            subprocess.run([sys.executable, "-m", "keblm_ray", *finetune], check=True, stdout=2)
            tagger = keblm_ray.load(out, precision=options.precision)
            tagged = [
                [vars(span) | {"concept_id": None} for span in one] for one in tagger.predict(texts)
            ]
            for name, spans in (
                (model, annotate_split(evaluator, linker, tagger)),
                (f"{model}, predict", tagged),
            ):
                predictions[name].append(spans)
                print(
                    json.dumps(
                        {"draw": draw, "model": name, **percentages(evaluator.score(spans))}
                    ),
                    flush=True,
                )
    (first, ours), *others = predictions.items()
    summary = {first: percentages(evaluator.score(*ours))}
    for name, theirs in others:
        leads = compare_predictions(evaluator, ours, theirs)
        summary[name] = percentages(evaluator.score(*theirs), leads)
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
