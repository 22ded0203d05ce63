"""Defines the commands that score models on downstream tasks, with or without fine-tuning."""

import json
from typing import Annotated

import typer

from keblm_ray.cli.output import print_comparison, print_note, print_results
from keblm_ray.cli.parameters import Words, argument, location, option

TaskFile = Annotated[str, argument("TASK", "A YAML file, as in jobs/tasks.")]
TaskOverrides = Annotated[
    Words, argument("[KEY=VALUE]...", "Such as epochs=3, or the grid 'seed=[0, 1]'.")
]
Model = Annotated[str, option("M", "A run, a model folder, or a Hugging Face encoder.")]
TaskOut = Annotated[str, option("DIR_OR_URI", "Where the results go.")]


def finetune(
    task: TaskFile,
    model: Model,
    out: TaskOut,
    overrides: TaskOverrides = None,
    baseline: Annotated[
        str | None, option("DIR", "An earlier --out, to test the gain over it.")
    ] = None,
) -> None:
    """Train on a downstream task, select on dev, and score test. Run again, it resumes."""
    from keblm_ray.cli.progress import showing_progress
    from keblm_ray.finetuning import commands
    from keblm_ray.report import tables

    file, folder = location(task), location(out)
    other = location(baseline) if baseline else None
    results = commands.finetune(file, overrides or (), model, folder, other, showing_progress)
    grid, coverage = tables.grid_table(results), tables.coverage_table(results)
    scores = tables.scores_table(results)
    if results.failure:  # It is the first of the notes above the scores.
        print_results(scores, grid)
        print_note(f"{folder / 'model'} has the model, but dev shows no sign that it works.")
    else:
        print_results(grid, scores, coverage)
        print_note(f"The model is in {folder / 'model'}.")


def evaluate(
    task: TaskFile,
    model: Model,
    overrides: TaskOverrides = None,
    tagger: Annotated[str | None, option("T", "Finds the spans of an annotation task.")] = None,
) -> None:
    """Print a model's dev and test scores as JSON. Linking needs no fine-tuning first."""
    from keblm_ray.evaluation import commands

    scores, notes = commands.evaluate(location(task), overrides or (), model, tagger)
    print_note(*notes)
    print(json.dumps(scores, indent=2))


def compare(
    tasks: Annotated[list[str], argument("TASK...", "YAML files, or folders of them.")],
    model: Annotated[list[str], option("M", "As for evaluate. Several are taken as seeds.")],
    baseline: Annotated[Words, option("M", "By default the model's backbone.")] = None,
    test: Annotated[bool, typer.Option("--test", help="Score test in place of dev.")] = False,
    out: Annotated[
        str | None, option("DIR_OR_URI", "Keeps the scores, and reuses answers.")
    ] = None,
) -> None:
    """Test a model's gain on tasks of linking, annotation or similarity, without fine-tuning."""
    from keblm_ray.cli.progress import showing_progress
    from keblm_ray.evaluation import commands

    split, folder = "test" if test else "dev", location(out) if out else None
    comparison = commands.compare(tasks, model, baseline or (), split, folder, showing_progress)
    print_comparison(comparison)


def ablate(
    task: TaskFile,
    run: Annotated[str, option("RUN", "A finished run, or its model.", "--run")],
    out: TaskOut,
    overrides: TaskOverrides = None,
) -> None:
    """Fine-tune a run's model with each of its parts left out, against its backbone."""
    from keblm_ray.cli.progress import showing_progress
    from keblm_ray.finetuning import commands
    from keblm_ray.report import tables

    file, folder = location(task), location(out)
    ablation = commands.ablate(file, overrides or (), run, folder, showing_progress)
    print_results(tables.ablation_table(ablation.rows))
