"""Defines the commands about a recipe, its sources and its run."""

from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from keblm_ray.cli.output import print_source_rows, print_source_summary, print_spans
from keblm_ray.cli.parameters import Words, argument, location, option
from keblm_ray.errors import InputError

if TYPE_CHECKING:
    from keblm_ray.runs.folder import RunFolder
    from keblm_ray.runs.recipe import Recipe

RecipeFile = Annotated[str, argument("RECIPE", "A YAML file.")]
Overrides = Annotated[Words, argument("[KEY=VALUE]...", "Such as adapters.synonyms.steps=50.")]
Out = Annotated[str | None, option("DIR_OR_URI", "The run's folder. By default runs/RECIPE_NAME.")]
RunPath = Annotated[str, argument("RUN", "What --out was.")]


def demo(
    overrides: Overrides = None,
    out: Annotated[str, option("DIR", "The run's folder.")] = "runs/demo",
) -> None:
    """Run the whole pipeline on the Human Phenotype Ontology."""
    with _forking_workers():
        from keblm_ray.pretrain.demo import NOTE, demo_recipe, mark_note
        from keblm_ray.runs.folder import RunFolder

        folder = RunFolder(location(out))
        _run(demo_recipe(folder, overrides or ()), folder)
    print(f"\nkeblm annotate marks a vocabulary's concepts in notes, such as this one:\n{NOTE}\n")
    print_spans(mark_note(folder))


def tutorial(out: Annotated[str, option("DIR", "A new or empty folder.")] = "tutorial") -> None:
    """Write the tutorial's small vocabulary, its recipe, and a notebook."""
    from keblm_ray.store.outputs import empty_folder

    folder = empty_folder(out, "--out")
    location(str(Path(__file__).parents[1] / "tutorial")).copy_to(folder)
    print(f"The files are in {folder}. There, try `keblm run recipe.yaml`, or open notebook.ipynb.")


def run(recipe: RecipeFile, overrides: Overrides = None, out: Out = None) -> None:
    """Train every stage that is not yet done. Run again, it resumes."""
    with _forking_workers():
        from keblm_ray.pretrain.driver import open_run

        _run(*open_run(recipe, overrides or (), out))


def prepare(recipe: RecipeFile, overrides: Overrides = None, out: Out = None) -> None:
    """Read the sources into Parquet tables, and count their rows."""
    from keblm_ray.cli.progress import showing_progress
    from keblm_ray.pretrain.driver import driving, open_run
    from keblm_ray.pretrain.plan import as_private_as_inputs, plan_tables

    loaded, folder = open_run(recipe, overrides or (), out)
    folder, metadata = as_private_as_inputs(folder, loaded, []), folder.metadata()
    tables = plan_tables(loaded, folder, metadata)
    with driving(loaded, folder, metadata, showing_progress):
        from keblm_ray.cli.summaries import print_sources
        from keblm_ray.pretrain import pipeline

        pipeline.prepare(tables, folder)
    print_sources(tables)


def plan(
    recipe: RecipeFile,
    overrides: Overrides = None,
    out: Out = None,
    hardware: Annotated[
        str | None, option("GPUS", "Project minutes and memory on these, such as 8xH100.")
    ] = None,
) -> None:
    """Show the stages, with their steps, minutes and memory. Prepares data, but trains nothing."""
    from keblm_ray.cli.progress import showing_progress
    from keblm_ray.pretrain.driver import driving, open_run
    from keblm_ray.pretrain.plan import make_plan

    planned = make_plan(*open_run(recipe, overrides or (), out))
    with driving(planned.recipe, planned.run, planned.metadata, showing_progress):
        from keblm_ray.cli.summaries import print_estimate, print_plan, print_projection
        from keblm_ray.cluster.cost import Hardware
        from keblm_ray.cluster.startup import cluster_address
        from keblm_ray.pretrain import pipeline

        gpus = Hardware.parse(hardware) if hardware else None
        schedule, capacity = pipeline.preview(planned, gpus)
    print_plan(schedule, capacity, is_real=not gpus)
    pipeline.check_fit(planned, capacity)
    if gpus:
        print_projection(schedule, capacity, gpus)
    elif cluster_address() not in (None, "local"):
        print("For minutes and memory on this cluster, run `keblm check`, or give --hardware.")
    elif any(entry.work for entry in schedule):
        print_estimate(planned, schedule, capacity)


