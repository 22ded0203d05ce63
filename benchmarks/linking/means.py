"""Prints a model's row of the README: its means in linking unseen mentions, and in relatedness.

No name of the recipe's sources counts as unseen, whether or not the model was trained on them. So
all rows have the same mentions, and a plain model's needs no training.
"""

import argparse
import json
import logging
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from benchmarks.annotators.__main__ import percentages
from benchmarks.corpus import build_here
from benchmarks.linking.tasks import TASKS
from keblm_ray.evaluation.comparison import EvalModel, names_in_tables
from keblm_ray.model.loader import SavedModel
from keblm_ray.pretrain.driver import open_run
from keblm_ray.pretrain.plan import plan_tables, table_builds
from keblm_ray.tasks.evaluator import held_out_names
from keblm_ray.tasks.grid import load_evaluators

RECIPE = TASKS.parent / "linker.yaml"
SETS = (
    *("ncbi-disease", "bc5cdr-disease", "gsc-plus", "psytar", "askapatient"),
    *("ehr-rel", "umnsrs-similarity", "umnsrs-relatedness"),
)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linking.means", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="one for each seed, or none for TF-IDF")
    add("--split", default="dev", choices=["dev", "test"])
    add("--out", type=Path, default=Path("runs/means"), help="keeps the tables and the answers")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("keblm_ray").setLevel(logging.INFO)

    recipe, run = open_run(str(RECIPE), [], str(options.out))
    tables = plan_tables(recipe, run, run.metadata())
    build_here(table_builds(tables).values())
    tasks = load_evaluators([str(TASKS / f"suite/{name}.yaml") for name in SETS], options.split)
    known = names_in_tables([source.folder for source in tables.values()], held_out_names(tasks))
    saved = map(SavedModel.from_pretrained, options.models)
    seeds = [EvalModel(model.name, model, model.pooling, run.answers) for model in saved]
    seeds = seeds or [EvalModel("TF-IDF", None, "first", run.answers)]
    for seed in seeds:
        seed.predict(tasks)

    by_metric = defaultdict(list)
    for task in (task.with_known_names(known) for task in tasks):
        score = task.score(*(seed.predictions(task) for seed in seeds))[task.main_metric]
        by_metric[task.main_metric].append(score)
        print(json.dumps({"set": task.name, **percentages({task.main_metric: score})}))
    means = {metric: fmean(scores) for metric, scores in by_metric.items()}
    print(json.dumps({"set": "mean", **percentages(means)}))


if __name__ == "__main__":
    main()
