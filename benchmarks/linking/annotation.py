"""Scores the output of `keblm annotate` against a PubTator file's labels. Prints JSON Lines."""

import argparse
import json
from pathlib import Path

from keblm_ray.linking.ids import concept_ids
from keblm_ray.tasks.formats import SplitFiles
from keblm_ray.tasks.formats.documents import read_pubtator


def scores(name: str, hits: int, predicted: int, gold: int) -> str:
    shares = hits / predicted, hits / gold, 2 * hits / (predicted + gold)
    percent = (round(100 * share, 1) for share in shares)
    named = dict(zip(("precision", "recall", "f1"), percent, strict=True))
    return json.dumps({"unit": name, "predicted": predicted, "gold": gold, **named})


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linking.annotation", description=__doc__)
    parser.add_argument("gold", help="the PubTator file")
    parser.add_argument("annotations", type=Path, help="the JSON Lines")
    options = parser.parse_args()
    gold = {
        (abstract.id, annotation.span.start, annotation.span.end): set(annotation.concepts)
        for abstract in read_pubtator(SplitFiles(options.gold))
        for annotation in abstract.annotations
    }
    documents = map(json.loads, options.annotations.read_text().splitlines())
    spans = {
        (document["id"], span["start"], span["end"]): span
        for document in documents
        for span in document["spans"]
    }
    print(scores("spans", len(gold.keys() & spans.keys()), len(spans), len(gold)))
    accepted = {place: span for place, span in spans.items() if span["decision"] == "accept"}
    for name, predicted in (
        ("spans with their concepts", spans),
        ("the accepted of those", accepted),
    ):
        ids = {place: concept_ids(span["concept_id"] or "") for place, span in predicted.items()}
        hits = sum(not gold.get(place, set()).isdisjoint(ids[place]) for place in predicted)
        print(scores(name, hits, len(predicted), len(gold)))


if __name__ == "__main__":
    main()
