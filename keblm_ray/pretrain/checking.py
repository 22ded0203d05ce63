"""`keblm check`: what a run would ask of its nodes, and a few timed steps of each stage."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from keblm_ray.cluster.capacity import Capacity, Group
from keblm_ray.cluster.nodes import Cluster
from keblm_ray.cluster.visiting import bring_up, visit
from keblm_ray.errors import StageError, without_secrets
from keblm_ray.model.backbone import Backbone
from keblm_ray.pretrain import pipeline
from keblm_ray.pretrain.job import StageJob, failures, stages_in
from keblm_ray.pretrain.mending import require_weights
from keblm_ray.pretrain.plan import Plan
from keblm_ray.pretrain.supervisor import Supervisor
from keblm_ray.runs.stage import Timing
from keblm_ray.runs.status import Watcher
from keblm_ray.store import Location, without_retries

log = logging.getLogger(__name__)

MOST_STEPS = 64


@dataclass(frozen=True)
class CheckedStage:
    name: str
    group: Group
    timing: Timing
    seconds: float
    """Projected, for the steps that are left."""


@dataclass(frozen=True)
class Check:
    nodes: int
    stages: list[CheckedStage]
    seconds: float
    """Projected, for all of them."""


def check(plan: Plan, watch: Watcher) -> Check:
    """The prepared data is kept for the run. All else goes into a folder that is then deleted."""
    with pipeline.joined_cluster(plan) as (cluster, capacity), _scratch(plan.run.checks) as scratch:
        pipeline.check_fit(plan, capacity)
        require_weights(plan)
        pipeline.share_backbone(plan, cluster)
        nodes = _visit_nodes(plan, cluster, capacity, scratch)
        jobs = [job for job in pipeline.prepared_jobs(plan, capacity) if job.work]
        trials = _trials(jobs, scratch)
        supervisor = Supervisor(cluster, capacity)
        for phase in (trials[:-1], trials[-1:]):
            supervisor.run_at_once(
                phase, tick=lambda: watch({job.stage.name: job.status() for job in trials})
            )
            if causes := failures(phase):
                raise StageError(f"{causes}\nThe log is {plan.run.log}.")
        stages = list(map(_checked, jobs, trials))
    times = [(stage.group.workers, stage.seconds) for stage in stages]
    return Check(nodes, stages, capacity.seconds_in_all(times))


@contextmanager
def _scratch(folder: Location) -> Iterator[Location]:
    folder.discard()  # A killed check's.
    try:
        yield folder
    finally:
        folder.discard()


def _visit_nodes(plan: Plan, cluster: Cluster, capacity: Capacity, scratch: Location) -> int:
    bring_up(cluster, [node for node in capacity.nodes if capacity.use_gpu or not node.gpus])
    files = {f"sources.{name}.path": each.files[0].location for name, each in plan.tables.items()}
    log.info("Trying the sources, --out and the backbone from each node.")
    problems = visit(partial(_first_problem, files, scratch, plan.final.backbone))
    if lines := [f"On {node}, {problem}" for node, problem in problems.items() if problem]:
        raise StageError("\n".join(lines))
    return len(problems)


def _first_problem(
    files: dict[str, Location], scratch: Location, backbone: Backbone, node: str
) -> str | None:
    from keblm_ray.model.loading import load_model

    def read(file: Location) -> None:
        with file.open() as stream:
            stream.read(1)

    def write(file: Location) -> None:
        file.write_bytes(b"written")
        read(file)
        file.delete()

    tries = {f"{key} cannot be read": partial(read, file) for key, file in files.items()}
    tries["--out cannot be written"] = partial(write, scratch / f"nodes/{node}")
    tries["the backbone cannot be loaded"] = partial(load_model, backbone)
    for problem, attempt in tries.items():
        try:
            with without_retries():
                attempt()
        except Exception as error:  # The libraries raise every kind.
            return without_secrets(f"{problem}: {error}")
    return None


def _trials(jobs: list[StageJob], scratch: Location) -> list[StageJob]:
    """The same stages and groups, with folders of their own and no restarts."""
    trials = []
    for job, stage in zip(jobs, stages_in(scratch / "stages", jobs), strict=True):
        timed = replace(stage.with_settings(max_restarts=0), is_check=True)
        trials.append(StageJob(timed, MOST_STEPS, job.group, "waiting"))
    return trials


def _checked(job: StageJob, trial: StageJob) -> CheckedStage:
    assert job.work
    name, timing = job.stage.name, Timing.read(trial.stage.timing_file)
    if trial.group.use_gpu and timing.device == "CPU":
        log.warning(f"{name} holds GPUs that torch cannot see, and was timed on CPUs.")
    return CheckedStage(name, trial.group, timing, job.work.tokens / timing.tokens_per_second)
