"""The commands about a recipe and its run."""

import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from keblm_ray.errors import InputError

if TYPE_CHECKING:
    from keblm_ray.recipe import Recipe
    from keblm_ray.run_folder import RunFolder

RecipeFile = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as adapters.synonyms.steps=50."),
]
Out = Annotated[
    str | None,
    typer.Option(metavar="DIR_OR_URI", help="The run's folder. By default runs/RECIPE_NAME."),
]
RunPath = Annotated[str, typer.Argument(metavar="RUN", help="What --out was.")]


def demo(
    overrides: Overrides = None,
    out: Annotated[str, typer.Option(metavar="DIR", help="The run's folder.")] = "runs/demo",
) -> None:
    """Run the whole pipeline on the Human Phenotype Ontology."""
    from keblm_ray.demo import demo_recipe
    from keblm_ray.run_folder import RunFolder
    from keblm_ray.storage import Location

    _run(demo_recipe(overrides or ()), RunFolder(Location.of(out)))


def run(recipe: RecipeFile, overrides: Overrides = None, out: Out = None) -> None:
    """Train every stage that is not yet done. Run again, it resumes."""
    from keblm_ray.driver import open_run

    _run(*open_run(recipe, overrides or (), out))


def prepare(recipe: RecipeFile, overrides: Overrides = None, out: Out = None) -> None:
    """Read the sources into Parquet tables, and count their rows."""
    from keblm_ray.driver import driving, open_run
    from keblm_ray.plan import plan_tables

    loaded, folder = open_run(recipe, overrides or (), out)
    tables = plan_tables(loaded, folder)
    with driving(folder):
        from keblm_ray import pipeline
        from keblm_ray.terminal.tables import print_sources

        pipeline.prepare(tables, folder)
    print_sources(tables)


def plan(recipe: RecipeFile, overrides: Overrides = None, out: Out = None) -> None:
    """Show the stages, their steps and their resources. Prepares the data, but trains nothing."""
    from keblm_ray.driver import driving, open_run
    from keblm_ray.plan import make_plan

    planned = make_plan(*open_run(recipe, overrides or (), out))
    with driving(planned.run):
        from keblm_ray import pipeline
        from keblm_ray.terminal.tables import print_plan

        jobs, capacity = pipeline.preview(planned)
    print_plan(jobs, capacity)
    pipeline.check_fit(planned, capacity)


def status(run: RunPath) -> None:
    """Show where a run stands, and whether its driver is alive. Works from any machine."""
    from keblm_ray.status import read_status
    from keblm_ray.storage import Location
    from keblm_ray.terminal.status import print_status

    print_status(read_status(Location.of(run)))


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


def report(
    run: RunPath,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="By default report.html in the run.")
    ] = None,
) -> None:
    """Write a run's report, also while it trains. Works from any machine."""
    from keblm_ray.report.page import write_report
    from keblm_ray.run_folder import RunFolder
    from keblm_ray.storage import Location

    folder = RunFolder(Location.of(run))
    if out and not out.lower().endswith((".html", ".htm")):
        raise InputError("--out: its name should end in .html.")
    write_report(folder, file := Location.of(out) if out else folder.report, patient=False)
    print(file)


def schema() -> None:
    """Print the JSON Schema of recipes, which gives an editor completion."""
    from keblm_ray.reference import recipe_schema

    print(json.dumps(recipe_schema(), indent=2))


def _run(recipe: "Recipe", folder: "RunFolder") -> None:
    from keblm_ray.driver import drive
    from keblm_ray.plan import make_plan

    drive(planned := make_plan(recipe, folder))
    from keblm_ray.terminal.tables import print_gains

    print_gains(planned)
