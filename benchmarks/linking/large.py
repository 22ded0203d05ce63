"""Times `keblm link` on a generated dictionary, without its cache and with it.

It prints JSON Lines.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.generate import write_names


def call(model: str, folder: Path, mentions: list[str]) -> dict[str, float]:
    """Returns the time and peak memory of a whole `keblm link`, including its imports."""
    (given := folder / "mentions.txt").write_text("".join(f"{mention}\n" for mention in mentions))
    command = [sys.executable, "-m", "keblm_ray", "link", model, "--dictionary", f"{folder}/d.tsv"]
    environment, start = os.environ | {"KEBLM_CACHE": f"{folder}/cache"}, time.monotonic()
    with given.open() as lines:
        process = subprocess.Popen(command, stdin=lines, stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("keblm link failed.")
    return {"seconds": round(time.monotonic() - start, 1), "peak_memory_mb": usage.ru_maxrss >> 10}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linking.large", description=__doc__)
    parser.add_argument("model", help="a run, a model folder or a Hugging Face encoder")
    parser.add_argument("--names", type=int, default=1_000_000)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        some = write_names(Path(scratch, "d.tsv"), options.names)
        first = None
        for cached, count in ((False, 1), (True, 1), (True, 1000)):
            usage = call(options.model, Path(scratch), [f"acute {name}" for name in some[:count]])
            first = first or usage
            ratio = {"of_the_first": round(usage["seconds"] / first["seconds"], 3)}
            print(json.dumps({"cached": cached, "mentions": count} | usage | ratio), flush=True)


if __name__ == "__main__":
    main()
