"""All that the page says, gathered from the run's folder."""

from dataclasses import dataclass

from keblm_ray.errors import InputError
from keblm_ray.overview import Overview
from keblm_ray.record import Record
from keblm_ray.report.curves import History, read_history
from keblm_ray.run_folder import RunFolder
from keblm_ray.stage import Mixture, StageResult
from keblm_ray.status import DONE, StageStatus, Status, read_status
from keblm_ray.tasks.results import Results


class Downstream(Record):
    """What `finetune` or `ablate` leaves in the run whose model it was given."""

    model: str
    """The fingerprint of that model, since the run may later have another."""
    task: str
    out: str
    """With `task`, the last part of its path."""
    rows: dict[str, Results]


@dataclass(frozen=True)
class StageFacts:
    name: str
    state: str
    status: StageStatus | None
    result: StageResult | None
    history: History


@dataclass(frozen=True)
class Facts:
    name: str
    status: Status
    overview: Overview
    stages: list[StageFacts]
    mixture: Mixture | None
    downstream: list[Downstream]


def read_facts(run: RunFolder) -> Facts:
    status = read_status(run.root)
    if not (overview := Overview.find(run.overview)):
        raise InputError(f"{run.root} has only just started. Try again in a moment.")
    stages = [_stage(run, status, *each) for each in overview.stages.items()]
    final, model = list(overview.stages.items())[-1]
    left = [Downstream.read(run.downstream / name) for name in run.downstream.files()]
    return Facts(
        name=run.root.name,
        status=status,
        overview=overview,
        stages=stages,
        mixture=Mixture.find(Mixture.file(run.stage(final, model))),
        downstream=sorted((e for e in left if e.model == model), key=lambda e: (e.task, e.out)),
    )


def _stage(run: RunFolder, status: Status, name: str, fingerprint: str) -> StageFacts:
    folder, own = run.stage(name, fingerprint), status.stages.get(name)
    own = own if own and own.fingerprint == fingerprint else None
    result = StageResult.find(StageResult.file(folder))
    state: str = own.state if own else "waiting"
    if result and state not in DONE:
        state = "done"
    elif not status.is_alive and state not in (*DONE, "failed"):
        state = "unfinished"
    return StageFacts(name, state, own, result, read_history(folder))
