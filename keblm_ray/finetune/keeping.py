"""Storing a fine-tuned linker's dictionary and calibration beside its model."""

from keblm_ray.linking.kept import KeptLinker, discard_linker
from keblm_ray.store import Location
from keblm_ray.tasks.base import FinalAnswers, Task
from keblm_ray.tasks.labelled import Corpus
from keblm_ray.tasks.linking import Linking
from keblm_ray.tasks.linking_corpus import Mentions


def keep_linker(out: Location, model: str, task: Task, corpus: Corpus, final: FinalAnswers) -> None:
    """Those of the last split that was scored. `model` is the fingerprint in its manifest."""
    if not (isinstance(task, Linking) and isinstance(corpus, Mentions)):
        discard_linker(out)
        return
    assert final.calibration is not None
    split, answers = ("test", final.answers) if final.answers else ("dev", final.dev or [])
    dictionary, uses_documents = corpus.dictionaries[split], task.format == "pubtator"
    kept = KeptLinker(
        model=model,
        dictionary=dictionary.fingerprint,
        described=corpus.describe_dictionary(split),
        split=split,
        top1=task.score(corpus, split, answers)["top1"],
        splitting=corpus.splitting,
        used_documents=uses_documents and (task.expand_abbreviations or task.split_composites),
        calibration=final.calibration,
    )
    kept.store(dictionary, out)
