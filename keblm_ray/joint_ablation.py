"""The rows of the Clinical KB-BERT paper's Table 3. One of them has to be pretrained first."""

from dataclasses import replace

from keblm_ray.driver import drive
from keblm_ray.errors import InputError
from keblm_ray.model.bundle import Bundle, open_bundle, plain_bundle
from keblm_ray.plan import Plan, make_plan
from keblm_ray.recipe import load_recipe
from keblm_ray.run_folder import RunFolder
from keblm_ray.storage import Location
from keblm_ray.tasks.ablation import BASELINE, TEXT_ONLY
from keblm_ray.tasks.grid import Grid
from keblm_ray.tasks.tagging import Tagging


def plan_text_only(full: Bundle, grid: Grid, out: Location) -> Plan:
    """The run again with no weight on triples, so that it reads the same text at each step."""
    assert full.folder is not None
    run = RunFolder(full.folder.parent)
    if "span_correction" in grid.keys:
        raise InputError("span_correction: the ablation has a row for each value. Give one.")
    if not run.is_run:
        raise InputError(f"--run: give the run that made {full.name}. Its recipe trains again.")
    try:
        same = make_plan(load_recipe(run.root / "recipe.yaml"), run)
    except InputError as error:
        raise InputError(f"--run: its recipe trains again on text alone, but {error}") from None
    if same.final.fingerprint != full.manifest.fingerprint:
        raise InputError(
            f"--run: the recipe or sources of {run.root} have changed since its model."
        )
    assert same.recipe.joint is not None
    if not same.final.knowledge or not same.recipe.joint.weights.triples:
        raise InputError(f"--run: {run.root} trained on text alone. Use finetune with --baseline.")
    recipe = load_recipe(run.root / "recipe.yaml", ["joint.weights.triples=0"])
    is_prepared = all(each.is_done for each in same.tables.values()) and not same.example_builds()
    return make_plan(recipe, RunFolder(out / TEXT_ONLY, run.root if is_prepared else None))


def joint_rows(full: Bundle, grid: Grid, text_only: Plan) -> dict[str, tuple[Grid, Bundle]]:
    """Pretrains `text_only`, unless that is done."""
    drive(text_only)
    rows = {"full": (grid, full)}
    if isinstance(grid.task, Tagging):
        other = {"span_correction": not grid.task.span_correction}
        points = [[task.model_copy(update=other) for task in point] for point in grid.points]
        word = "with" if other["span_correction"] else "without"
        rows[f"full-{word}-span-correction"] = replace(grid, points=points), full
    rows[TEXT_ONLY] = grid, open_bundle(str(text_only.run.root))
    rows[BASELINE] = grid, plain_bundle(text_only.recipe.backbone, text_only.final.backbone)
    return rows
