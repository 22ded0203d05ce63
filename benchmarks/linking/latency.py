"""Times a loaded model's linking of one mention, and its search among concepts of many names.

It prints JSON Lines.
"""

import argparse
import json
import os
import timeit
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

import keblm_ray
from benchmarks.linking.tasks import MINILM
from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.sources.dictionaries import name_source

MENTION = "enlarged left kidney"


def milliseconds(repeats: int, **calls: Callable[[], object]) -> None:
    """Prints each call's median time. The calls take turns, so that load affects all alike."""
    rounds = [[timeit.timeit(call, number=1) for call in calls.values()] for _ in range(repeats)]
    medians = (round(1000 * median(times), 1) for times in zip(*rounds, strict=True))
    print(json.dumps({f"{name}_ms": time for name, time in zip(calls, medians, strict=True)}))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linking.latency", description=__doc__)
    parser.add_argument("dictionary", help="such as hp.obo")
    parser.add_argument("--model", default=MINILM)
    options = parser.parse_args()
    model = keblm_ray.load(options.model, device="cpu")
    names = Dictionary.read([name_source(options.dictionary)], True).names["text"].to_pylist()
    vectors = torch.randn(len(names), model.width)
    with TemporaryDirectory() as os.environ["KEBLM_CACHE"]:
        milliseconds(
            200,
            link=lambda: model.link([MENTION], options.dictionary),
            forward_and_product=lambda: (
                vectors @ torch.tensor(model.embed([MENTION], pooling="mean")[0])
            ),
        )
        few, many = (Path(os.environ["KEBLM_CACHE"], name) for name in ("few.tsv", "many.tsv"))
        for file, concepts in ((few, 4), (many, 4000)):
            rows = (f"C{row % concepts}\t{name}\n" for row, name in enumerate(names[:4000]))
            file.write_text("concept_id\tname\n" + "".join(rows))
        milliseconds(
            7,
            four_concepts=lambda: model.link(names[-200:], few),
            four_concepts_top1=lambda: model.link(names[-200:], few, top=1),
            a_concept_for_each_name=lambda: model.link(names[-200:], many),
        )


if __name__ == "__main__":
    main()
