"""What a run does about its damaged files, before it builds on them."""

import logging

from keblm_ray.errors import DamageError
from keblm_ray.pretrain.plan import Plan
from keblm_ray.store.checksums import damaged, has_checksum

log = logging.getLogger(__name__)


def discard_damaged_data(plan: Plan) -> bool:
    """Returns whether there was any. It is then no longer done, and so is prepared again."""
    tables = [each.discard_if_damaged() for each in plan.tables.values()]
    examples = [feed.store.discard_if_damaged() for feed in plan.feeds]
    return any(tables + examples)


def mend_weights(plan: Plan) -> None:
    """`model/` has a copy of each file that a stage trained."""
    model = plan.run.model
    for stage in (each for each in plan.stages if each.is_done):
        checksums = stage.result().checksums
        for name in damaged(stage.folder, checksums):
            file = stage.folder / name
            alike = (model / x for x in model.files() if x.endswith(name.rpartition(".")[2]))
            if copy := next((x for x in alike if has_checksum(x, checksums[name])), None):
                file.write_bytes(copy.read_bytes())
                log.warning(f"{file} was missing or damaged, and is mended from {copy}.")


def check_weights(plan: Plan) -> None:
    """Training them again may take hours, so that is left to the user."""
    for stage in (each for each in plan.stages if each.is_done):
        if file := stage.damaged_file():
            folders = " and ".join(dict.fromkeys(map(str, (stage.folder, plan.final.folder))))
            raise DamageError(file, f"Put it back, or delete {folders} to train again.")
