"""The stage graph: what runs, what is reused, and what runs at once."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial

from keblm_ray.cost import Work, stage_work
from keblm_ray.data.examples import ExampleStore
from keblm_ray.data.phases import run_builds
from keblm_ray.data.tables import SourceTables
from keblm_ray.data.tasks import in_tasks
from keblm_ray.errors import StageError
from keblm_ray.job import Job, Watcher
from keblm_ray.objectives.descriptions import Descriptions
from keblm_ray.plan import Plan, table_builds
from keblm_ray.publish import publish_model
from keblm_ray.recipe import key_of
from keblm_ray.run_folder import Summary
from keblm_ray.train.checkpoint import first_step
from keblm_ray.train.cluster import connected
from keblm_ray.train.group import run_group
from keblm_ray.train.resources import Capacity, Node, Queue

log = logging.getLogger(__name__)


def prepare(tables: dict[str, SourceTables]) -> None:
    """Parse the sources that are new or changed."""
    if builds := table_builds(tables):
        with connected():
            log.info("Reading %s.", ", ".join(builds))
            run_builds(builds.values(), in_tasks)
    for name, each in tables.items():
        for problem in each.counts().tally.skipped:
            log.warning("%s skips a file. %s", name, problem)


def preview(plan: Plan) -> tuple[list[Job], Capacity]:
    """What `run` would do. Prepares the data, since only that gives the rows and steps."""
    with connected() as nodes:
        capacity = _capacity(plan, nodes)
        return _jobs(plan, capacity, estimate=True), capacity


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
    for stage in plan.stages:
        if not stage.is_done:
            capacity.check(stage.name, stage.objective.workers or 1)


def _train(plan: Plan, capacity: Capacity, watch: Watcher) -> None:
    check_fit(plan, capacity)
    *adapters, consolidation = jobs = _jobs(plan, capacity, estimate=capacity.use_gpu)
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


def _jobs(plan: Plan, capacity: Capacity, estimate: bool) -> list[Job]:
    prepare(plan.tables)
    _build_examples(plan)
    steps = {stage.name: plan.steps(stage) for stage in plan.stages}
    work = _work_left(plan, steps) if estimate else {}
    # Adapters that are done leave their share of the cluster to the others.
    groups = (
        capacity.groups(plan.adapters, work)
        | capacity.groups([stage for stage in plan.adapters if not stage.is_done], work)
        | capacity.groups([plan.consolidation], work)
    )
    return [
        Job(
            stage,
            steps[stage.name],
            groups[stage.name],
            state="reused" if stage.is_done else "waiting",
            work=work.get(stage.name),
        )
        for stage in plan.stages
    ]


def _build_examples(plan: Plan) -> None:
    if builds := plan.example_builds():
        log.info("Building examples for %s.", ", ".join(builds))
        run_builds(builds.values(), in_tasks)
    dropped = {f"sources.{name}": each.counts().tally.dropped for name, each in plan.tables.items()}
    for stage in plan.stages:
        dropped[key_of(stage.name)] = Counter(ExampleStore(stage.examples).counts().dropped)
    for key, reasons in dropped.items():
        for reason, rows in reasons.items():
            log.debug("%s drops %d rows: %s.", key, rows, reason)
    if builds and (total := sum(reasons.total() for reasons in dropped.values())):
        log.info(f"Left out {total:,} rows. {plan.run.log.name} has the reasons.")


def _work_left(plan: Plan, steps: dict[str, int]) -> dict[str, Work]:
    left = {
        stage.name: partial(stage_work, stage, first_step(stage.checkpoint_file), steps[stage.name])
        for stage in plan.stages
        if not stage.is_done
    }
    return dict(zip(left, in_tasks(left.values()), strict=True))


def _capacity(plan: Plan, nodes: list[Node]) -> Capacity:
    return Capacity(nodes, plan.recipe.device, plan.recipe.cpus_per_worker)
