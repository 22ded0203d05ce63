"""Times `keblm embed --corpus` against the same command on one file, at two sizes.

It prints JSON Lines.
"""

import argparse
import json
import subprocess
import sys
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq

from benchmarks.corpus import DATA_HELP
from benchmarks.watching import Usage, watched
from keblm_ray.inference.texts import in_batches
from keblm_ray.sources.pubmed import Pubmed


def embedding(model: str, *arguments: object) -> Usage:
    command = [sys.executable, "-m", "keblm_ray", "embed", model, "--pooling", "mean"]
    return watched(partial(subprocess.run, [*command, *map(str, arguments)], check=True))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.answering", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=DATA_HELP)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--parts", type=int, default=4, help="of the smaller corpus")
    options = parser.parse_args()
    source = Pubmed(path=str(options.data / "pubmed/pubmed21n1298.xml.gz"))
    abstracts = source.read().tables["documents"]["text"].to_pylist()

    rows, alone, on_ray = [], [], []
    for parts in (options.parts, 10 * options.parts):
        texts = [text for block in islice(in_batches(cycle(abstracts)), parts) for text in block]
        with TemporaryDirectory() as scratch:
            file, vectors, out = (Path(scratch, name) for name in ("a.txt", "a.npy", "out"))
            file.write_text("".join(f"{text}\n" for text in texts), "utf-8")
            alone.append(embedding(options.model, file, "--out", vectors))
            on_ray.append(embedding(options.model, "--corpus", file, "--out", out))
            theirs = np.stack(pq.read_table(out)["vector"].to_numpy())
            line = {"rows": len(texts), "difference": float(abs(theirs - np.load(vectors)).max())}
        rows.append(len(texts))
        print(json.dumps(line | {"alone": alone[-1].as_line(), "corpus": on_ray[-1].as_line()}))

    def rate(usages: list[Usage]) -> float:
        """Returns rows a second from the difference of the two sizes, so start-up cancels."""
        return (rows[1] - rows[0]) / (usages[1].seconds - usages[0].seconds)

    ratios = {
        "rows_per_second": round(rate(on_ray)),
        "vs_alone": round(rate(on_ray) / rate(alone), 2),
        "memory_at_ten_times": round(on_ray[1].peak_memory_mb / on_ray[0].peak_memory_mb, 2),
    }
    print(json.dumps(ratios))


if __name__ == "__main__":
    main()
