"""Runs the commands `finetune` and `ablate`.

For adapters, an ablation's rows are the KEBLM paper's Table 7 and a control that it lacks, all from
one run's weights. For joint pretraining, they are the Clinical KB-BERT paper's Table 3.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import combinations

from keblm_ray.config.settings import KeysFile
from keblm_ray.errors import InputError
from keblm_ray.finetuning.study import Baseline, Study, read_baseline, run_studies, task_kind
from keblm_ray.finetuning.tracking import tracker_record
from keblm_ray.linking.saved_linker import LINKER_FILES, LINKER_FOLDER
from keblm_ray.model.loader import SavedModel
from keblm_ray.model.sentence_files import with_published_modules
from keblm_ray.pretrain.driver import drive, open_run
from keblm_ray.pretrain.plan import Plan, make_plan
from keblm_ray.runs import migrate
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.metadata import RunMetadata
from keblm_ray.runs.results import Ablation, Downstream, Results
from keblm_ray.runs.status import Terminal
from keblm_ray.store import Location, fingerprint, without_retries
from keblm_ray.store.lease import hold_lease, reserve_folder
from keblm_ray.tasks.base import TaskData
from keblm_ray.tasks.grid import Grid, load_grid
from keblm_ray.trackers.processes import require_trackers, tracking

log = logging.getLogger(__name__)

MARK, LOG = "study.json", "study.log"
BASELINE, TEXT_ONLY = "backbone", "text-only"
ENTRIES = (
    *("model", "model.next", "scores.json", "results.json", "predictions"),
    *(f"{LINKER_FOLDER}/{name}" for name in LINKER_FILES),
    *("ablation.json", "rows", TEXT_ONLY, "trials", "backbones", "trackers", "drivers", LOG),
)
MAX_ADAPTERS = 6
"""An ablation has at most this many adapters, since each one doubles the rows."""


def finetune(
    file: KeysFile,
    overrides: Sequence[str],
    model: str,
    out: Location,
    baseline: Location | None,
    terminal: Terminal,
) -> Results:
    """Trains the grid's trials, selects one point on dev, and writes its model and its scores."""
    metadata = RunMetadata.at(out / MARK)
    grid, data = _for_training(file, overrides, metadata)
    out = out.as_private_as(data.input_files())
    try:
        earlier = read_baseline(baseline, data) if baseline else None
    except InputError as error:
        raise InputError(f"--baseline: {error}") from None
    saved = SavedModel.from_pretrained(model, revision=metadata.revision(model), vectors=False)
    saved = _with_modules(grid.task.start_from(saved), grid, metadata)
    if not saved.folder and saved.backbone.revision:
        metadata.pin_revision(model, None, saved.backbone.revision)
    study = Study(saved.name, grid, saved, data, out, metadata)
    if any(f"{path}/".startswith(f"{out}/model/") for path in (saved.folder, saved.backbone.name)):
        raise InputError("--out: it holds the model to start from. Choose another.")
    is_frozen = all(point[0].tune == "fusion" for point in grid.points) and not saved.adapters
    if is_frozen and not grid.task.has_head:
        raise InputError(f"tune: {model} has no fusion, and {grid.task.task} has no head to train.")

    with _driving(out, metadata, data, terminal), _tracking({"full": study}) as tracked:
        run_studies([study], out / MARK)
        results = tracked["full"] = study.results(earlier)
        study.write(out, results)
        study.publish(results)
        _add_to_report(saved, file, out, {"full": results})
    return results


def ablate(
    file: Location, overrides: Sequence[str], run: str, out: Location, terminal: Terminal
) -> Ablation:
    """Fine-tunes a run's model with each of its parts left out, and compares with its backbone."""
    metadata = RunMetadata.at(out / MARK)
    grid, data = _for_training(file, overrides, metadata)
    out = out.as_private_as([*data.input_files(), Location.of(run)])
    full = grid.task.start_from(SavedModel.from_pretrained(run, "--run"))
    if full.manifest.joint:
        text_only = plan_text_only(full, grid, out)
        reserve_folder(out / MARK, metadata, ENTRIES, "a fine-tuning")
        drive(text_only, terminal)
        rows = _joint_rows(full, grid, text_only)
    else:
        rows = {name: (grid, saved) for name, saved in _adapter_rows(full).items()}
    studies = [
        Study(name, row_grid, _with_modules(saved, row_grid, metadata), data, out, metadata)
        for name, (row_grid, saved) in rows.items()
    ]
    *variants, control = studies
    by_name = {study.name: study for study in studies}
    with _driving(out, metadata, data, terminal), _tracking(by_name) as tracked:
        run_studies(studies, out / MARK)
        baseline = Baseline(control.name, control.predictions)
        table = Ablation(rows={study.name: study.results(baseline) for study in variants})
        table.rows[control.name] = control.results(None)
        tracked.update(table.rows)
        (out / "rows").delete()
        for study in studies:
            study.write(out / "rows" / study.name, table.rows[study.name])
        table.write(out / "ablation.json")
        _add_to_report(full, file, out, table.rows)
    return table


def _with_modules(saved: SavedModel, grid: Grid, metadata: RunMetadata) -> SavedModel:
    """Gives a bare backbone its sentence modules if the task pools. That may ask the hub."""
    if saved.is_trained or "pooling" not in type(grid.task).model_fields:
        return saved
    if metadata.first_format < 3:
        return replace(saved, backbone=migrate.with_earlier_pooling(saved.backbone, {}))
    return replace(saved, backbone=with_published_modules(saved.backbone))


