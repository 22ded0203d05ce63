"""The rows of an ablation.

For adapters, they are the KEBLM paper's Table 7 and a control that it lacks, all from one run's
weights. For joint pretraining, they are the Clinical KB-BERT paper's Table 3.
"""

from dataclasses import replace
from itertools import combinations

from keblm_ray.errors import InputError
from keblm_ray.model.saved import SavedModel, open_model, plain_model
from keblm_ray.pretrain.driver import open_run
from keblm_ray.pretrain.plan import Plan, make_plan
from keblm_ray.runs.folder import RunFolder
from keblm_ray.store import Location
from keblm_ray.tasks.grid import Grid
from keblm_ray.tasks.tagging import Tagging

BASELINE, TEXT_ONLY = "backbone", "text-only"
MAX_ADAPTERS = 6
"""Each one more doubles the rows."""


def adapter_rows(full: SavedModel) -> dict[str, SavedModel]:
    """Without consolidation, the fusion starts afresh and learns from the task alone."""
    if not full.adapters or full.manifest.finetuned:
        raise InputError(f"--run: {full.name} is not a pretraining run, or the model of one.")
    count = len(full.adapters)
    if count > MAX_ADAPTERS:
        problem = f"{count} adapters have too many subsets. {MAX_ADAPTERS} is the most."
        raise InputError(f"--run: {problem}")
    fresh = replace(full, has_trained_fusion=False)
    sizes = range(count - 1, 0, -1)
    subsets = (each for size in sizes for each in combinations(full.adapters, size))
    return {
        "full": full,
        "no-consolidation": fresh,
        **{f"no-consolidation-only-{'+'.join(s)}": replace(fresh, adapters=s) for s in subsets},
        "untrained-adapters": replace(fresh, has_trained_adapters=False),
        BASELINE: replace(full, adapters=()),
    }


def plan_text_only(full: SavedModel, grid: Grid, out: Location) -> Plan:
    """The run again with no weight on triples, so that it reads the same text at each step."""
    assert full.folder is not None
    run = RunFolder(full.folder.parent)
    if "span_correction" in grid.keys:
        raise InputError("span_correction: the ablation has a row for each value. Give one.")
    if not run.is_run:
        raise InputError(f"--run: give the run that made {full.name}. Its recipe trains again.")
    file = (run.root / "recipe.yaml").uri
    try:
        same = make_plan(*open_run(file, (), out=None))
    except InputError as error:
        raise InputError(f"--run: its recipe trains again on text alone, but {error}") from None
    if same.final.fingerprint != full.manifest.fingerprint:
        problem = f"the recipe or sources of {run.root} have changed since its model."
        raise InputError(f"--run: {problem}")
    assert same.recipe.joint is not None
    if not same.recipe.joint.triples or not same.recipe.joint.weights.triples:
        raise InputError(f"--run: {run.root} trained on text alone. Use finetune with --baseline.")
    recipe, _ = open_run(file, ["joint.weights.triples=0"], out=None)
    is_prepared = all(each.is_done for each in same.tables.values()) and not same.example_builds()
    control = RunFolder(out / TEXT_ONLY, prepared=run.root if is_prepared else None)
    return make_plan(recipe, control, same.origin)


def joint_rows(full: SavedModel, grid: Grid, text_only: Plan) -> dict[str, tuple[Grid, SavedModel]]:
    """Once `text_only` has been pretrained."""
    rows = {"full": (grid, full)}
    if isinstance(grid.task, Tagging):
        other = {"span_correction": not grid.task.span_correction}
        points = [[task.model_copy(update=other) for task in point] for point in grid.points]
        word = "with" if other["span_correction"] else "without"
        rows[f"full-{word}-span-correction"] = replace(grid, points=points), full
    rows[TEXT_ONLY] = grid, open_model(text_only.run.root.uri)
    rows[BASELINE] = grid, plain_model(text_only.recipe.backbone, text_only.final.backbone)
    return rows
