"""PubMed gets a new file every day. That must not cost a stage its checkpoint."""

from keblm_ray.data.prepared_source import PreparedSource
from keblm_ray.pretrain.fingerprints import tables_of
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.origin import Origin
from keblm_ray.runs.stage import Stage


def tables_before_new_files(
    tables: dict[str, PreparedSource], origin: Origin, run: RunFolder
) -> dict[str, PreparedSource]:
    """Of the sources that have only gained files since the run last trained."""
    earlier = {}
    for name, each in tables.items():
        known = set(origin.inputs.get(name, ()))
        if known and known < {input.folder.name for input in each.inputs}:
            kept = [input for input in each.inputs if input.folder.name in known]
            earlier[name] = tables_of(each.source, kept, run)
    return earlier


def checkpoint_left_behind(earlier: Stage, final: Stage) -> Stage | None:
    """A stage of the earlier plan that has begun, and that the other plan lacks."""
    kept = {stage.fingerprint for stage in (*final.adapters, final)}
    left = (stage for stage in (*earlier.adapters, earlier) if stage.fingerprint not in kept)
    return next((x for x in left if x.checkpoint_file.exists() and not x.is_done), None)


def note_on_new_files(name: str, now: PreparedSource, before: PreparedSource, stage: Stage) -> str:
    known = set(before.files)
    first, *others = (file for file in now.files if file not in known)
    more = f" and {len(others):,} more" if others else ""
    return (
        f"sources.{name} has gained {first.name}{more}. Since {stage.name} has a checkpoint, the "
        "run goes on with the files that it began with. To take in the new ones, run it again "
        "once it has finished, or now with take_new_files=true."
    )
