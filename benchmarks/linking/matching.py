"""Times `keblm annotate` without a tagger, on real abstracts or with a generated dictionary.

Each call is a process of its own, so it includes the imports and starts with no word in memory.
Seconds are of CPU. It prints JSON Lines.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.generate import write_names
from keblm_ray.inference.text_files import TextFiles
from keblm_ray.inference.texts import Columns, TextReader
from keblm_ray.store import Location


def call(model: str, dictionary: list[str], texts: list[str], folder: Path) -> dict[str, float]:
    (notes := folder / "notes.jsonl").write_text(
        "".join(json.dumps({"text": text}) + "\n" for text in texts)
    )
    command = [sys.executable, "-m", "keblm_ray", "annotate", model, str(notes), *dictionary]
    environment = os.environ | {"KEBLM_CACHE": f"{folder}/cache", "OMP_NUM_THREADS": "1"}
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("keblm annotate failed.")
    seconds = round(usage.ru_utime + usage.ru_stime, 2)
    return {"documents": len(texts), "seconds": seconds, "peak_memory_mb": usage.ru_maxrss >> 10}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linking.matching", description=__doc__)
    parser.add_argument("model", help="any model, since it is only loaded")
    parser.add_argument("corpus", help="documents, as annotate reads them")
    parser.add_argument("--dictionary", help="by default one is generated")
    parser.add_argument("--names", type=int, default=1_000_000, help="of the generated dictionary")
    parser.add_argument("--copies", type=int, default=1, help="read the corpus so many times over")
    options = parser.parse_args()
    rows = TextFiles.find(Location.of(options.corpus)).checked_rows(TextReader(Columns([], None)))
    texts = [row.texts[0] for row in rows] * options.copies
    with TemporaryDirectory() as scratch:
        if not (path := options.dictionary):
            some = write_names(path := Path(scratch, "d.tsv"), options.names)
            texts = [f"{text} It is {some[n % len(some)]}." for n, text in enumerate(texts)]
        seconds = {}
        for step, given in (("build", texts[:1]), ("load", texts[:1]), ("match", texts)):
            usage = call(options.model, ["--dictionary", str(path)], given, Path(scratch))
            seconds[step] = usage["seconds"]
            print(json.dumps({"step": step} | usage), flush=True)
    rates = {
        "documents_per_second": len(texts) / seconds["match"],
        "without_loading": len(texts) / max(seconds["match"] - seconds["load"], 0.01),
        "characters_per_document": sum(map(len, texts)) / len(texts),
    }
    print(json.dumps({name: round(rate) for name, rate in rates.items()}))


if __name__ == "__main__":
    main()
