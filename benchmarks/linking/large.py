"""Compares the approximate search of a large dictionary with the exact one. Prints JSON Lines.

The names are real, and the mentions are those of the linking tasks' dev or test splits.
"""

import argparse
import gc
import json
import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import torch
from torch.nn.functional import normalize

from benchmarks.linking.tasks import TASKS, read_task
from keblm_ray.inference.model import load, open_linker
from keblm_ray.linking.approximate import ApproximateIndex
from keblm_ray.linking.index import EmbedBlock, Index, Vectors
from keblm_ray.linking.linker import MIN_DEPTH, TIE, Linker, unit_vectors
from keblm_ray.linking.quantities import quantities

T = TypeVar("T")
SETS = ("ncbi-disease", "bc5cdr-disease", "gsc-plus", "askapatient", "psytar")
NOISE = 0.3
"""A copy of a name's vector gets a random vector of this length added."""
REPEATS = 5
"""The searches take so many turns, and the median time of each counts."""


def vocabularies(data: Path) -> list[dict[str, object]]:
    """Returns the keys of open vocabularies that have a million names between them."""
    mesh = {"format": "table", "columns": {"concept_id": 1, "name": [2, 3]}, "split": {3: "|"}}
    mondo = {"format": "table", "columns": {"concept_id": "id", "name": ["name", "synonyms"]}}
    return [
        {"path": f"{data}/medic/CTD_diseases.tsv.gz"},
        {"path": f"{data}/hpo/hp.obo.gz"},
        {"path": f"{data}/doid/doid.obo.gz"},
        {"path": f"{data}/icd10cm", "format": "icd10cm"},
        {"path": f"{data}/mondo/mondo.json.gz", **mondo},
        {"path": f"{data}/mesh/mesh_id_label_mappings.tsv.gz", **mesh},
        {"path": f"{data}/mesh/mesh_supp_id_label_mappings.tsv.gz", **mesh},
    ]


def mentions_for(linker: Linker, split: str, count: int) -> list[str]:
    """Returns a sample of the distinct mentions, in the order in which the linker searches them."""
    queries = (query for name in SETS for query in read_task(name)[1].splits[split])
    texts = {linker.dictionary.normalize(part) for query in queries for part in query.parts}
    sample = np.random.default_rng(0).permutation(sorted(texts - {""}))[:count].tolist()
    return sorted(sample, key=lambda text: bool(quantities(text).stated))


def timed(function: Callable[[], T]) -> tuple[T, float]:
    """Returns its result and its CPU time."""
    started = time.process_time()
    return function(), time.process_time() - started


def copies_of(linker: Linker, copies: int) -> tuple[pa.Array, np.ndarray, EmbedBlock]:
    """Repeats the names as new concepts with nearby vectors, which spares embedding them."""
    names, blocks = linker.dictionary.names, linker.index.blocks
    rows = np.concatenate([block.rows for block in blocks])
    vectors = torch.cat([block.vectors() for block in blocks if block.vectors])
    concepts, done = names["concept"].to_numpy()[rows].astype(np.int64), 0

    def embed(texts: list[str]) -> Vectors:
        nonlocal done
        places = torch.arange(done, done := done + len(texts))
        block = vectors[places % len(rows)]
        noise = NOISE * normalize(torch.randn_like(block)) * (places >= len(rows))[:, None]
        block = normalize(block + noise)
        return lambda: block

    texts = pa.concat_arrays([names["text"].take(rows).combine_chunks()] * copies)
    return texts, np.concatenate([concepts + n * len(rows) for n in range(copies)]), embed


def build(kind: type[Index], linker: Linker, copies: int) -> tuple[Index, float]:
    """Returns an index of the linker's names, and the CPU time that it took to build."""
    names, concepts, embed = copies_of(linker, copies)
    rows = np.concatenate([block.rows for block in linker.index.blocks])
    offered = linker.dictionary.names["quantities"].take(rows).combine_chunks()
    offered = pa.concat_arrays([offered] * copies)
    return timed(partial(kind, names, concepts, embed, linker.settings.ngram_weight, offered))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linking.large", description=__doc__)
    parser.add_argument("model", help="a run, a model folder or a Hugging Face encoder")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16", "int8"])
    parser.add_argument("--vocabularies", type=int, default=7, help="use only the first so many")
    parser.add_argument("--split", default="test", choices=["dev", "test"])
    parser.add_argument("--mentions", type=int, default=2000)
    parser.add_argument("--copies", type=int, default=1, help="repeat the names, and only time it")
    options = parser.parse_args()
    keys = vocabularies(TASKS.parents[1] / "data")[: options.vocabularies]
    model = load(options.model, device="cpu", precision=options.precision)
    with open_linker(model, keys, None) as opened:
        linker = opened.linker
        assert linker.encoder is not None
        texts = mentions_for(linker, options.split, options.mentions)
        vectors, encoding = timed(partial(unit_vectors, linker.encoder, linker.settings, texts))
        print(
            json.dumps({"mentions": len(texts), "encoded_a_second": round(len(texts) / encoding)})
        )
        is_unseen = ~np.isin(texts, list(linker.dictionary.rows_with(texts)))
        kinds = [ApproximateIndex] if options.copies > 1 else [Index, ApproximateIndex]
        built = [build(kind, linker, options.copies) for kind in kinds]
        gc.freeze()  # The tasks' objects would slow each collection down.
        searches = [partial(index.search, texts, vectors, MIN_DEPTH) for index, _ in built]
        turns = [list(map(timed, searches)) for _ in range(REPEATS)]
    times = np.array([[seconds for _, seconds in turn] for turn in turns])
    scores = [np.array([[hit.rank_score for hit in hits] for hits in f]) for f, _ in turns[0]]
    for (index, building), found, seconds in zip(built, scores, times.T, strict=True):
        line = {
            "search": type(index).__name__,
            "names": sum(len(block.rows) for block in index.blocks),
            "seconds_to_build": round(building),
            "mentions_a_second": round(len(texts) / np.median(seconds)),
            "peak_memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
        }
        if options.copies == 1:
            is_same = scores[0][:, 0] - found[:, 0] < TIE
            line["same_first"] = round(float(is_same.mean()), 4)
            line["same_first_of_unseen"] = round(float(is_same[is_unseen].mean()), 4)
            line["found_of_best_ten"] = round(float((scores[0][:, -1:] - found < TIE).mean()), 4)
            line["times_exact"] = round(np.median(times[:, 0]) / np.median(seconds), 1)
            line["times_exact_by_turn"] = (times[:, 0] / seconds).round(1).tolist()
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
