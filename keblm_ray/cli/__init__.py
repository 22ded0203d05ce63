"""Defines the `keblm` program.

To add a command, write a function in `pretraining.py`, `finetuning.py` or `inference.py`, and list
it in `COMMANDS` below. Its parameters are its options, and its docstring is its help. It imports
heavy libraries inside its body, so that `keblm --help` stays quick.
"""

import atexit
import gc
import sys
from collections.abc import Callable

import typer

from keblm_ray.cli import finetuning, inference, pretraining
from keblm_ray.cluster.cleanup import private_temporary_files
from keblm_ray.cluster.signals import exiting_on_signals
from keblm_ray.cluster.startup import collect_garbage_rarely
from keblm_ray.errors import InputError, StageError, needs_gpu_memory

COMMANDS: dict[Callable[..., None], list[str]] = {
    pretraining.demo: ["--out runs/demo"],
    pretraining.tutorial: ["--out tutorial"],
    pretraining.run: ["recipe.yaml adapters.synonyms.steps=50"],
    pretraining.plan: ["recipe.yaml", "recipe.yaml --hardware 8xH100"],
    pretraining.check: ["recipe.yaml --out s3://bucket/run"],
    pretraining.prepare: ["recipe.yaml --out s3://bucket/run"],
    pretraining.inspect: ["obo hp.obo --table names"],
    pretraining.schema: ["> recipe.schema.json"],
    pretraining.status: ["runs/demo"],
    pretraining.report: ["runs/demo", "runs/tuned --errors 20"],
    finetuning.finetune: ["task.yaml --model runs/demo --out runs/tuned"],
    finetuning.evaluate: ["task.yaml --model runs/tuned"],
    finetuning.compare: ["jobs/tasks/suite --model runs/linker"],
    finetuning.ablate: ["task.yaml --run runs/demo --out runs/ablation"],
    inference.link: [
        "runs/demo --dictionary hp.obo 'enlarged kidney'",
        "runs/demo --dictionary names.csv --csv in.csv --column term --out out.csv",
        "runs/tuned --decide --csv in.csv --column term --out out.csv",
    ],
    inference.annotate: [
        "runs/demo notes/ --dictionary hp.obo --out notes.html",
        "runs/demo notes.csv --tagger runs/tagger --dictionary hp.obo",
    ],
    inference.map_: ["runs/demo doid.obo --dictionary CTD_diseases.tsv --out doid.sssom.tsv"],
    inference.embed: [
        "runs/demo texts.txt --out vectors.npy",
        "runs/demo --corpus pubmed --out vectors",
    ],
    inference.predict: ["runs/tuned texts.txt"],
    inference.explain: ["runs/demo 'renal cyst'"],
    inference.export: ["runs/demo --out exported", "runs/tuned --out exported --int8"],
}
"""Lists every command with its examples, in the order of the help."""


def _name(command: Callable[..., None]) -> str:
    return command.__name__.removesuffix("_")


def _examples(lines: list[str]) -> str:
    return "\b\nFor example:" + "".join(f"\n  keblm {line}" for line in lines)  # \b: no rewrap.


def _app() -> typer.Typer:
    app = typer.Typer(
        help="Teach an encoder your knowledge bases, by adapters or jointly, and measure the gain.",
        epilog=_examples([f"{_name(command)} {COMMANDS[command][0]}" for command in COMMANDS]),
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command, examples in COMMANDS.items():
        name = _name(command)
        app.command(name, epilog=_examples([f"{name} {words}" for words in examples]))(command)
    return app


def main() -> None:
    collect_garbage_rarely()
    atexit.register(gc.freeze)  # Python's last collections would take seconds, and free nothing.
    try:
        with exiting_on_signals(), private_temporary_files(), needs_gpu_memory("for this command"):
            _app()(prog_name="keblm")
    except (InputError, StageError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
