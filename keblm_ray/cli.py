"""The `keblm` command. Heavy libraries are imported only inside the command that needs them."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated

import typer

from keblm_ray.errors import InputError, StageError
from keblm_ray.startup import collect_garbage_rarely

if TYPE_CHECKING:
    from rich.console import Console

    from keblm_ray.recipe import Recipe
    from keblm_ray.run_folder import RunFolder

app = typer.Typer(
    help="Teach an encoder your knowledge bases, by adapters or jointly, and measure the gain.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RecipeFile = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as adapters.synonyms.steps=50."),
]
Out = Annotated[
    str | None,
    typer.Option(metavar="DIR_OR_URI", help="The run's folder. By default runs/RECIPE_NAME."),
]
TaskFile = Annotated[str, typer.Argument(metavar="TASK", help="A YAML file, as in jobs/tasks.")]
TaskOverrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as epochs=3, or the grid 'seed=[0, 1]'."),
]
Model = Annotated[
    str, typer.Option(metavar="M", help="A run, a model folder, or a Hugging Face encoder.")
]
TaskOut = Annotated[str, typer.Option(metavar="DIR_OR_URI", help="Where the results go.")]


@app.command()
def demo(
    overrides: Overrides = None,
    out: Annotated[str, typer.Option(metavar="DIR", help="The run's folder.")] = "runs/demo",
) -> None:
    """Run the whole pipeline on the Human Phenotype Ontology."""
    from keblm_ray.demo import demo_recipe
    from keblm_ray.run_folder import RunFolder
    from keblm_ray.storage import Location

    _run(demo_recipe(overrides or ()), RunFolder(Location.of(out)))


@app.command()
def run(recipe: RecipeFile, overrides: Overrides = None, out: Out = None) -> None:
    """Train every stage that is not yet done. Run again, it resumes."""
    _run(*_open(recipe, overrides, out))


@app.command()
def prepare(recipe: RecipeFile, overrides: Overrides = None, out: Out = None) -> None:
    """Read the sources into Parquet tables, and count their rows."""
    loaded, folder = _open(recipe, overrides, out)
    from keblm_ray.plan import plan_tables

    tables = plan_tables(loaded, folder)
    with _driving(folder):
        from keblm_ray import pipeline
        from keblm_ray.terminal.tables import print_sources

        pipeline.prepare(tables, folder)
    print_sources(tables)


@app.command()
def plan(recipe: RecipeFile, overrides: Overrides = None, out: Out = None) -> None:
    """Show the stages, their steps and their resources. Prepares the data, but trains nothing."""
    loaded, folder = _open(recipe, overrides, out)
    from keblm_ray.plan import make_plan

    planned = make_plan(loaded, folder)
    with _driving(folder):
        from keblm_ray import pipeline
        from keblm_ray.terminal.tables import print_plan

        jobs, capacity = pipeline.preview(planned)
    print_plan(jobs, capacity)
    pipeline.check_fit(planned, capacity)


@app.command()
def status(run: Annotated[str, typer.Argument(metavar="RUN", help="What --out was.")]) -> None:
    """Show where a run stands, and whether its driver is alive. Works from any machine."""
    from keblm_ray.status import read_status
    from keblm_ray.storage import Location
    from keblm_ray.terminal.status import print_status

    print_status(read_status(Location.of(run)))


@app.command()
def inspect(
    format: Annotated[str, typer.Argument(metavar="FORMAT", help="Such as umls, pubmed or obo.")],
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file, a folder or a glob.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Such as 'scopes=[EXACT, NARROW]'."),
    ] = None,
    table: Annotated[
        str | None, typer.Option(metavar="T", help="Print this table as JSON Lines.")
    ] = None,
) -> None:
    """Count the rows that one source gives, or print a table. Starts no Ray."""
    from keblm_ray.parsing import override, validate
    from keblm_ray.sources import FORMATS

    if (kind := FORMATS.get(format.lower())) is None:
        raise InputError(f"{format} is none of the formats: {', '.join(FORMATS)}.")
    if table is not None and table not in kind.tables:
        raise InputError(f"--table: {format} has no {table}. It has {', '.join(kind.tables)}.")
    reading = validate(kind, override({"path": path}, settings or ())).read()

    if table is None:
        print(json.dumps({name: len(rows) for name, rows in reading.tables.items()}, indent=2))
        print(f"Read {reading.tally.records:,} records.", file=sys.stderr)
        for reason, count in sorted(reading.tally.dropped.items()):
            print(f"Dropped {count:,}: {reason}.", file=sys.stderr)
    else:
        for batch in reading.tables[table].to_batches(4096):
            for row in batch.to_pylist():
                print(json.dumps(row))
    for problem in reading.tally.skipped:
        print(f"Skipped a file. {problem}", file=sys.stderr)


@app.command()
def finetune(
    task: TaskFile,
    model: Model,
    out: TaskOut,
    overrides: TaskOverrides = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="DIR", help="An earlier --out, to test the gain over it.")
    ] = None,
) -> None:
    """Train on a downstream task, select on dev, and score test. Run again, it resumes."""
    from keblm_ray import downstream
    from keblm_ray.storage import Location
    from keblm_ray.terminal.results import print_results

    file, other = Location.of(task), Location.of(baseline) if baseline else None
    print_results(downstream.finetune(file, overrides or (), model, Location.of(out), other))
    print(f"The model is in {Location.of(out) / 'model'}.", file=sys.stderr)


@app.command()
def evaluate(task: TaskFile, model: Model, overrides: TaskOverrides = None) -> None:
    """Print a model's dev and test scores as JSON. Linking needs no fine-tuning first."""
    from keblm_ray import downstream
    from keblm_ray.storage import Location

    scores, notes = downstream.evaluate(Location.of(task), overrides or (), model)
    for note in notes:
        print(note, file=sys.stderr)
    print(json.dumps(scores, indent=2))


