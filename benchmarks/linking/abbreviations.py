"""Scores our detector of abbreviations and scispaCy's on two dev splits. Prints JSON Lines.

The definitions in `definitions.txt` are model-labelled. A document's distinct pairs are counted,
and one is right if its short form and its whole long form are those of a label.
"""

import argparse
import json
import re
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path

from benchmarks.linking.contenders import ENVIRONMENTS, python_of
from keblm_ray.linking.definitions import find_definitions
from keblm_ray.tasks.formats import SplitFiles
from keblm_ray.tasks.formats.documents import read_pubtator

SETS = {
    "ncbi-disease": "ncbi-disease/NCBIdevelopset_corpus.txt*",
    "bc5cdr": "bc5cdr/CDR_DevelopmentSet.PubTator.txt*",
}
Pairs = list[tuple[str, str]]
"""A document has a short form and a long form for each definition."""


def labelled(texts: dict[str, str]) -> list[Pairs]:
    lines = Path(__file__).with_name("definitions.txt").read_text().splitlines()
    labels = dict(line.split(" ", 1) for line in lines if not line.startswith("#"))
    return [
        [
            (text[int(a) : int(b)], text[int(c) : int(d)])
            for a, b, c, d in re.findall(r"(\d+)-(\d+)=(\d+)-(\d+)", labels.get(id, ""))
        ]
        for id, text in texts.items()
    ]


def ours(texts: list[str]) -> tuple[list[Pairs], float]:
    """Returns each text's pairs, and the seconds of CPU that it took to find them."""
    start = time.process_time()
    pairs = [[(found.short, found.long) for found in find_definitions(text)] for text in texts]
    return pairs, time.process_time() - start


def scispacy(texts: list[str], environments: Path) -> tuple[list[Pairs], float]:
    script = Path(__file__).with_name("peer_abbreviations.py")
    command = [str(python_of("scispacy", environments)), "-P", str(script)]
    printed = subprocess.check_output(command, input=json.dumps(texts), text=True)
    return json.loads(printed)


def distinct(documents: Iterable[Pairs]) -> set[tuple[int, str, str]]:
    return {
        (number, short, long.lower())
        for number, pairs in enumerate(documents)
        for short, long in pairs
    }


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("data", nargs="?", default="data")
    parser.add_argument("--environments", type=Path, default=ENVIRONMENTS)
    options = parser.parse_args()
    for name, path in SETS.items():
        documents = read_pubtator(SplitFiles(f"{options.data}/{path}"))
        by_id = {document.id: document.text for document in documents}
        gold, texts = distinct(labelled(by_id)), list(by_id.values())
        results = {"keblm": ours(texts), "scispacy": scispacy(texts, options.environments)}
        for detector, (pairs, seconds) in results.items():
            found = distinct(pairs)
            hits = 100 * len(found & gold)
            row = {
                "gold": len(gold),
                "precision": round(hits / len(found), 1),
                "recall": round(hits / len(gold), 1),
            }
            speed = {"documents_per_cpu_second": round(len(texts) / seconds)}
            print(json.dumps({"set": name, "detector": detector, **row, **speed}))


if __name__ == "__main__":
    main()
