"""Times the reading of a generated release, at a real one's size and at a tenth of it.

It prints JSON Lines. `tasks` runs the tasks that make a source's tables one by one, without Ray.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import yaml

from benchmarks.generate_releases import write_omop, write_owl, write_rf2
from benchmarks.scaling import memory_of_children
from keblm_ray.cluster.startup import collect_garbage_rarely
from keblm_ray.data import prepared_source
from keblm_ray.data.prepared_source import PIECE_BYTES, PlannedInput, PreparedSource
from keblm_ray.sources.obo import Obo
from keblm_ray.sources.omop import Omop
from keblm_ray.sources.snomed import Snomed
from keblm_ray.store import Location

RELEASES = {
    "omop": (write_omop, 6_000_000),
    "snomed": (write_rf2, 520_000),
    "obo": (write_owl, 200_000),
}
"""Maps each format to the function that writes a release, and to its number of concepts."""
READERS = {"omop": Omop, "snomed": Snomed, "obo": Obo}
COMMANDS = ("inspect", "prepare", "tasks")
SHARES = (0.1, 0.1, 1, 0.1)
"""A short run is noisier, so the tenth is measured before and after the whole."""


def time_tasks(format: str, folder: Path, share: float) -> dict[str, float]:
    """Returns CPU seconds, in all and along each phase's longest task, which no cluster shortens.

    The pieces are that `share` of their size too, so that there are as many as of a real release.
    """
    collect_garbage_rarely()
    prepared_source.PIECE_BYTES = round(share * PIECE_BYTES)
    source, run = READERS[format](path=str(folder / "release")), Location.of(folder / "tasks")
    inputs = [PlannedInput.of(files, format, run / "parsed", False) for files in source.inputs()]
    phases = [
        list(map(_cpu_seconds, tasks))
        for tasks in PreparedSource(source, inputs, run / "tables").build()
    ]
    return {
        "tasks": sum(map(len, phases)),
        "cpu_seconds": round(sum(map(sum, phases)), 2),
        "longest_chain_seconds": round(sum(map(max, phases)), 2),
    }


def _cpu_seconds(task: Callable[[], None]) -> float:
    start = time.process_time()
    task()
    return time.process_time() - start


def measure(command: str, format: str, folder: Path) -> dict[str, float]:
    arguments = [format, str(folder / "release")]
    if command == "prepare":
        recipe = {
            "backbone": "google/bert_uncased_L-2_H-128_A-2",
            "sources": {
                "release": {"format": format, "path": "release"},
                "text": {"format": "text", "path": "text.txt"},
            },
            "adapters": {"synonyms": {"objective": "synonyms"}},
        }
        (folder / "text.txt").write_text("A recipe needs some documents.")
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        arguments = [str(folder / "recipe.yaml"), "--out", str(folder / "run")]
    start, peak, before = time.perf_counter(), 0, os.times()
    with (folder / "log").open("w") as log:
        line = [sys.executable, "-m", "keblm_ray", command, *arguments]
        process = subprocess.Popen(line, stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, memory_of_children())
            time.sleep(0.05 if command == "inspect" else 0.5)
    if process.returncode:
        sys.exit((folder / "log").read_text())
    found = {"seconds": round(time.perf_counter() - start, 1), "peak_mb": round(peak / 1e6)}
    if command == "inspect":  # Ray's processes are not counted as children.
        found["cpu_seconds"] = round(sum(os.times()[2:4]) - sum(before[2:4]), 2)
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.releases", description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=RELEASES, default=list(RELEASES))
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=COMMANDS)
    parser.add_argument("--scale", type=float, default=1, help="a factor on the sizes")
    options = parser.parse_args()
    for format in options.formats:
        write, concepts = RELEASES[format]
        results: dict[str, list[dict[str, float]]] = {command: [] for command in options.commands}
        for share in SHARES:
            with TemporaryDirectory() as folder:
                (release := Path(folder, "release")).mkdir()
                write(release, max(100, round(concepts * share * options.scale)))
                size = round(sum(file.stat().st_size for file in release.iterdir()) / 1e6)
                for command, runs in results.items():
                    if command == "tasks":
                        runs.append(time_tasks(format, Path(folder), share * options.scale))
                    else:
                        runs.append(measure(command, format, Path(folder)))
                    line = {"format": format, "command": command, "input_mb": size, **runs[-1]}
                    print(json.dumps(line), flush=True)
        for command, runs in results.items():
            whole = runs.pop(SHARES.index(1))
            ratios = {
                f"{key}_ratio": whole[key] / mean(tenth[key] for tenth in runs) for key in whole
            }
            rounded = {key: round(value, 2) for key, value in ratios.items()}
            print(json.dumps({"format": format, "command": command, **rounded}), flush=True)


if __name__ == "__main__":
    main()
