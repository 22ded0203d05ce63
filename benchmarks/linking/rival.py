"""Trains a run's backbone with sentence-transformers, on its synonyms and for as long as it took.

The folder that this writes can be the `--baseline` of `keblm compare`.
"""

import argparse
import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.linking.contenders import ENVIRONMENTS, python_of
from keblm_ray.objectives.synonyms import SynonymsInfoNCE
from keblm_ray.pretrain.driver import open_run
from keblm_ray.pretrain.plan import make_plan


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linking.rival", description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run with contrastive synonyms")
    parser.add_argument("out", type=Path)
    parser.add_argument("--environments", type=Path, default=ENVIRONMENTS)
    options = parser.parse_args()

    recipe, run = open_run(str(options.run / "recipe.yaml"), [], None)
    stages = make_plan(recipe, run).stages
    synonyms = next(stage for stage in stages if isinstance(stage.objective, SynonymsInfoNCE))
    pairs = synonyms.store.train(np.arange(synonyms.store.counts().train))
    results = [stage.result() for stage in stages]
    started = min(result.started for result in results)
    finished = max(result.finished for result in results)
    job = {
        "model": recipe.backbone,
        "pairs": pairs.select(["first", "second"]).to_pydict(),
        "batch_size": synonyms.objective.batch_size,
        "max_length": synonyms.objective.max_length,
        "seed": recipe.seed,
        "seconds": finished - started,
    }
    python = python_of("sentence-transformers", options.environments)
    script = Path(__file__).with_name("rival_training.py")
    with TemporaryDirectory() as scratch:
        (file := Path(scratch, "job.json")).write_text(json.dumps(job))
        subprocess.run([python, "-P", script, file, options.out], check=True)


if __name__ == "__main__":
    main()
