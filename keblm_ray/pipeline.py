"""The stage graph: what runs, what is reused, and what runs at once."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from keblm_ray.data.examples import ExampleStore
from keblm_ray.data.prepare import build_all
from keblm_ray.data.tables import SourceTables
from keblm_ray.errors import StageError
from keblm_ray.objectives.descriptions import Descriptions
from keblm_ray.plan import Plan
from keblm_ray.publish import publish_model
from keblm_ray.run_folder import Summary
from keblm_ray.stage import Progress, Stage
from keblm_ray.train.cluster import connected
from keblm_ray.train.group import run_group
from keblm_ray.train.resources import Capacity, Group, Node, Queue

log = logging.getLogger(__name__)

State = Literal["waiting", "queued", "starting", "training", "scoring", "done", "reused", "failed"]


@dataclass
class Job:
    """A stage with its length and its workers, and where it stands."""

    stage: Stage
    steps: int
    group: Group
    state: State
    progress: Progress | None = None
    error: Exception | None = None

    def refresh(self) -> None:
        """Read what the workers have reported."""
        if self.state not in ("waiting", "queued", "reused"):
            self.progress = Progress.find(self.stage.progress_file)

    @property
    def step(self) -> int:
        if self.state in ("done", "reused"):
            return self.steps
        return self.progress.step if self.progress else 0

    @property
    def phase(self) -> State:
        if self.state != "starting" or self.progress is None:
            return self.state
        return "training" if self.progress.step < self.steps else "scoring"


Watcher = Callable[[Sequence[Job]], None]


def prepare(tables: dict[str, SourceTables]) -> None:
    """Parse the sources that are new or changed."""
    missing = {each.folder.name: each for each in tables.values() if not each.is_done}
    if missing:
        with connected():
            log.info("Reading %s.", ", ".join(n for n, each in tables.items() if not each.is_done))
            build_all(each.build for each in missing.values())


def preview(plan: Plan) -> tuple[list[Job], Capacity]:
    """What `run` would do. Prepares the data, since only that gives the rows and steps."""
    with connected() as nodes:
        capacity = _capacity(plan, nodes)
        return _jobs(plan, capacity), capacity


def run(plan: Plan, watch: Watcher = lambda jobs: None) -> Summary:
    """Train every stage that is not yet done, and assemble the model."""
    if all(stage.is_done for stage in plan.stages):
        log.info("Nothing to train: every stage is already done.")
        plan.run.write_recipe(plan.recipe)
    else:
        with connected() as nodes:
            _train(plan, _capacity(plan, nodes), watch)
    publish_model(plan)
    return plan.run.write_summary(plan.stages)


def check_fit(plan: Plan, capacity: Capacity) -> None:
    groups = _groups(plan, capacity)
    for stage in plan.stages:
        if not stage.is_done:
            capacity.check(stage.name, groups[stage.name])


def _train(plan: Plan, capacity: Capacity, watch: Watcher) -> None:
    check_fit(plan, capacity)
    *adapters, consolidation = jobs = _jobs(plan, capacity)
    plan.run.write_recipe(plan.recipe)
    if not plan.consolidation.backbone.has_head:
        heads = [s.name for s in plan.stages if isinstance(s.objective, Descriptions) or s.adapters]
        log.info(
            "The backbone has no masked-LM head, so a new one trains in: %s.", ", ".join(heads)
        )

    def tick() -> None:
        for job in jobs:
            job.refresh()
        watch(jobs)

    queue = Queue(capacity.workers)
    for phase in (adapters, [consolidation]):
        plan.run.write_summary(plan.stages)
        _run_at_once([job for job in phase if job.state == "waiting"], queue, tick)
        if failed := [job for job in phase if job.error]:
            plan.run.write_summary(plan.stages)
            causes = "\n".join(f"{job.stage.name} failed: {job.error}" for job in failed)
            raise StageError(f"{causes}\nFinished stages are kept. The log is {plan.run.log}.")


def _run_at_once(jobs: list[Job], queue: Queue, tick: Callable[[], None]) -> None:
    # Daemons, so that Ctrl-C does not wait for training to end.
    threads = [threading.Thread(target=_run, args=(job, queue), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive():
            thread.join(timeout=0.5)
            tick()
    tick()


def _run(job: Job, queue: Queue) -> None:
    try:
        job.state = "queued"
        with queue.turn(job.group.workers):
            job.stage.progress_file.delete()  # An earlier attempt's.
            job.state = "starting"
            run_group(job.stage, job.steps, job.group)
        job.state = "done"
    except Exception as error:  # The other groups go on, and `_train` reports it.
        log.debug("%s failed", job.stage.name, exc_info=True)
        job.state, job.error = "failed", error


def _jobs(plan: Plan, capacity: Capacity) -> list[Job]:
    prepare(plan.tables)
    missing = {s.examples.name: s for s in plan.stages if not ExampleStore(s.examples).is_done}
    if missing:
        log.info("Building examples for %s.", ", ".join(stage.name for stage in missing.values()))
        build_all(
            partial(ExampleStore(stage.examples).build, stage.objective, *plan.inputs_of(stage))
            for stage in missing.values()
        )
    for stage in missing.values():
        for reason, rows in ExampleStore(stage.examples).counts().dropped.items():
            log.debug("%s drops %d rows: %s.", stage.name, rows, reason)
    groups = _groups(plan, capacity)
    return [
        Job(stage, plan.steps(stage), groups[stage.name], "reused" if stage.is_done else "waiting")
        for stage in plan.stages
    ]


def _groups(plan: Plan, capacity: Capacity) -> dict[str, Group]:
    """Adapters that are done leave their share of the cluster to the others."""
    return (
        capacity.groups(plan.adapters)
        | capacity.groups([stage for stage in plan.adapters if not stage.is_done])
        | capacity.groups([plan.consolidation])
    )


def _capacity(plan: Plan, nodes: list[Node]) -> Capacity:
    return Capacity(nodes, plan.recipe.device, plan.recipe.cpus_per_worker)
