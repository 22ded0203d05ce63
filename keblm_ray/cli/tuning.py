"""The commands about a downstream task."""

import json
import sys
from typing import Annotated

import typer

TaskFile = Annotated[str, typer.Argument(metavar="TASK", help="A YAML file, as in jobs/tasks.")]
TaskOverrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as epochs=3, or the grid 'seed=[0, 1]'."),
]
Model = Annotated[
    str, typer.Option(metavar="M", help="A run, a model folder, or a Hugging Face encoder.")
]
TaskOut = Annotated[str, typer.Option(metavar="DIR_OR_URI", help="Where the results go.")]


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


def evaluate(task: TaskFile, model: Model, overrides: TaskOverrides = None) -> None:
    """Print a model's dev and test scores as JSON. Linking needs no fine-tuning first."""
    from keblm_ray import downstream
    from keblm_ray.storage import Location

    scores, notes = downstream.evaluate(Location.of(task), overrides or (), model)
    for note in notes:
        print(note, file=sys.stderr)
    print(json.dumps(scores, indent=2))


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
