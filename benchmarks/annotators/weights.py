"""Fits the `WEIGHTS` by which `annotate` takes a mentions adapter's proposals.

The labels are the three dev splits, and NCBI-disease's training split, since its dev is small. It
prints the weights, and each set's F1 by the matcher alone, with the weights that ship, and with
weights that were fitted on the other two sets only.
"""

import argparse
import json
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

import keblm_ray
from benchmarks.annotators.__main__ import RECIPES, percentages
from benchmarks.linking.tasks import TASKS
from keblm_ray.config.training import Precision
from keblm_ray.inference.mentions import WEIGHTS, Kind, MatchedText, Proposal
from keblm_ray.inference.model import open_finder
from keblm_ray.linking.calibration_fit import logistic_regression
from keblm_ray.linking.matcher import Found
from keblm_ray.store import Location
from keblm_ray.tasks.annotation import Annotation, AnnotationData, Spans, count_hits
from keblm_ray.tasks.evaluator import Evaluator
from keblm_ray.tasks.grid import load_task

SPREAD, CONSTANT_SPREAD = 1.0, 100.0


class DevSet(NamedTuple):
    task: Annotation
    data: AnnotationData
    proposed: list[tuple[MatchedText, list[Proposal]]]

    @property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.task, self.data, "dev")

    def labelled(self) -> Iterable[tuple[Proposal, bool]]:
        data = self.data
        for example, (_, proposals) in zip(data.splits["dev"], self.proposed, strict=True):
            for proposal in proposals:
                hits, *_ = count_hits(example.mentions, _spans([proposal.found]), data.dictionary)
                yield proposal, hits > 0

    def scores(self, weights: dict) -> list[object]:
        shipped, nested = dict(WEIGHTS), self.task.nested
        WEIGHTS.update(weights)
        spans = [_spans(doc.changed(proposals, nested)) for doc, proposals in self.proposed]
        WEIGHTS.update(shipped)
        return _percentages(self.evaluator.score(spans))


def propose(
    name: str, model: str, overrides: Sequence[str] = (), precision: Precision = "fp32"
) -> DevSet:
    task = load_task(
        Location.of(TASKS / f"suite/{name}-annotation.yaml"), ["test=null", *overrides]
    )
    assert isinstance(task, Annotation)
    data, loaded = task.read(), keblm_ray.load(model, precision=precision)
    with open_finder(loaded, loaded, task.dictionary.model_dump(mode="json")) as finder:
        proposed = finder.propose([example.text for example in data.splits["dev"]])
    return DevSet(task, data, proposed)


def fit(sets: Iterable[DevSet]) -> dict[Kind, dict[str, float]]:
    labelled, fitted = [pair for dev in sets for pair in dev.labelled()], {}
    for kind, names in WEIGHTS.items():
        own = [pair for pair in labelled if pair[0].kind == kind]
        rows = np.array([[proposal.features[name] for name in names] for proposal, _ in own], float)
        spreads = np.array([CONSTANT_SPREAD if name == "constant" else SPREAD for name in names])
        targets = np.array([is_right for _, is_right in own])
        weights = logistic_regression(rows, targets, np.ones(len(own)), spreads)
        fitted[kind] = dict(zip(names, weights.round(2).tolist(), strict=True))
    return fitted


def _spans(found: Iterable[Found]) -> Spans:
    return [{"start": at, "end": end, "concept_id": what.concept_id} for at, end, what in found]


def _percentages(scores: dict[str, float]) -> list[object]:
    return list(percentages(scores).values())


def report(sets: dict[str, DevSet]) -> None:
    print(json.dumps(weights := fit(sets.values())))
    for name, dev in sets.items():
        others = fit(sets[other] for other in sets if other.split()[0] != name.split()[0])
        row = {"set": name, "matcher": _percentages(dev.evaluator.evaluate(None))}
        row |= {"shipped": dev.scores({}), "fitted": dev.scores(weights)}
        print(json.dumps(row | {"fitted on the others": dev.scores(others)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.annotators.weights", description=__doc__)
    parser.add_argument("diseases", help="a run of jobs/diseases.yaml")
    parser.add_argument("phenotypes", help="a run of jobs/phenotypes.yaml")
    parser.add_argument("--precision", default="fp32")
    options = vars(parser.parse_args())
    on = partial(propose, precision=options["precision"])
    sets = {name: on(name, options[recipe]) for name, recipe in RECIPES.items()}
    train = f"dev={TASKS.parents[1]}/data/ncbi-disease/NCBItrainset_corpus.txt*"
    report(sets | {"ncbi-disease train": on("ncbi-disease", options["diseases"], [train])})
