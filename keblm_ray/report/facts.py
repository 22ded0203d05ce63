"""All that the page says, gathered from the run's folder."""

from dataclasses import dataclass

from keblm_ray.errors import InputError
from keblm_ray.runs.comparison import Comparison
from keblm_ray.runs.curves import Curves, read_curves
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.overview import Overview
from keblm_ray.runs.results import Downstream
from keblm_ray.runs.stage import MIXTURE, RESULT, Mixture, StageResult
from keblm_ray.runs.status import DONE, StageStatus, Status, read_status


@dataclass(frozen=True)
class StageFacts:
    name: str
    state: str
    status: StageStatus | None
    result: StageResult | None
    curves: Curves


@dataclass(frozen=True)
class Facts:
    name: str
    status: Status
    overview: Overview
    stages: list[StageFacts]
    mixture: Mixture | None
    downstream: list[Downstream]
    comparison: Comparison | None


def read_facts(run: RunFolder) -> Facts:
    status = read_status(run.root)
    if not (overview := Overview.find(run.overview)):
        raise InputError(f"{run.root} has only just started. Try again in a moment.")
    stages = [_stage(run, status, *each) for each in overview.stages.items()]
    final, model = list(overview.stages.items())[-1]
    left = [Downstream.read(run.downstream / name) for name in run.downstream.files()]
    mixture = Mixture.find(run.stage(final, model) / MIXTURE)
    downstream = sorted((e for e in left if e.model == model), key=lambda e: (e.task, e.out))
    comparison = Comparison.find(run.task_scores)
    comparison = comparison if comparison and comparison.models == [model] else None
    return Facts(run.root.name, status, overview, stages, mixture, downstream, comparison)


def _stage(run: RunFolder, status: Status, name: str, fingerprint: str) -> StageFacts:
    folder, own = run.stage(name, fingerprint), status.stages.get(name)
    own = own if own and own.fingerprint == fingerprint else None
    result = StageResult.find(folder / RESULT)
    state: str = own.state if own else "waiting"
    if result and state not in DONE:
        state = "done"
    elif not status.is_alive and state not in (*DONE, "failed"):
        state = "unfinished"
    return StageFacts(name, state, own, result, read_curves(folder))
