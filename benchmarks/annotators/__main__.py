"""Compares `keblm annotate` with MedCAT, Gilda and FastHPOCR, on the suite's annotation tasks.

It prints JSON Lines. Each peer has its own environment, and the settings that do best on each
set's dev split. A `lead` is our gain over that row, with its paired 95% interval.
"""

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.annotators.contenders import CHOICES, running
from benchmarks.annotators.corpus import CORPUS
from benchmarks.linking.contenders import ENVIRONMENTS
from benchmarks.linking.tasks import TASKS
from keblm_ray.evaluation.bootstrap import Difference, Seeds, compare_predictions
from keblm_ray.evaluation.comparison import EvalModel
from keblm_ray.linking.dictionary_cache import cached_matcher
from keblm_ray.model.loader import SavedModel
from keblm_ray.store import Location
from keblm_ray.tasks.annotation import Annotation, AnnotationData
from keblm_ray.tasks.evaluator import Evaluator
from keblm_ray.tasks.grid import load_task

RECIPES = {"ncbi-disease": "diseases", "bc5cdr-disease": "diseases", "gsc-plus": "phenotypes"}
"""Each set is annotated by the model of this recipe, or without one by the matcher."""
SETS = tuple(RECIPES)
DATA = TASKS.parents[1] / "data"


class Row(NamedTuple):
    scores: dict[str, float]
    leads: dict[str, Difference]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.annotators", description=__doc__)
    add = parser.add_argument
    for recipe in dict.fromkeys(RECIPES.values()):
        add(f"--{recipe}", nargs="*", default=[], help=f"a run of jobs/{recipe}.yaml for each seed")
    add("--split", default="dev", choices=["dev", "test"])
    add("--sets", nargs="+", default=SETS, choices=SETS)
    add("--peers", nargs="*", default=list(CHOICES), choices=CHOICES)
    add("--environments", type=Path, default=ENVIRONMENTS)
    add("--training-documents", type=int, help="MedCAT trains on this many; by default on all")
    add("--timed-documents", type=int, default=2000, help="0 measures no speed")
    options, means = parser.parse_args(), defaultdict(list)
    for name in options.sets:
        rows = dict(_rows(name, options))
        if peers := [rows[peer] for peer in options.peers if peer in rows]:
            rows["best peer"] = max(peers, key=lambda row: row.scores["f1"])
        for annotator, row in rows.items():
            means[annotator].append(row)
    for annotator, group in means.items():
        if len(group) == len(options.sets) > 1:
            scores = {m: fmean(row.scores[m] for row in group) for m in group[0].scores}
            leads = {m: Difference.mean_of([row.leads[m] for row in group]) for m in group[0].leads}
            _print("mean", annotator, Row(scores, leads))


def _rows(name: str, options: argparse.Namespace) -> Iterator[tuple[str, Row]]:
    """Prints and yields the row of each annotator on one set."""
    file = Location.of(TASKS / f"suite/{name}-annotation.yaml")
    task = load_task(file, ["test=null"] if options.split == "dev" else [])
    assert isinstance(task, Annotation)
    data = task.read()
    dev, scored = (Evaluator(task, data, split, name) for split in ("dev", options.split))
    matched = [scored.predict(None)]
    models = vars(options)[RECIPES[name]]
    ours = [_predict(model, scored, options.environments) for model in models]
    ours, abstracts = ours or matched, _abstracts(options.timed_documents)

    def reported(annotator: str, seeds: Seeds, **details: object) -> tuple[str, Row]:
        leads = {} if seeds is ours else compare_predictions(scored, ours, seeds, SETS.index(name))
        _print(name, annotator, row := Row(scored.score(*seeds), leads), **details)
        return annotator, row

    if models:
        yield reported("model", ours)
    our_seconds = _matcher_seconds(task, data, abstracts)
    yield reported("matcher", matched, **_speed(len(abstracts), our_seconds, our_seconds))
    for peer_name in options.peers:
        if peer_name == "fasthpocr" and name != "gsc-plus":
            continue
        training = DATA / CORPUS, options.training_documents
        with running(peer_name, data, options.environments, *training) as peer:
            settings = peer.best_settings(dev)
            spans, seconds = (
                peer.predict(scored, settings),
                peer.annotate(abstracts, settings).seconds,
            )
        changed = {key: x for key, x in settings.items() if x != CHOICES[peer_name][key][0]}
        speed = _speed(len(abstracts), seconds, our_seconds)
        yield reported(peer_name, [spans], **speed, settings=changed)


def _predict(model: str, evaluator: Evaluator, folder: Path) -> list:
    """Predicts as `keblm compare` does."""
    saved = SavedModel.from_pretrained(model)
    ours = EvalModel(model, saved, saved.pooling, Location.of(folder / "answers"))
    ours.predict([evaluator])
    return ours.predictions(evaluator)


def _abstracts(count: int) -> list[str]:
    """Returns a sample of PubMed's abstracts, none of which is in a labelled set."""
    rows = map(json.loads, (DATA / CORPUS).read_text().splitlines())
    return [row["text"] for row in rows if row["source"] == "pubmed"][:count]


def _matcher_seconds(task: Annotation, data: AnnotationData, texts: list[str]) -> float:
    matcher, start = cached_matcher(data.dictionary), time.process_time()
    for text in texts:
        matcher.find(text, task.nested)
    return time.process_time() - start


def _speed(documents: int, seconds: float, our_seconds: float) -> dict[str, float]:
    if not documents:
        return {}
    ratio = round(seconds / our_seconds, 1)
    return {"documents_per_second": round(documents / seconds), "times_our_cpu": ratio}


def percentages(
    scores: dict[str, float], leads: dict[str, Difference] | None = None
) -> dict[str, object]:
    """Rounds the scores for printing, and gives each lead as its mean and its interval."""
    fields: dict[str, object] = {metric: round(100 * x, 1) for metric, x in scores.items()}
    for metric, lead in (leads or {}).items():
        gain = lead.gain()
        fields[f"{metric}_lead"] = [round(100 * x, 1) for x in (gain.mean, gain.low, gain.high)]
    return fields


def _print(name: str, annotator: str, row: Row, **details: object) -> None:
    fields = percentages(row.scores, row.leads)
    print(json.dumps({"set": name, "annotator": annotator, **fields, **details}), flush=True)


if __name__ == "__main__":
    main()
