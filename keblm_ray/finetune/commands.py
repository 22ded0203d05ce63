"""`finetune`, `evaluate` and `ablate`: what is checked first, what runs, and where."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from keblm_ray.config.parsing import as_overrides, override, read_yaml
from keblm_ray.errors import InputError
from keblm_ray.finetune import ablation
from keblm_ray.finetune.ablation import BASELINE, TEXT_ONLY
from keblm_ray.finetune.outcome import Outcome, with_evidence
from keblm_ray.finetune.scheduling import complete
from keblm_ray.finetune.study import Study
from keblm_ray.finetune.trial import inference, with_new_head
from keblm_ray.linking import kept
from keblm_ray.model.device import choose_device
from keblm_ray.model.encoder import NotFiniteError
from keblm_ray.model.manifest import TASK_HEAD
from keblm_ray.model.parameters import load_trained
from keblm_ray.model.saved import SavedModel, open_model
from keblm_ray.pretrain.driver import drive
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.origin import Origin
from keblm_ray.runs.results import Ablation, Downstream, Results
from keblm_ray.runs.status import Terminal
from keblm_ray.store import Location, fingerprint, without_retries
from keblm_ray.store.claim import claimed, take_folder
from keblm_ray.tasks.grid import Grid, load_grid
from keblm_ray.tasks.labelled import Corpus
from keblm_ray.tasks.similarity import Similarity
from keblm_ray.tasks.untuned import load_untuned

log = logging.getLogger(__name__)

MARK, LOG = "study.json", "study.log"
ENTRIES = (
    *("model", "model.next", "scores.json", "results.json", "predictions"),
    *(f"{kept.FOLDER}/{name}" for name in kept.ENTRIES),
    *("ablation.json", "rows", TEXT_ONLY, "trials", "backbones", "drivers", LOG),
)


def finetune(
    file: Location,
    overrides: Sequence[str],
    model: str,
    out: Location,
    baseline: Location | None,
    terminal: Terminal,
) -> Results:
    origin = Origin.at(out / MARK)
    grid, corpus = _for_training(file, overrides, origin)
    try:
        other = Outcome.read(baseline, corpus) if baseline else None
    except InputError as error:
        raise InputError(f"--baseline: {error}") from None
    saved = open_model(model, revision=origin.revision(model))
    if not saved.folder and saved.backbone.revision:
        origin.keep_revision(model, None, saved.backbone.revision)
    study = Study(saved.name, grid, saved, corpus, out, origin)
    if any(f"{each}/".startswith(f"{out}/model/") for each in (saved.folder, saved.backbone.name)):
        raise InputError("--out: it holds the model to start from. Choose another.")
    is_frozen = all(point[0].tune == "fusion" for point in grid.points) and not saved.adapters
    if is_frozen and grid.task.task == "linking":
        raise InputError(f"tune: {model} has no fusion, and linking has no head to train.")

    with _driving(out, origin, corpus, terminal):
        complete([study], out / MARK)
        outcome = study.outcome()
        if other:
            outcome.compare(other, grid.task, corpus)
        outcome.write(out, grid.task, corpus)
        study.publish(outcome.results)
        _tell_run(saved, file, out, {"full": outcome.results})
    return outcome.results


def ablate(
    file: Location, overrides: Sequence[str], run: str, out: Location, terminal: Terminal
) -> Ablation:
    origin = Origin.at(out / MARK)
    grid, corpus = _for_training(file, overrides, origin)
    full = open_model(run, "--run")
    if full.manifest.joint:
        text_only = ablation.plan_text_only(full, grid, out)
        take_folder(out / MARK, origin, ENTRIES, "a fine-tuning")
        drive(text_only, terminal)
        rows = ablation.joint_rows(full, grid, text_only)
    else:
        rows = {name: (grid, saved) for name, saved in ablation.adapter_rows(full).items()}
    studies = [Study(name, *row, corpus, out, origin) for name, row in rows.items()]
    with _driving(out, origin, corpus, terminal):
        complete(studies, out / MARK)
        outcomes = {study.name: study.outcome() for study in studies}
        (out / "rows").delete()
        for name, outcome in outcomes.items():
            if name != BASELINE:
                outcome.compare(outcomes[BASELINE], grid.task, corpus)
            outcome.write(out / "rows" / name, grid.task, corpus)
        table = Ablation(rows={name: outcome.results for name, outcome in outcomes.items()})
        table.write(out / "ablation.json")
        _tell_run(full, file, out, table.rows)
    return table


def evaluate(
    file: Location, overrides: Sequence[str], model: str
) -> tuple[Mapping[str, object], list[str]]:
    """The scores, and the notes on them. A fine-tuned model answers as it was trained to."""
    if override(read_yaml(file), overrides).get("task") == "similarity":
        return _evaluate_similarity(file, overrides, model)
    grid, saved = load_grid(file, overrides), open_model(model)
    tuned, labels = saved.manifest.finetuned, None
    if tuned and tuned.task == grid.task.task:
        labels = tuned.labels
        defaults = {type(grid.task).__name__: grid.task.of_a_stored_model(tuned.settings)}
        grid = load_grid(file, [*as_overrides(tuned.settings), *overrides], defaults)
    elif grid.task.task != "linking":
        raise InputError(f"--model: {model} has no head for {grid.task.task}. Fine-tune it first.")
    task = grid.task.for_model(saved)
    if undecided := [key for key in grid.keys if key in task.answer_keys]:
        raise InputError(f"{undecided[0]}: evaluate takes one value, not a list.")

    corpus = task.read(labels)
    fused = with_new_head(task, saved, corpus)
    if corpus.labels:
        load_trained(fused.head, saved / TASK_HEAD)
    try:
        with inference(fused, task) as encoder:
            final = task.final_answers(encoder, corpus)
            answers = {"dev": final.dev, "test": final.answers}
            if "dev" in corpus.splits and not final.dev:
                answers["dev"] = task.predict(encoder, corpus, "dev")
    except NotFiniteError as error:
        raise InputError(f"--model: {error}.") from None
    scores = {split: task.score(corpus, split, own) for split, own in answers.items() if own}
    notes = task.notes(corpus, encoder.tokenizer)
    calibrated = [final.calibration.describe()] if final.calibration else []
    return with_evidence(scores, final.evidence), notes + calibrated


def _evaluate_similarity(
    file: Location, overrides: Sequence[str], model: str
) -> tuple[Mapping[str, object], list[str]]:
    from keblm_ray.model.assembly import assemble_saved

    task, saved = load_untuned(file, overrides), open_model(model)
    assert isinstance(task, Similarity)
    task, corpus = task.for_model(saved), task.read()
    encoder = assemble_saved(saved, torch.nn.Identity(), choose_device()).eval().encoder()
    try:
        with torch.no_grad():
            scores = {split: task.beside_tfidf(encoder, corpus, split) for split in corpus.splits}
    except NotFiniteError as error:
        raise InputError(f"--model: {error}.") from None
    return scores, corpus.notes


def _for_training(file: Location, overrides: Sequence[str], origin: Origin) -> tuple[Grid, Corpus]:
    grid = load_grid(file, overrides, origin.defaults)
    if grid.task.train is None:
        raise InputError("train: this key is required.")
    return grid, grid.task.read()


def _tell_run(saved: SavedModel, task: Location, out: Location, rows: dict[str, Results]) -> None:
    """If the model is a run's, that run's report gets the results."""
    run = RunFolder(saved.folder.parent) if saved.folder else None
    if not run or not run.overview.exists():
        return
    from keblm_ray.report.page import write_report

    left = Downstream(model=saved.manifest.fingerprint, task=task.name, out=out.name, rows=rows)
    try:
        with without_retries():
            left.write(run.downstream / f"{fingerprint(str(out))}.json")
            write_report(run)
    except (OSError, InputError) as error:
        log.warning(f"The results could not be added to {run.report}: {error}")


@contextmanager
def _driving(out: Location, origin: Origin, corpus: Corpus, terminal: Terminal) -> Iterator[None]:
    from keblm_ray.report.finetuning import discard_report

    take_folder(out / MARK, origin, ENTRIES, "a fine-tuning")
    with claimed(out), terminal(out / LOG):
        _tell_corrections(origin, corpus)
        origin.write(out / MARK)
        yield
        discard_report(out)


def _tell_corrections(origin: Origin, corpus: Corpus) -> None:
    """A trial is known by the names that it read, so it cannot keep an older reader."""
    sources = {type(each).__name__: each for each in corpus.sources.values()}
    for name, source in sources.items():
        if origin.versions.get(name, source.version) < source.version:
            log.warning(
                f"dictionary: the format {source.format} has been corrected since this fine-tuning "
                f"was made. {source.correction} If that changes its names, it trains again, and "
                "its earlier trials are kept."
            )
    origin.keep_versions(sources.values(), take_corrections=True)
