"""Says what decides a job's predictions, so that a stored corpus never mixes those of two jobs."""

from keblm_ray.inference import mentions, spans
from keblm_ray.inference.batch_inference import (
    Annotate,
    Embed,
    InferenceJob,
    Json,
    LinkMentions,
    Predict,
)
from keblm_ray.inference.dictionaries import sources_of
from keblm_ray.linking import matcher, settings
from keblm_ray.linking.dictionary_cache import content_of
from keblm_ray.linking.saved_linker import SavedLinker
from keblm_ray.model.loader import SavedModel
from keblm_ray.model.pooling import BARE, modules_for
from keblm_ray.runs import migrate
from keblm_ray.store import fingerprint


def job_fingerprints(job: InferenceJob) -> list[str]:
    """Returns equivalent hashes of all that decides the predictions. The first is stored."""
    models = [SavedModel.from_pretrained(name, key) for key, name in job.models().items()]
    kind, keys = type(job).__name__, _settings(job, models[0])
    names = migrate.without_unused_keys(content_of(sources_of(job.dictionaries)))
    inputs = list(map(_identity, models)), names
    earlier = migrate.earlier_job_settings(kind, keys, models[0])
    return [fingerprint(kind, variant, *inputs) for variant in (keys, *earlier)]


def job_version(job: InferenceJob) -> str:
    """Names the versions of our own rules that the predictions depend on."""
    rules = {}
    if isinstance(job, Annotate):
        rules = {"linker": settings, "matcher": matcher, "spans": spans, "mentions": mentions}
    elif isinstance(job, LinkMentions):
        rules = {"linker": settings}
    elif isinstance(job, Predict) and not job.labels_pairs():
        rules = {"spans": spans}
    return ", ".join(f"{name} {module.VERSION}" for name, module in rules.items())


def _settings(job: InferenceJob, saved: SavedModel) -> Json:
    paths = "model", "tagger", "dictionaries"
    keys = {key: value for key, value in vars(job).items() if key not in paths}
    if isinstance(job, Annotate):  # The fingerprints of older corpora lack the flags that are off.
        return {key: value for key, value in keys.items() if value is not False}
    if isinstance(job, Embed):  # One folder must never mix two poolings, or two sets of modules.
        keys["pooling"] = pooling = job.pooling or saved.pooling
        modules = modules_for(pooling, saved.backbone.modules).fingerprint
        if not any(modules == bare.fingerprint for bare in BARE.values()):
            keys["modules"] = modules
    return keys


def _identity(saved: SavedModel) -> object:
    """Returns all that decides a model's predictions, for a fingerprint."""
    model = saved.model_folder
    linker = SavedLinker.beside(model) if model and saved.manifest.finetuned else None
    linkers = [linker.model_dump(mode="json")] if linker else []
    return saved.fingerprint, saved.pooling, [migrate.manifest_in_corpus(saved), *linkers]
