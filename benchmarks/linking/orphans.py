"""Measures what a linker accepts with all concepts, and with a fifth of them removed.

The linker is calibrated as `evaluate` does it: on the task's dev split, or without labels if it has
none. Its last split is then linked five times, each time without another fifth of the concepts,
whose mentions become orphans. It prints JSON Lines.
"""

import argparse
import json
from collections.abc import Iterator
from itertools import chain

import numpy as np

import keblm_ray
from benchmarks.linking.tasks import read_task
from keblm_ray.linking.calibration import Calibration, coverage
from keblm_ray.linking.linker import Linker, MentionPart
from keblm_ray.tasks.linking_data import Query

FOLDS = 5


def outcomes(
    linker: Linker, calibration: Calibration, queries: list[Query], hidden: list[int]
) -> Iterator[tuple[float, bool]]:
    """Yields each mention's confidence and whether it is right, without the names `hidden`."""
    texts = list(dict.fromkeys(chain(*(query.parts for query in queries))))
    found = dict(zip(texts, linker.match(texts, 2, hidden), strict=True))
    for query in queries:
        parts = [MentionPart(text, found[text]) for text in query.parts]
        right = (matches and query.is_right(matches[0].concept.concept_id) for _, matches in parts)
        yield 0.0 if query.is_guess else calibration.confidence(parts), all(right)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linking.orphans", description=__doc__)
    parser.add_argument("model", help="a plain encoder, or the --out of a finetune")
    parser.add_argument("task", help="a task in jobs/tasks/small, such as askapatient")
    parser.add_argument("overrides", nargs="*", help="such as train=null dev=null")
    options = parser.parse_args()
    task, corpus = read_task(options.task, *options.overrides)
    model, split = keblm_ray.load(options.model), corpus.scored[-1]
    task = task.with_pooling(model._saved.pooling)
    with model._inference_mode():
        calibration = task.predict_final(model._encoder, corpus).calibration
        assert calibration is not None
        linker = Linker(corpus.dictionaries[split], model._encoder, task.linker_settings)
        folds = np.random.default_rng(1).permutation(len(linker.dictionary.concepts)) % FOLDS
        folds_of_names = folds[linker.dictionary.names["concept"]]
        fifths = [np.flatnonzero(folds_of_names == fold).tolist() for fold in range(FOLDS)]
        for missing, draws in ("none", [[]]), ("a fifth", fifths):
            linked = (outcomes(linker, calibration, corpus.queries[split], rows) for rows in draws)
            for row in coverage(calibration, list(chain(*linked))):
                accepted = round(100 * row.coverage, 1)
                precision = row.precision and round(100 * row.precision, 1)
                shares = {"accepted": accepted, "precision": precision}
                print(json.dumps({"missing": missing, "accept_at": row.accept_at, **shares}))


if __name__ == "__main__":
    main()
