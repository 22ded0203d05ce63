"""What a run does about its damaged files, before it builds on them."""

import logging

from keblm_ray.errors import DamageError
from keblm_ray.pretrain.plan import Plan
from keblm_ray.runs.stage import Stage
from keblm_ray.store import Location
from keblm_ray.store.checksums import damaged, has_checksum

log = logging.getLogger(__name__)


def discard_damaged_data(plan: Plan) -> bool:
    """Returns whether there was any. It is then no longer done, and so is prepared again."""
    tables = [each.discard_if_damaged() for each in plan.tables.values()]
    examples = [feed.store.discard_if_damaged() for feed in plan.feeds]
    return any(tables + examples)


def mend_weights(plan: Plan) -> None:
    for stage in plan.stages:
        _mend(stage, plan.run.model)


def require_weights(plan: Plan) -> None:
    """Mends what it can. Training the rest again may take hours, so that is left to the user."""
    for stage in plan.stages:
        if file := _mend(stage, plan.run.model):
            folders = " and ".join(dict.fromkeys(map(str, (stage.folder, plan.final.folder))))
            raise DamageError(file, f"Put it back, or delete {folders} to train again.")


def _mend(stage: Stage, model: Location) -> Location | None:
    """`model/` has a copy of each file that a stage trained. Returns one that is still damaged."""
    if not stage.is_done:
        return None
    checksums, left = stage.result().checksums, []
    if not checksums:
        return stage.file_cut_short()
    for name in damaged(stage.folder, checksums):
        file = stage.folder / name
        alike = (model / x for x in model.files() if x.endswith(name.rpartition(".")[2]))
        if copy := next((x for x in alike if has_checksum(x, checksums[name])), None):
            file.write_bytes(copy.read_bytes())
            log.warning(f"{file} was missing or damaged, and is mended from {copy}.")
        else:
            left.append(file)
    return next(iter(left), None)
