"""Times indexing a dictionary against sentence-transformers in each of its ways. Prints JSON Lines.

Our time includes reading and spelling the names, their trigrams, and writing the cache.
"""

import argparse
import csv
import json
import random
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.linking.contenders import ENVIRONMENTS, ONNX_PEER, Found, ours, peer
from benchmarks.linking.tasks import MINILM, read_task
from benchmarks.measure import afresh

PRECISIONS = ("fp32", "bf16", "int8")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linking.indexing", description=__doc__)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--names", type=int, default=10_000, help="a sample of MEDIC's")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 128], help="the peer's")
    parser.add_argument("--environments", type=Path, default=ENVIRONMENTS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    options = parser.parse_args()
    data = read_task("ncbi-disease")[1]
    texts = sorted(set(data.dictionaries["dev"].names["text"].to_pylist()))
    names = [
        (f"C{n}", text) for n, text in enumerate(random.Random(0).sample(texts, options.names))
    ]
    mentions = sorted({query.text for query in data.splits["dev"]})

    def report(linker: str, settings: dict, found: Found, exact: Found, fastest: float) -> None:
        same = sum(a == b for a, b in zip(found["ids"], exact["ids"], strict=True)) / len(mentions)
        line = {"linker": linker, **settings, "same_as_its_first": round(same, 3)}
        line["names_a_second"] = round(len(names) / found["index_seconds"])
        line["vs_fastest_peer"] = round(fastest / found["index_seconds"], 2)
        print(json.dumps(line), flush=True)

    with TemporaryDirectory() as scratch:
        with (file := Path(scratch, "names.csv")).open("w", newline="") as stream:
            csv.writer(stream).writerows([("concept_id", "name"), *names])
        job = {
            "model": options.model,
            "dictionary": str(file),
            "names": names,
            "mentions": mentions,
        }
        [name] = ONNX_PEER
        our_ways = [{"precision": p, "device": options.device} for p in options.precisions]
        ways = [way | {"batch_size": n} for way, n in product(our_ways, options.batch_sizes)]
        theirs = [peer(name, options.environments, job | {"options": w}) for w in ways]
        fastest = min(found["index_seconds"] for found in theirs)
        for way, found in zip(ways, theirs, strict=True):
            report("sentence-transformers", way, found, theirs[0], fastest)
        results = [afresh(ours, job | {"options": way}) for way in our_ways]
        for way, found in zip(our_ways, results, strict=True):
            report("keblm-ray", way, found, results[0], fastest)


if __name__ == "__main__":
    main()
