"""`finetune`, `evaluate` and `ablate`: what is checked first, what runs, and where."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from keblm_ray.claim import claimed, mark_as_ours
from keblm_ray.errors import InputError
from keblm_ray.model.bundle import Bundle, open_bundle
from keblm_ray.model.view import NotFinite
from keblm_ray.run_folder import RunFolder
from keblm_ray.settings import fingerprint
from keblm_ray.storage import Location
from keblm_ray.tasks.ablation import BASELINE, TEXT_ONLY, ablations
from keblm_ray.tasks.base import Corpus
from keblm_ray.tasks.grid import Grid, load_grid
from keblm_ray.tasks.results import SCORED, Ablation, Outcome, Results, Scores
from keblm_ray.tasks.study import Study
from keblm_ray.tasks.trial import inference, load_stack
from keblm_ray.terminal.console import quiet_console

if TYPE_CHECKING:
    from keblm_ray.train.nodes import Cluster

log = logging.getLogger(__name__)

MARK, LOG = "study.json", "study.log"
ENTRIES = (
    *("model", "model.next", "scores.json", "results.json", "predictions"),
    *("ablation.json", "rows", TEXT_ONLY, "trials", "backbones", "drivers", LOG),
)


def finetune(
    file: Location, overrides: Sequence[str], model: str, out: Location, baseline: Location | None
) -> Results:
    grid, corpus = _for_training(file, overrides)
    try:
        other = Outcome.read(baseline, corpus) if baseline else None
    except InputError as error:
        raise InputError(f"--baseline: {error}") from None
    study = Study(model, grid, bundle := open_bundle(model), corpus, out)
    if any(
        f"{each}/".startswith(f"{out}/model/") for each in (bundle.folder, bundle.backbone.name)
    ):
        raise InputError("--out: it holds the model to start from. Choose another.")
    is_frozen = all(point[0].tune == "fusion" for point in grid.points) and not bundle.adapters
    if is_frozen and grid.task.task == "linking":
        raise InputError(f"tune: {model} has no fusion, and linking has no head to train.")

    with _driving(out):
        _complete([study])
        outcome = study.outcome()
        if other:
            outcome.compare(other, grid.task, corpus)
        outcome.write(out, grid.task, corpus)
        study.publish(outcome.results)
        _tell_run(bundle, file, out, {"full": outcome.results})
    return outcome.results


def ablate(file: Location, overrides: Sequence[str], run: str, out: Location) -> Ablation:
    grid, corpus = _for_training(file, overrides)
    if (full := open_bundle(run, "--run")).manifest.joint:
        from keblm_ray.joint_ablation import joint_rows, plan_text_only

        text_only = plan_text_only(full, grid, out)
        _take(out)
        rows = joint_rows(full, grid, text_only)
    else:
        rows = {name: (grid, bundle) for name, bundle in ablations(full).items()}
    studies = [Study(name, *row, corpus, out) for name, row in rows.items()]
    with _driving(out):
        _complete(studies)
        outcomes = {study.name: study.outcome() for study in studies}
        (out / "rows").delete()
        for name, outcome in outcomes.items():
            if name != BASELINE:
                outcome.compare(outcomes[BASELINE], grid.task, corpus)
            outcome.write(out / "rows" / name, grid.task, corpus)
        ablation = Ablation(rows={name: outcome.results for name, outcome in outcomes.items()})
        ablation.write(out / "ablation.json")
        _tell_run(full, file, out, ablation.rows)
    return ablation


def evaluate(file: Location, overrides: Sequence[str], model: str) -> tuple[Scores, list[str]]:
    """The scores, and the notes on them. A fine-tuned model answers as it was trained to."""
    grid, bundle = load_grid(file, overrides), open_bundle(model)
    tuned = bundle.manifest.finetuned
    if tuned := tuned if tuned and tuned.task == grid.task.task else None:
        grid = load_grid(file, overrides, tuned.settings)
    elif grid.task.task != "linking":
        raise InputError(f"--model: {model} has no head for {grid.task.task}. Fine-tune it first.")
    task = grid.task
    if undecided := [key for key in grid.keys if key in task.answer_keys]:
        raise InputError(f"{undecided[0]}: evaluate takes one value, not a list.")

    corpus = task.read(tuned.labels if tuned else None)
    stack = load_stack(task, bundle, corpus)
    if corpus.labels:
        stack.load_head()
    try:
        with inference(stack, task) as view:
            answers = {s: task.predict(view, corpus, s) for s in SCORED if s in corpus.splits}
    except NotFinite as error:
        raise InputError(f"--model: {error}.") from None
    scores = {split: task.score(corpus, split, each) for split, each in answers.items()}
    return scores, task.notes(corpus, view.tokenizer)


def _for_training(file: Location, overrides: Sequence[str]) -> tuple[Grid, Corpus]:
    grid = load_grid(file, overrides)
    if grid.task.train is None:
        raise InputError("train: this key is required.")
    return grid, grid.task.read()


def _tell_run(bundle: Bundle, task: Location, out: Location, rows: dict[str, Results]) -> None:
    """If the model is a run's, that run's report gets the results."""
    if not bundle.folder or not (run := RunFolder(bundle.folder.parent)).overview.exists():
        return
    from keblm_ray.report.facts import Downstream
    from keblm_ray.report.page import write_report

    left = Downstream(model=bundle.manifest.fingerprint, task=task.name, out=out.name, rows=rows)
    try:
        left.write(run.downstream / f"{fingerprint(str(out))}.json", patient=False)
        write_report(run, patient=False)
    except (OSError, InputError) as error:
        log.warning(f"The results could not be added to {run.report}: {error}")


def _take(out: Location) -> None:
    mark_as_ours(out / MARK, ENTRIES, "a fine-tuning")


@contextmanager
def _driving(out: Location) -> Iterator[None]:
    _take(out)
    with claimed(out), quiet_console(out / LOG):
        yield


def _complete(studies: Sequence[Study]) -> None:
    """Train, select, and then test. Ray is started only for work that can use it."""
    first, most = studies[0], studies[0].grid.task.workers
    with ExitStack() as stack:
        cluster = None
        for phase in (Study.training, Study.testing):
            jobs = {label: job for study in studies for label, job in phase(study).items()}
            is_wanted = os.environ.get("RAY_ADDRESS") or (len(jobs) > 1 and most != 1)
            if jobs and (cluster or is_wanted):
                from keblm_ray.train.trials import side_by_side

                cluster = cluster or _join(studies, stack)
                log.info(f"{len(jobs)} to run on Ray.")
                side_by_side(cluster, jobs, first.corpus, most)
            else:
                for job in jobs.values():
                    job(first.corpus)


def _join(studies: Sequence[Study], stack: ExitStack) -> "Cluster":
    from keblm_ray.model.shipping import share_backbone
    from keblm_ray.train.cluster import connected

    cluster, bundles = stack.enter_context(connected()), [s.trials[0][0].bundle for s in studies]
    if not cluster.is_private:
        model = {"--model": bundles[0] / "manifest.json"} if bundles[0].adapters else {}
        cluster.require({"--out": studies[0].root / MARK, **model})
        for bundle in bundles:
            share_backbone(bundle.backbone)
    return cluster
