"""`compare`: any models against their backbone, or against other models, on any tasks."""

from collections.abc import Sequence
from contextlib import ExitStack
from tempfile import TemporaryDirectory

from keblm_ray.errors import InputError
from keblm_ray.evaluation.answering import Contender
from keblm_ray.evaluation.comparing import Contest
from keblm_ray.evaluation.known_names import known_names
from keblm_ray.model.saved import open_model
from keblm_ray.runs.comparison import Comparison
from keblm_ray.runs.status import Terminal
from keblm_ray.store import Location, Record
from keblm_ray.store.claim import take_folder
from keblm_ray.tasks.untuned import held_out_names, read_untuned

RESULT, ANSWERS, LOG = "comparison.json", "answers", "comparison.log"


def compare(
    paths: Sequence[str],
    models: Sequence[str],
    baselines: Sequence[str],
    split: str,
    out: Location | None,
    terminal: Terminal,
) -> Comparison:
    """Without `out`, nothing is kept."""
    tasks = read_untuned(paths, split)
    with ExitStack() as stack:
        out = out or Location.of(stack.enter_context(TemporaryDirectory(prefix="keblm-")))
        ours = [_contender(name, "--model", out) for name in models]
        theirs = [_contender(name, "--baseline", out) for name in baselines]
        if not theirs and len({x.saved.backbone.fingerprint for x in ours if x.saved}) > 1:
            raise InputError("--baseline: it is required, since the models' backbones differ.")
        manifests = (each.saved.manifest for each in ours if each.saved)
        if not theirs and any(each.joint or each.finetuned for each in manifests):
            raise InputError(
                "--baseline: it is required for a joint or fine-tuned model, whose backbone may "
                "itself have been trained. Name the model that it started from."
            )
        name = ", ".join(each.label for each in theirs) or None
        contest = Contest(ours, theirs or [ours[0].backbone()], baseline_name=name)

        take_folder(out / "compare.json", Record(), (RESULT, ANSWERS, LOG), "a comparison")
        with terminal(out / LOG):
            for contender in contest.contenders:
                if contender.unanswered(tasks):
                    contender.answer(tasks)
        texts = held_out_names(tasks)
        found = [known_names(each.saved, texts) for each in (*ours, *theirs) if each.saved]
        sets = [each for each in found if each is not None]
        comparison = contest.compare(tasks, set().union(*sets) if sets else None)
        comparison.write(out / RESULT)
    return comparison


def _contender(name: str, key: str, out: Location) -> Contender:
    saved = open_model(name, key)
    return Contender(saved.name, saved, saved.pooling, out / ANSWERS)
