"""Runs `evaluate`, which scores one model, and `compare`, which tests a gain."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from tempfile import TemporaryDirectory

from torch import nn

from keblm_ray.config.settings import KeysFile, as_overrides
from keblm_ray.data.building import ExcludedNames
from keblm_ray.errors import InputError
from keblm_ray.evaluation.annotating import annotate_split
from keblm_ray.evaluation.comparison import EvalGroup, EvalModel, names_in_tables
from keblm_ray.inference.model import load
from keblm_ray.linking.normalization import normalize_name
from keblm_ray.model.device import choose_device
from keblm_ray.model.encoder import NotFiniteError
from keblm_ray.model.loader import SavedModel
from keblm_ray.model.manifest import TASK_HEAD
from keblm_ray.model.weights import load_trained
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.results import Comparison
from keblm_ray.runs.status import Terminal
from keblm_ray.store import Location, Record
from keblm_ray.store.lease import reserve_folder
from keblm_ray.tasks.annotation import Annotation
from keblm_ray.tasks.base import FinalPredictions, TrainableTask
from keblm_ray.tasks.evaluator import Evaluator, held_out_names, inference_mode
from keblm_ray.tasks.grid import find_task, load_evaluators, load_task

RESULT, PREDICTIONS, LOG = "comparison.json", "answers", "comparison.log"
Scores = tuple[dict[str, Mapping[str, object]], list[str]]
"""These are the scores by split, and the notes on them."""


def evaluate(
    file: KeysFile, overrides: Sequence[str], model: str, tagger: str | None = None
) -> Scores:
    (name, kind), saved = find_task(file, overrides), SavedModel.from_pretrained(model)
    tuned = saved.manifest.finetuned
    if tuned and tuned.task == name:  # It predicts with the settings that it was trained with.
        overrides = [*as_overrides(tuned.full_settings), *overrides]
    elif kind.needs_finetuning:
        raise InputError(f"--model: {model} has no head for {name}. Fine-tune it first.")
    else:
        tuned = None
    task = load_task(file, overrides).with_pooling(saved.pooling)
    if isinstance(task, Annotation):
        return _evaluate_annotation(task, model, tagger)
    if tagger:
        raise InputError(f"--tagger: it is for a task of annotation, and this is {name}.")
    data = task.read(tuned.labels if tuned else None)
    head: nn.Module = nn.Identity()
    if tuned and isinstance(task, TrainableTask) and task.has_head:
        head = task.head(saved.backbone.shape.width, data.labels)
        load_trained(head, saved / TASK_HEAD)

    summaries, failures = {}, list[str]()
    try:
        with inference_mode(saved.load(head, choose_device()), task) as encoder:
            final = task.predict_final(encoder, data)
            for split in data.scored:
                evaluator = Evaluator(task, data, split)
                predictions = final.by_split.get(split) or evaluator.predict(encoder)
                summaries[split] = task.summarize(data, split, evaluator.score(predictions), final)
                if split == "dev" and isinstance(task, TrainableTask):
                    failures += filter(None, [task.failure(data.splits[split], predictions)])
    except NotFiniteError as error:
        raise InputError(f"--model: {error}.") from None
    calibrated = [final.calibration.describe()] if final.calibration else []
    return summaries, failures + task.notes(data, encoder.tokenizer) + calibrated


def _evaluate_annotation(task: Annotation, model: str, tagger: str | None) -> Scores:
    data, summaries = task.read(), dict[str, Mapping[str, object]]()
    models = load(model), load(tagger) if tagger else None
    for split in data.scored:
        evaluator = Evaluator(task, data, split)
        scores = evaluator.score(annotate_split(evaluator, *models))
        summaries[split] = task.summarize(data, split, scores, FinalPredictions())
    return summaries, data.notes


def compare(
    paths: Sequence[str],
    models: Sequence[str],
    baselines: Sequence[str],
    split: str,
    out: Location | None,
    terminal: Terminal,
) -> Comparison:
    """Compares models with baselines, or with their backbone. Without `out`, nothing is kept."""
    evaluators = load_evaluators(paths, split)
    with ExitStack() as stack:
        out = out or Location.of(stack.enter_context(TemporaryDirectory(prefix="keblm-")))
        out = out.as_private_as(file for task in evaluators for file in task.data.input_files())
        ours = [SavedModel.from_pretrained(name, "--model") for name in models]
        theirs = [SavedModel.from_pretrained(name, "--baseline") for name in baselines]
        group = _group(ours, theirs, out / PREDICTIONS)
        reserve_folder(out / "compare.json", Record(), (RESULT, PREDICTIONS, LOG), "a comparison")
        with terminal(out / LOG):
            for member in group.members:
                member.predict(evaluators)
        texts = held_out_names(evaluators)
        found = [_known_names(saved, texts) for saved in (*ours, *theirs)]
        known = [names for names in found if names is not None]
        comparison = group.compare(evaluators, set().union(*known) if known else None)
        comparison.write(out / RESULT)
    return comparison


def _group(ours: list[SavedModel], theirs: list[SavedModel], folder: Location) -> EvalGroup:
    models = [EvalModel(saved.name, saved, saved.pooling, folder) for saved in ours]
    if baselines := [EvalModel(saved.name, saved, saved.pooling, folder) for saved in theirs]:
        return EvalGroup(models, baselines, baseline_name=", ".join(saved.name for saved in theirs))
    if len({saved.backbone.fingerprint for saved in ours}) > 1:
        raise InputError("--baseline: it is required, since the models' backbones differ.")
    if any(saved.manifest.joint or saved.manifest.finetuned for saved in ours):
        raise InputError(
            "--baseline: it is required for a joint or fine-tuned model, whose backbone may "
            "itself have been trained. Name the model that it started from."
        )
    return EvalGroup(models, [models[0].backbone()])


def _known_names(saved: SavedModel, texts: set[str]) -> set[str] | None:
    """Returns the texts that pretraining had as names, or None if the run's tables are gone."""
    if not saved.folder:
        return None
    run = RunFolder(saved.folder.parent)
    tables = [run.tables / source.fingerprint for source in saved.manifest.sources.values()]
    if not tables or not all(folder.exists() for folder in tables):
        return None
    excluded = ExcludedNames.find(run.excluded_names(saved.manifest.fingerprint))
    unread = map(normalize_name, excluded.names if excluded else ())
    return names_in_tables(tables, texts.difference(unread))