def _for_training(
    file: KeysFile, overrides: Sequence[str], metadata: RunMetadata
) -> tuple[Grid, TaskData]:
    """Reads the task's grid, with the defaults that the fine-tuning began with, and its data."""
    grid = load_grid(file, overrides)
    if grid.task.train is None:
        raise InputError("train: this key is required.")
    require_trackers(grid.task.trackers)
    settings = metadata.kept(task_kind(grid.task), grid.task)
    points = [[metadata.fill_sources(settings.fill(t)) for t in point] for point in grid.points]
    grid = replace(grid, points=points)
    return grid, grid.task.read()


@contextmanager
def _driving(
    out: Location, metadata: RunMetadata, data: TaskData, terminal: Terminal
) -> Iterator[None]:
    """Holds the folder for this process, opens its log, and stores its metadata."""
    from keblm_ray.report.pages import discard_report

    reserve_folder(out / MARK, metadata, ENTRIES, "a fine-tuning")
    with hold_lease(out), terminal(out / LOG):
        # A trial is known by the names that it read, so it trains again only if those differ.
        for source in data.sources.values():
            settings = metadata.kept_source(source)
            if settings.versions and source.version not in settings.versions:
                log.warning(
                    f"dictionary: the format {source.format} has been corrected since this "
                    f"fine-tuning was made. {source.correction} If that changes its names, it "
                    "trains again, and its earlier trials are kept."
                )
            settings.use_version(source.version)
        metadata.write(out / MARK)
        yield
        discard_report(out)


@contextmanager
def _tracking(studies: dict[str, Study]) -> Iterator[dict[str, Results]]:
    """Yields a place for the studies' results, from which the task's trackers get them."""
    first, results = next(iter(studies.values())), dict[str, Results]()
    with tracking(first.grid.task.trackers, first.root, partial(tracker_record, studies, results)):
        yield results


def _add_to_report(
    saved: SavedModel, task: KeysFile, out: Location, rows: dict[str, Results]
) -> None:
    """Adds the results to the report of the run that made the model, if there is one."""
    run = RunFolder(saved.folder.parent) if saved.folder else None
    if not run or not run.overview.exists():
        return
    from keblm_ray.report.pages import write_report

    record = Downstream(model=saved.manifest.fingerprint, task=task.name, out=out.name, rows=rows)
    try:
        with without_retries():
            record.write(run.downstream / f"{fingerprint(str(out))}.json")
            write_report(run)
    except (OSError, InputError) as error:
        log.warning(f"The results could not be added to {run.report}: {error}")


def _adapter_rows(full: SavedModel) -> dict[str, SavedModel]:
    """Returns each row's model. Without consolidation, the fusion learns from the task alone."""
    if full.finder and not full.adapters:
        raise InputError(f"--run: {full.name} only finds mentions, so only tagging can use it.")
    if not full.adapters or full.manifest.finetuned:
        raise InputError(f"--run: {full.name} is not a pretraining run, or the model of one.")
    count = len(full.adapters)
    if count > MAX_ADAPTERS:
        problem = f"{count} adapters have too many subsets. {MAX_ADAPTERS} is the most."
        raise InputError(f"--run: {problem}")
    fresh = replace(full, has_trained_fusion=False)
    sizes = range(count - 1, 0, -1)
    subsets = (subset for size in sizes for subset in combinations(full.adapters, size))
    return {
        "full": full,
        "no-consolidation": fresh,
        **{f"no-consolidation-only-{'+'.join(s)}": replace(fresh, adapters=s) for s in subsets},
        "untrained-adapters": replace(fresh, has_trained_adapters=False),
        BASELINE: replace(full, adapters=()),
    }


def plan_text_only(full: SavedModel, grid: Grid, out: Location) -> Plan:
    """Plans the run again with no weight on triples, so it reads the same text at each step."""
    assert full.folder is not None
    run = RunFolder(full.folder.parent)
    for changes in grid.task.ablations().values():
        if varied := [key for key in changes if key in grid.keys]:
            raise InputError(f"{varied[0]}: the ablation has a row for each value. Give one.")
    if not run.is_run:
        raise InputError(f"--run: give the run that made {full.name}. Its recipe trains again.")
    try:
        same = make_plan(*open_run(run.recipe.uri, (), out=None))
    except InputError as error:
        raise InputError(f"--run: its recipe trains again on text alone, but {error}") from None
    if same.uncompared:  # The control would read corrected text, and the model may not have.
        raise InputError(
            f"--run: a reader has been corrected since its model. First `keblm run {run.recipe}`, "
            "which trains only if its examples differ."
        )
    if same.final.fingerprint != full.manifest.fingerprint:
        problem = f"the recipe or sources of {run.root} have changed since its model."
        raise InputError(f"--run: {problem}")
    assert same.recipe.joint is not None
    if not same.recipe.joint.triples or not same.recipe.joint.weights.triples:
        raise InputError(f"--run: {run.root} trained on text alone. Use finetune with --baseline.")
    recipe, _ = open_run(run.recipe.uri, ["joint.weights.triples=0"], out=None)
    is_prepared = all(t.is_done for t in same.tables.values()) and not same.example_builds()
    control = RunFolder(out / TEXT_ONLY, prepared=run.root if is_prepared else None)
    return make_plan(recipe, control, same.metadata)


def _joint_rows(
    full: SavedModel, grid: Grid, text_only: Plan
) -> dict[str, tuple[Grid, SavedModel]]:
    """Returns each row's grid and model, once `text_only` has been pretrained."""
    rows = {"full": (grid, full)}
    for suffix, changes in grid.task.ablations().items():
        points = [[task.model_copy(update=changes) for task in point] for point in grid.points]
        rows[f"full-{suffix}"] = replace(grid, points=points), full
    rows[TEXT_ONLY] = grid, SavedModel.from_pretrained(text_only.run.root.uri)
    rows[BASELINE] = grid, SavedModel.from_backbone(text_only.recipe.backbone, text_only.backbone)
    return rows
