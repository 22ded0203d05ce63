"""The stage graph: what runs, what is reused, and what runs at once."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

from keblm_ray.cluster.capacity import Capacity
from keblm_ray.cluster.connection import connected
from keblm_ray.cluster.cost import Work, stage_work, with_compiling_settled
from keblm_ray.cluster.fan_out import fan_out
from keblm_ray.cluster.hardware import Hardware
from keblm_ray.cluster.nodes import Cluster
from keblm_ray.data.phases import run_builds
from keblm_ray.data.prepared_source import PreparedSource
from keblm_ray.errors import InputError, StageError
from keblm_ray.objectives.masked_lm import MaskedLM
from keblm_ray.pretrain.evaluating import evaluate, tasks_on_the_way
from keblm_ray.pretrain.job import StageJob, failures, statuses
from keblm_ray.pretrain.mending import discard_damaged_data, require_weights
from keblm_ray.pretrain.overview import overview_of
from keblm_ray.pretrain.plan import Plan, table_builds
from keblm_ray.pretrain.publish import publish_model
from keblm_ray.pretrain.supervisor import Supervisor
from keblm_ray.report.page import write_report
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.overview import ExamplesOverview, Overview, SourceOverview
from keblm_ray.runs.recipe import key_of
from keblm_ray.runs.stage import Stage
from keblm_ray.runs.status import DONE, StageStatus, State, Watcher, keeping_status
from keblm_ray.store import best_effort
from keblm_ray.train.checkpoint import checkpoint_progress

log = logging.getLogger(__name__)


def prepare(tables: dict[str, PreparedSource], folder: RunFolder) -> None:
    """Parse the sources that are new or changed."""
    for each in tables.values():
        each.discard_if_damaged()
    is_done = all(each.is_done for each in tables.values())
    with nullcontext() if is_done else _connected(tables, folder):
        _prepare(tables)


def preview(plan: Plan, hardware: Hardware | None = None) -> tuple[list[StageJob], Capacity]:
    """What `run` would do. Prepares the data, since only that gives the rows and steps."""
    with joined_cluster(plan) as (_, capacity):
        if hardware:
            capacity = Capacity.of_gpus(hardware.gpus)
        return prepared_jobs(plan, capacity), capacity


@contextmanager
def joined_cluster(plan: Plan) -> Iterator[tuple[Cluster, Capacity]]:
    """For a command that prepares the data, and does not train."""
    for note in plan.notes:
        log.warning(note)
    discard_damaged_data(plan)
    with _connected(plan.tables, plan.run) as cluster:
        yield cluster, _capacity(plan, cluster)


def prepared_jobs(plan: Plan, capacity: Capacity) -> list[StageJob]:
    _prepare(plan.tables)
    _build_examples(plan)
    return _jobs(plan, capacity)


def run(plan: Plan, watch: Watcher = lambda stages: None) -> None:
    """Train every stage that is not yet done, assemble the model, and write the report."""
    for note in plan.notes:
        log.warning(note)
    try:
        _complete(plan, watch)
    except Exception:
        with suppress(InputError, StageError):  # The first error is the one to tell.
            best_effort(partial(write_report, plan.run))
        raise
    write_report(plan.run)


def check_fit(plan: Plan, capacity: Capacity) -> None:
    for stage in plan.stages:
        if not stage.is_done:
            capacity.check(stage.name, stage.objective.fewest_workers)


def share_backbone(plan: Plan, cluster: Cluster) -> None:
    if not cluster.is_private:
        from keblm_ray.model import shipping

        shipping.share_backbone(plan.final.backbone)


def _complete(plan: Plan, watch: Watcher) -> None:
    is_damaged = discard_damaged_data(plan)
    overview_of(plan).write(plan.run.overview)
    with keeping_status(plan.run.root) as status:

        def report(stages: dict[str, StageStatus]) -> None:
            status.stages = stages
            watch(stages)

        if all(stage.is_done for stage in plan.stages):
            log.info("Nothing to train: every stage is already done.")
            if is_damaged:
                with _connected(plan.tables, plan.run):
                    _prepare_all(plan)
            plan.run.write_recipe(plan.recipe)
            status.stages = {s.name: _as_reused(s, status.stages) for s in plan.stages}
        else:
            require_weights(plan)
            with _connected(plan.tables, plan.run) as cluster:
                _train(plan, cluster, status.stages, report)
        publish_model(plan)
        plan.run.write_summary(plan.stages)
        evaluate(plan)


@contextmanager
def _connected(tables: dict[str, PreparedSource], folder: RunFolder) -> Iterator[Cluster]:
    unread = {
        f"sources.{name}.path": t.files[0].location for name, t in tables.items() if not t.is_done
    }
    with connected() as cluster:
        cluster.require({"--out": folder.mark, **unread})
        yield cluster


def _prepare(tables: dict[str, PreparedSource]) -> None:
    if builds := table_builds(tables):
        log.info("Reading %s.", ", ".join(builds))
        run_builds(builds.values(), fan_out)
    for name, each in tables.items():
        for problem in each.counts().tally.skipped:
            log.warning("%s skips a file. %s", name, problem)


def _prepare_all(plan: Plan) -> None:
    _prepare(plan.tables)
    overview_of(plan).write(plan.run.overview)
    _build_examples(plan)
    overview_of(plan).write(plan.run.overview)


def _train(plan: Plan, cluster: Cluster, earlier: dict[str, StageStatus], watch: Watcher) -> None:
    capacity, backbone = _capacity(plan, cluster), plan.final.backbone
    check_fit(plan, capacity)
    _prepare_all(plan)
    jobs = _jobs(plan, capacity)
    tasks = tasks_on_the_way(plan)
    for job in jobs:
        job.tasks = tasks
        last = earlier.get(job.stage.name)
        if last and last.fingerprint == job.stage.fingerprint:
            job.restart_times, job.last_error = last.restart_times, last.last_error
    plan.run.write_recipe(plan.recipe)
    share_backbone(plan, cluster)
    if not backbone.has_head:
        heads = ", ".join(s.name for s in plan.stages if isinstance(s.objective, MaskedLM))
        log.info(f"The backbone has no masked-LM head, so a new one trains in: {heads}.")

    supervisor = Supervisor(cluster, capacity)
    *adapter_jobs, final_job = jobs
    for phase in (adapter_jobs, [final_job]):
        plan.run.write_summary(plan.stages)
        supervisor.run_at_once(
            [job for job in phase if job.state == "waiting"],
            tick=lambda: watch(statuses(jobs, capacity)),
        )
        if causes := failures(phase):
            best_effort(lambda: plan.run.write_summary(plan.stages))
            raise StageError(f"{causes}\nFinished stages are kept. The log is {plan.run.log}.")


def _as_reused(stage: Stage, earlier: dict[str, StageStatus]) -> StageStatus:
    last, steps = earlier.get(stage.name), stage.result().steps
    if last and last.fingerprint == stage.fingerprint and last.state in DONE:
        return last
    return StageStatus(
        fingerprint=stage.fingerprint, state="reused", step=steps, steps=steps, workers=""
    )


def _jobs(plan: Plan, capacity: Capacity) -> list[StageJob]:
    steps = {stage.name: plan.steps(stage) for stage in plan.stages}
    left = (stage for stage in plan.stages if not stage.is_done)
    starts = {stage.name: checkpoint_progress(stage.checkpoint_file).step for stage in left}
    work = _work_left(plan, starts, steps)
    unfinished = [stage for stage in plan.adapters if not stage.is_done]
    groups = capacity.groups(plan.adapters, work) | capacity.groups([plan.final], work)
    groups |= capacity.groups(unfinished, work)  # They take over the share of those that are done.
    jobs = []
    for stage in plan.stages:
        name = stage.name
        state: State = "reused" if stage.is_done else "waiting"
        if capacity.use_gpu and name in work:
            stage = with_compiling_settled(stage, work[name], groups[name].workers)
        job = StageJob(stage, steps[name], groups[name], state, work.get(name), starts.get(name, 0))
        jobs.append(job)
    return jobs


def _build_examples(plan: Plan) -> None:
    if builds := plan.example_builds():
        log.info("Building examples for %s.", ", ".join(builds))
        run_builds(builds.values(), fan_out)
    _tell_left_out(overview_of(plan), plan.run.log.name, is_news=bool(builds))


def _tell_left_out(overview: Overview, log_name: str, is_news: bool) -> None:
    parts: dict[str, SourceOverview | ExamplesOverview] = {
        **{f"sources.{name}": each for name, each in overview.sources.items()},
        **{key_of(name): each for name, each in overview.examples.items()},
    }
    expected, suspicious, level = 0, 0, logging.WARNING if is_news else logging.DEBUG
    for key, each in parts.items():
        for reason, rows in each.dropped.items():
            if reason in each.suspicious:
                suspicious += rows
                log.log(level, f"{key} drops {rows:,} rows, which is suspicious: {reason}.")
            else:
                expected += rows
                log.debug("%s drops %d rows: %s.", key, rows, reason)
    for name, source in overview.sources.items():
        for reason, rows in source.doubts.items():
            log.log(level, f"sources.{name}: check {rows:,}: {reason}.")
    if is_news and expected + suspicious:
        odd = f"{suspicious:,}" if suspicious else "none"
        total = f"{expected:,} rows for expected reasons, and {odd} for suspicious ones"
        log.info(f"Left out {total}. {log_name} has the reasons.")


def _work_left(plan: Plan, starts: dict[str, int], steps: dict[str, int]) -> dict[str, Work]:
    stages = {stage.name: stage for stage in plan.stages}
    tasks = [partial(stage_work, stages[name], at, steps[name]) for name, at in starts.items()]
    return dict(zip(starts, fan_out(tasks), strict=True))


def _capacity(plan: Plan, cluster: Cluster) -> Capacity:
    recipe = plan.recipe
    return Capacity(cluster.largest(), recipe.device, recipe.cpus_per_worker, cluster.autoscales)