def check(recipe: RecipeFile, overrides: Overrides = None, out: Out = None) -> None:
    """Try the recipe on each node, and time a few steps of each stage. Keeps only prepared data."""
    from keblm_ray.cli.progress import showing_progress
    from keblm_ray.pretrain.driver import driving, open_run
    from keblm_ray.pretrain.plan import make_plan

    with _forking_workers():
        planned = make_plan(*open_run(recipe, overrides or (), out))
        with driving(planned.recipe, planned.run, planned.metadata, showing_progress) as watch:
            from keblm_ray.cli.summaries import print_check
            from keblm_ray.pretrain import dry_run

            found = dry_run.check(planned, watch)
    print_check(found)


def status(run: RunPath) -> None:
    """Show where a run stands, and whether its driver is alive. Works from any machine."""
    from keblm_ray.cli.progress import print_status
    from keblm_ray.runs.status import read_status

    print_status(read_status(location(run)))


def inspect(
    format: Annotated[str, argument("FORMAT", "Such as umls, pubmed or obo.")],
    path: Annotated[str, argument("PATH", "A file, a folder, a zip archive or a glob.")],
    settings: Annotated[
        Words, argument("[KEY=VALUE]...", "Such as 'scopes=[EXACT, NARROW]'.")
    ] = None,
    table: Annotated[str | None, option("T", "Print this table as JSON Lines.")] = None,
) -> None:
    """Count the rows that one source gives and show the first, or print a table. Starts no Ray."""
    from keblm_ray.config.settings import override, validate
    from keblm_ray.data.inspection import read_partitions
    from keblm_ray.sources import FORMATS
    from keblm_ray.store.outputs import protect_standard_output

    kind = FORMATS[format.lower()]
    if table is not None and table not in kind.tables:
        raise InputError(f"--table: {format} has no {table}. It has {', '.join(kind.tables)}.")
    source = validate(kind, override({"path": path}, settings or ()))
    with closing(read_partitions(source)) as partitions:
        if table is None:
            print_source_summary(partitions, source.is_clinical)
        else:
            protect_standard_output(source.locations())
            print_source_rows(partitions, table)


def report(
    run: Annotated[str, argument("RUN", "The --out of a run, a finetune or an ablate.")],
    out: Annotated[str | None, option("FILE", "By default report.html in that folder.")] = None,
    errors: Annotated[
        int, option("N", "Show N of a linker's errors on dev, with their text.", min=0)
    ] = 0,
) -> None:
    """Write the report of a fine-tuning, or of a run, also while it trains."""
    from keblm_ray.report.pages import write_finetuning_report, write_report
    from keblm_ray.runs.folder import RunFolder
    from keblm_ray.store import without_retries

    folder = RunFolder(location(run))
    if out and not out.lower().endswith((".html", ".htm")):
        raise InputError("--out: its name should end in .html.")
    file = (location(out) if out else folder.report).as_private_as([folder.root])
    with without_retries():
        if (folder.root / "study.json").exists():
            write_finetuning_report(folder.root, file, errors)
        elif errors:
            raise InputError("--errors: it needs the results of a finetune for linking.")
        else:
            write_report(folder, file)
    print(file)


def schema() -> None:
    """Print the JSON Schema of recipes, which gives an editor completion."""
    from keblm_ray.config.registry import STORED_SCHEMA, has_plugins

    if has_plugins():
        from keblm_ray.runs.schema import schema_text

        print(schema_text(), end="")
    else:
        print(STORED_SCHEMA.read_text("utf-8"), end="")


def _forking_workers() -> AbstractContextManager[None]:
    """Starts the process that workers are forked from. It imports while this one plans."""
    from keblm_ray.cluster.forking import fork_server

    return fork_server()


def _run(recipe: "Recipe", folder: "RunFolder") -> None:
    """Plans the stages, trains those that are not done, and prints the gains."""
    from keblm_ray.cli.progress import showing_progress
    from keblm_ray.pretrain.driver import drive
    from keblm_ray.pretrain.plan import make_plan

    planned = make_plan(recipe, folder)
    drive(planned, showing_progress)
    from keblm_ray.cli.summaries import print_gains

    print_gains(planned)
