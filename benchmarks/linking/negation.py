"""Scores negation on one half of the sentences in data/negex, and prints JSON.

The halves are split by a hash of a sentence's letters, so that equal sentences fall on one side.
Rules are written on `work`, and `scored` is only scored. The file has each phrase in capitals,
which says where it is. The rules see the sentence in lower case, so the capitals tell them nothing.
A phrase that occurs twice is judged where it is in capitals, and there at its first place. One that
is not in its sentence counts as not negated.
"""

import argparse
import csv
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keblm_ray.linking.negation import negated
from keblm_ray.linking.segmentation import Offsets

HALVES = ("work", "scored")
DRAWS = 2000


@dataclass
class Phrase:
    sentence: str
    span: Offsets | None
    is_negated: bool

    def predict(self) -> bool:
        return self.span is not None and negated(self.sentence, [self.span])[0]


def letters(sentence: str) -> bytes:
    return re.sub("[^a-z]", "", sentence.lower()).encode()


def read_half(path: Path, half: str) -> Iterator[Phrase]:
    with path.open(newline="") as file:
        for _, _, phrase, sentence, label, *_ in csv.reader(file, delimiter="\t"):
            if HALVES[hashlib.sha256(letters(sentence)).digest()[0] % 2] != half:
                continue
            words = r"\s*".join(map(re.escape, phrase.upper().split()))
            found = re.search(words, sentence) or re.search(words, sentence, re.IGNORECASE)
            yield Phrase(sentence.lower(), found.span() if found else None, label == "Negated")


def scores(phrases: list[Phrase]) -> dict[str, object]:
    """The 95% intervals come from drawing distinct sentences, each with all its phrases."""
    by_sentence: dict[bytes, np.ndarray] = {}
    for phrase in phrases:
        said, key = phrase.predict(), letters(phrase.sentence)
        row = np.array([said and phrase.is_negated, said, phrase.is_negated], dtype=int)
        by_sentence[key] = by_sentence.get(key, 0) + row
    counts = np.array(list(by_sentence.values()))
    draws = np.random.default_rng(1).integers(len(counts), size=(DRAWS, len(counts)))
    right, said, gold = np.vstack([counts.sum(0), counts[draws].sum(1)]).T
    result: dict[str, object] = {
        "phrases": len(phrases),
        "negated": int(gold[0]),
        "not_in_sentence": sum(phrase.span is None for phrase in phrases),
    }
    measures = {"precision": right / said, "recall": right / gold, "f1": 2 * right / (said + gold)}
    for name, values in measures.items():
        result[name] = round(100 * float(values[0]), 1)
        result[f"{name}_interval"] = np.percentile(100 * values[1:], [2.5, 97.5]).round(1).tolist()
    return result


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linking.negation", description=__doc__)
    parser.add_argument("half", choices=HALVES)
    parser.add_argument("--file", type=Path, default="data/negex/rsAnnotations-1-120-random.txt")
    options = parser.parse_args()
    print(json.dumps(scores(list(read_half(options.file, options.half)))))


if __name__ == "__main__":
    main()
