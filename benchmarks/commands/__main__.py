"""Times each command and Python call as a whole process, beside a peer or a floor.

It prints JSON Lines. `times_as_long` is our time over the other's, so less is better. Each case
starts with no cached dictionary, unless it says "again".
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.commands import peers
from benchmarks.commands.inputs import SIZES, write_inputs
from benchmarks.linking.contenders import ENVIRONMENTS, python_of

REPOSITORY = Path(__file__).parents[2]


class Case(NamedTuple):
    code: str
    """It is a command's arguments, or Python if it begins with `k.`, which is keblm_ray."""
    peer: Callable[[str, int], None]
    needs: str | None = None
    """This case makes what it reads."""


_LINK = "link run --dictionary names.csv"
_ANNOTATE = "annotate run notes.txt --document line --dictionary names.csv"
_MENTIONS, _NOTES = (f"open('{name}.txt').read().splitlines()" for name in ("mentions", "notes"))
CASES = {
    "--help": Case("--help", peers.start),
    "tutorial": Case("tutorial", peers.start),
    "schema": Case("schema", peers.start),
    "inspect": Case("inspect table names.csv", peers.read),
    "prepare": Case("prepare recipe.yaml --out prepared", peers.read_on_ray),
    "plan": Case("plan recipe.yaml --out planned", peers.read_on_ray),
    "check": Case("check recipe.yaml --out checked", peers.read_on_ray),
    "run": Case("run recipe.yaml --out run", peers.pretrain),
    "status": Case("status run", peers.start, "run"),
    "report": Case("report run", peers.draw, "run"),
    "embed": Case("embed run notes.txt --document line --out vectors.npy", peers.embed, "run"),
    "embed --corpus": Case(
        "embed run --corpus notes.txt --document line --out parts", peers.embed, "run"
    ),
    "link": Case(_LINK, peers.link, "run"),
    "link again": Case(_LINK, peers.link, "link"),
    "map": Case("map run others.csv --dictionary names.csv --out map.sssom.tsv", peers.link, "run"),
    "annotate": Case(_ANNOTATE, peers.match, "run"),
    "annotate again": Case(_ANNOTATE, peers.match, "annotate"),
    "explain": Case("explain run 'renal cyst'", peers.load, "run"),
    "export": Case("export run --out exported", peers.load, "run"),
    "evaluate": Case("evaluate linking.yaml --model run", peers.score, "run"),
    "compare": Case("compare linking.yaml --model run", peers.score, "run"),
    "finetune": Case("finetune linking.yaml --model run --out tuned", peers.finetune, "run"),
    "finetune a tagger": Case(
        "finetune tagging.yaml --model run --out tagger", peers.finetune, "run"
    ),
    "predict": Case("predict tagger notes.txt --document line", peers.tag, "finetune a tagger"),
    "ablate": Case("ablate linking.yaml --run run --out ablated", peers.finetune, "run"),
    "run()": Case("k.run('recipe.yaml', out='run-py')", peers.pretrain),
    "finetune()": Case(
        "k.finetune('linking.yaml', model='run', out='tuned-py')", peers.finetune, "run"
    ),
    "evaluate()": Case("k.evaluate('linking.yaml', model='run')", peers.score, "run"),
    "embed()": Case(f"k.load('run').embed({_NOTES})", peers.embed, "run"),
    "link()": Case(f"k.load('run').link({_MENTIONS}, 'names.csv')", peers.link, "run"),
    "annotate()": Case(f"k.load('run').annotate({_NOTES}, None, 'names.csv')", peers.match, "run"),
    "predict()": Case(f"k.load('tagger').predict({_NOTES})", peers.tag, "finetune a tagger"),
}


def seconds(command: list[str], folder: Path) -> float:
    environment = os.environ | {"KEBLM_CACHE": f"{folder}/cache", "PYTHONPATH": str(REPOSITORY)}
    started = time.monotonic()
    with (folder / "mentions.txt").open() as lines:
        ended = subprocess.run(
            command, cwd=folder, env=environment, stdin=lines, capture_output=True
        )
    if ended.returncode:
        sys.exit(f"{shlex.join(command)} failed:\n{ended.stderr.decode()[-2000:]}")
    return time.monotonic() - started


def measure(size: str, folder: Path, options: argparse.Namespace) -> None:
    write_inputs(options.data, folder, SIZES[size], options.backbone)
    python = python_of("sentence-transformers", options.environments.resolve())

    @cache
    def ours(name: str) -> float:
        code, _, needs = CASES[name]
        if needs:
            ours(needs)
        if not name.endswith("again"):
            shutil.rmtree(folder / "cache/dictionaries", ignore_errors=True)
        if code.startswith("k."):
            return seconds([sys.executable, "-c", f"import keblm_ray as k; {code}"], folder)
        return seconds([sys.executable, "-m", "keblm_ray", *shlex.split(code)], folder)

    @cache
    def theirs(peer: Callable) -> float:
        uses_ours = peer in (peers.start, peers.read, peers.read_on_ray, peers.draw, peers.match)
        script = [sys.executable if uses_ours else str(python), "-P", peers.__file__]
        return seconds([*script, peer.__name__, options.backbone, str(SIZES[size].steps)], folder)

    for name in options.cases:
        taken, other = ours(name), theirs(peer := CASES[name].peer)
        line = {"case": name, "size": size, "seconds": round(taken, 1), "other": round(other, 1)}
        print(
            json.dumps(line | {"times_as_long": round(taken / other, 2), "of": peer.__doc__}),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.commands", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=list(CASES), help=f"by default all: {', '.join(CASES)}")
    add("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    add("--backbone", default="google/bert_uncased_L-2_H-128_A-2", help="a small one hides nothing")
    add("--data", type=Path, default=REPOSITORY / "data", help="as `make data` fills it")
    add("--environments", type=Path, default=ENVIRONMENTS)
    add("--keep", type=Path, help="a new folder for the inputs and outputs, to profile a case in")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    with TemporaryDirectory() as scratch:
        for size in options.sizes:
            (folder := Path(options.keep or scratch, size).resolve()).mkdir(parents=True)
            measure(size, folder, options)


if __name__ == "__main__":
    main()
