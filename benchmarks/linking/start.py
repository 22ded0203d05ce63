"""Times a whole `keblm link` of one mention, with a warm cache, against importing torch."""

import argparse
import json
import os
import subprocess
import sys
import time
from statistics import median
from tempfile import TemporaryDirectory

REPEATS = 7


def seconds(*arguments: str) -> float:
    start = time.monotonic()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linking.start", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("dictionary")
    options = parser.parse_args()
    link = "-m", "keblm_ray", "link", options.model, "--dictionary", options.dictionary, "big head"
    with TemporaryDirectory() as os.environ["KEBLM_CACHE"]:
        first = seconds(*link)
        pairs = [(seconds(*link), seconds("-c", "import torch")) for _ in range(REPEATS)]
    warm, torch = map(median, zip(*pairs, strict=True))
    line = {"first": first, "warm": warm, "import_torch": torch, "ratio": warm / torch}
    print(json.dumps({key: round(value, 2) for key, value in line.items()}))


if __name__ == "__main__":
    main()
