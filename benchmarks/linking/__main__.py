"""Compares our accuracy, time to index and speed with three other linkers, without tuning.

It prints JSON Lines. Each other linker is installed into a separate environment, and all are scored
by the code of `keblm evaluate`.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from benchmarks.linking.contenders import ENVIRONMENTS, PEERS, Job, ours, peer
from benchmarks.linking.tasks import MINILM, read_task
from benchmarks.measure import afresh
from keblm_ray.tasks.evaluator import Evaluator

SETS = ("ncbi-disease", "bc5cdr-disease", "gsc-plus", "psytar", "askapatient")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linking", description=__doc__)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--split", default="test", choices=["dev", "test"])
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--environments", type=Path, default=ENVIRONMENTS)
    options, rows = parser.parse_args(), defaultdict(list)
    for name in options.sets:
        task, corpus = read_task(name, "add_mentions=false")
        queries, dictionary = corpus.splits[options.split], corpus.dictionaries[options.split]
        ids = dictionary.concepts["concept_id"].take(dictionary.names["concept"]).to_pylist()
        job: Job = {
            "model": options.model,
            "dictionary": corpus.sources[options.split].model_dump(mode="json"),
            "names": list(zip(ids, dictionary.names["name"].to_pylist(), strict=True)),
            "mentions": sorted({part for query in queries for part in query.parts}),
        }
        for linker in ("keblm", *options.peers):
            is_ours = linker == "keblm"
            found = afresh(ours, job) if is_ours else peer(linker, options.environments, job)
            first = {
                mention: {"candidates": [{"concept_id": id}] if id else []}
                for mention, id in zip(job["mentions"], found["ids"], strict=True)
            }
            predictions = [[first[part] for part in query.parts] for query in queries]
            scores = Evaluator(task, corpus, options.split).score(predictions)
            row = {
                "top1": 100 * scores["top1"],
                "unseen_top1": 100 * scores["unseen_top1"],
                "index_seconds": found["index_seconds"],
                "mentions_per_second": len(job["mentions"]) / found["link_seconds"],
            }
            rows[linker].append(row)
            counts = {"names": len(ids), "unseen_count": sum(query.is_unseen for query in queries)}
            _print(name, linker, counts | row)
    for linker, results in rows.items():
        _print("mean", linker, {key: fmean(row[key] for row in results) for key in results[0]})


def _print(name: str, linker: str, row: dict[str, float]) -> None:
    rounded = {key: round(value, 1) for key, value in row.items()}
    print(json.dumps({"set": name, "linker": linker, **rounded}), flush=True)


if __name__ == "__main__":
    main()