@app.command()
def ablate(
    task: TaskFile,
    run: Annotated[str, typer.Option("--run", metavar="RUN", help="A finished run, or its model.")],
    out: TaskOut,
    overrides: TaskOverrides = None,
) -> None:
    """Fine-tune a run's model with each of its parts left out, against its backbone."""
    from keblm_ray import downstream
    from keblm_ray.storage import Location
    from keblm_ray.terminal.results import print_ablation

    print_ablation(downstream.ablate(Location.of(task), overrides or (), run, Location.of(out)))


def _open(path: str, overrides: list[str] | None, out: str | None) -> tuple["Recipe", "RunFolder"]:
    from keblm_ray.recipe import load_recipe
    from keblm_ray.run_folder import RunFolder
    from keblm_ray.storage import Location

    file = Location.of(path)
    recipe = load_recipe(file, overrides or ())
    if out is None and file.name == "recipe.yaml" and RunFolder(file.parent).is_run:
        return recipe, RunFolder(file.parent)
    return recipe, RunFolder(Location.of(out or f"runs/{PurePosixPath(file.name).stem}"))


@contextmanager
def _driving(folder: "RunFolder") -> Iterator["Console"]:
    from keblm_ray.claim import claimed
    from keblm_ray.terminal.console import quiet_console

    folder.open()
    with claimed(folder.root), quiet_console(folder.log) as console:
        yield console


def _run(recipe: "Recipe", folder: "RunFolder") -> None:
    from keblm_ray.plan import make_plan

    planned = make_plan(recipe, folder)
    with _driving(folder) as console:
        from keblm_ray import pipeline
        from keblm_ray.terminal.progress import watching
        from keblm_ray.terminal.tables import print_gains

        with watching(console) as watch:
            pipeline.run(planned, watch)
    print_gains(planned)


def main() -> None:
    collect_garbage_rarely()
    # `ray job stop` sends this. Like Ctrl-C, it should give up the claim on its way out.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="keblm")
    except (InputError, StageError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
