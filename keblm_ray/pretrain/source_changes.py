"""Tells, at the end of a run, which of the sources' present files its model has not learnt from."""

from keblm_ray.data.prepared_source import PreparedSource
from keblm_ray.errors import InputError
from keblm_ray.pretrain.plan import Plan, plan_tables
from keblm_ray.store.location import KEPT_FILE


def source_changes(plan: Plan) -> list[str]:
    """Returns a sentence for each source whose files are no longer those that the run has read."""
    sentences = []
    for name in plan.recipe.used_sources:
        alone = plan.recipe.model_copy(update={"sources": {name: plan.recipe.sources[name]}})
        try:
            present = plan_tables(alone, plan.run, plan.metadata)[name]
        except InputError:
            sentences.append(f"sources.{name} has been moved or changed, and cannot be read now.")
            continue
        if changes := _describe_changes(plan.tables[name], present):
            sentences.append(
                f"Since the run began, sources.{name} has {changes}. The run used the files as "
                "they were. Once it has finished, run it again to train on the present ones."
            )
    return sentences


def _describe_changes(read: PreparedSource, present: PreparedSource) -> str:
    before, now = _contents(read), _contents(present)
    changed = {file for file in before.keys() & now.keys() if before[file] != now[file]}
    changes = {"gained": now.keys() - before, "changed": changed, "lost": before.keys() - now}
    return ", and ".join(f"{verb} {_names(files)}" for verb, files in changes.items() if files)


def _contents(source: PreparedSource) -> dict[tuple[str, str], str]:
    """Maps each file's name and path to the fingerprint of the input that it is a part of."""
    return {
        (file.name, KEPT_FILE.sub("", str(file))): input.folder.name  # A changed download moves.
        for input in source.inputs
        for file in input.files
    }


def _names(files: set[tuple[str, str]]) -> str:
    first, _ = min(files)
    return first + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")
