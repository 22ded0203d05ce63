"""Runs and times one linker on one set of mentions, in a separate process."""

import json
import os
import subprocess
import time
import venv
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import keblm_ray

TORCH = f"torch=={version('torch').split('+')[0]}"
PEERS = {
    "tf-idf": ["scikit-learn"],
    "scispacy": ["scispacy==0.6.2", "scipy==1.10.1", "numpy<2"],
    "sentence-transformers": [
        "sentence-transformers[train]",
        TORCH,
    ],
}
ONNX_PEER = {"sentence-transformers-onnx": ["sentence-transformers[onnx]", TORCH]}
"""Its ONNX backend needs an earlier transformers, and so an environment of its own."""
ENVIRONMENTS = Path(".venv/peers")
Job = dict[str, Any]
"""A job has the `model`, the `dictionary`'s keys, its `names` with their ids, and `mentions`.

It may have `options` for loading the model.
"""
Found = dict[str, Any]
"""A result has the best concept's id for each mention in `ids`, and the two timings.

Those are `index_seconds` and `link_seconds`.
"""


def ours(job: Job) -> Found:
    """Times our linker. Indexing includes reading the dictionary's file and writing the cache."""
    with TemporaryDirectory() as os.environ["KEBLM_CACHE"]:
        model = keblm_ray.load(job["model"], **{"device": "cpu"} | job.get("options", {}))
        start = time.perf_counter()
        model.link([], job["dictionary"])
        indexed = time.perf_counter()
        found = model.link(job["mentions"], job["dictionary"])
        seconds = {"index_seconds": indexed - start, "link_seconds": time.perf_counter() - indexed}
    ids = [candidates[0].concept_id if candidates else None for candidates in found]
    return {"ids": ids, **seconds}


def python_of(name: str, environments: Path) -> Path:
    """Returns the Python of another linker's environment, which the first call installs."""
    return python_with((PEERS | ONNX_PEER)[name], environments / name)


def python_with(packages: list[str], environment: Path) -> Path:
    python = environment / "bin/python"
    if not (installed := environment / "installed").exists():
        venv.create(environment, with_pip=True)
        install = "-m", "pip", "install", "--quiet", "--no-compile"
        subprocess.run([python, *install, *packages], check=True)
        installed.touch()
    return python


def peer(name: str, environments: Path, job: Job) -> Found:
    python, script = python_of(name, environments), Path(__file__).with_name("peers.py")
    with TemporaryDirectory() as scratch:
        (file := Path(scratch, "job.json")).write_text(json.dumps(job))
        subprocess.run([python, "-P", script, name, file], check=True, stdout=subprocess.DEVNULL)
        return json.loads(file.read_text())
