"""Takes a run from its plan to its report: prepares data, reuses stages, and trains the rest."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial

from keblm_ray.cluster.capacity import Capacity
from keblm_ray.cluster.connection import LocalResources, connected
from keblm_ray.cluster.cost import Hardware, resolve_compile, stage_work
from keblm_ray.cluster.forking import has_forked_workers
from keblm_ray.cluster.nodes import Cluster
from keblm_ray.cluster.parallel import run_parallel
from keblm_ray.cluster.startup import has_ray
from keblm_ray.data.prepared_source import PreparedSource
from keblm_ray.data.sampling import stored_bytes
from keblm_ray.data.shards import run_builds, run_here
from keblm_ray.errors import InputError, StageError
from keblm_ray.pretrain.marked import mark_documents
from keblm_ray.pretrain.plan import DataVersion, Plan, table_builds
from keblm_ray.pretrain.publish import back_up_model, publish_model, require_weights
from keblm_ray.pretrain.source_changes import source_changes
from keblm_ray.pretrain.supervisor import (
    ScheduledStage,
    Supervisor,
    describe_failures,
    stage_statuses,
)
from keblm_ray.pretrain.task_scores import score_tasks, tasks_during_training
from keblm_ray.report.pages import write_report
from keblm_ray.runs.examples import ExampleStore
from keblm_ray.runs.folder import ExamplesOverview, Overview, RunFolder, SourceOverview
from keblm_ray.runs.recipe import key_of
from keblm_ray.runs.stage import Stage, StageDataset
from keblm_ray.runs.status import DONE, StageStatus, State, Watcher, track_status
from keblm_ray.store import Location, best_effort
from keblm_ray.store.downloads import is_kept_here
from keblm_ray.train.checkpoint import checkpoint_progress

log = logging.getLogger(__name__)

BYTES_WORTH_RAY = 16 << 20
"""Smaller sources are read in about the time that Ray takes to start."""
EXAMPLE_BYTES_WORTH_RAY = 4 << 20
"""The same holds for smaller sources whose examples have to be made too."""


def run(plan: Plan, watch: Watcher = lambda stages: None) -> None:
    """Trains every stage that is not yet done, assembles the model, and writes the report."""
    try:
        _train_and_publish(plan, watch)
    except Exception:
        with suppress(InputError, StageError):  # The first error is the one to tell.
            best_effort(partial(_report, plan))
        raise
    _report(plan)


def _report(plan: Plan) -> None:
    if changes := source_changes(plan):
        overview = Overview.read(plan.run.overview)
        overview.model_copy(update={"source_changes": changes}).write(plan.run.overview)
    write_report(plan.run)


def prepare(tables: dict[str, PreparedSource], folder: RunFolder) -> None:
    """Reads the sources that are new or have changed."""
    for source in tables.values():
        source.discard_if_damaged()
    unread = [source for source in tables.values() if not source.is_done]
    if not unread or (not has_ray() and sum(map(stored_bytes, unread)) < BYTES_WORTH_RAY):
        _read_sources(tables, folder, None)
        return
    with _connected(tables, folder) as cluster:
        _read_sources(tables, folder, cluster)


def preview(plan: Plan, hardware: Hardware | None = None) -> tuple[list[ScheduledStage], Capacity]:
    """Returns what `run` would do. It prepares the data, as only that gives the rows and steps."""
    _begin(plan)
    with _connected(plan.tables, plan.run) if _needs_ray(plan) else nullcontext() as cluster:
        capacity = Capacity.of_gpus(hardware.gpus) if hardware else _capacity(plan, cluster)
        return prepared_jobs(plan, cluster, capacity), capacity


def _needs_ray(plan: Plan) -> bool:
    """Says whether a preview has a cluster to look at, or enough data left to prepare."""
    if has_ray() or plan.uncompared:
        return True
    tables = plan.tables.values()
    is_read = all(source.is_done for source in tables)
    is_prepared = is_read and all(dataset.store.is_done for dataset in plan.datasets)
    return not is_prepared and sum(map(stored_bytes, tables)) >= EXAMPLE_BYTES_WORTH_RAY


@contextmanager
def joined_cluster(plan: Plan) -> Iterator[tuple[Cluster, Capacity]]:
    """Connects to the cluster, for a command that prepares the data and does not train."""
    _begin(plan)
    with _connected(plan.tables, plan.run) as cluster:
        yield cluster, _capacity(plan, cluster)


def prepared_jobs(plan: Plan, cluster: Cluster | None, capacity: Capacity) -> list[ScheduledStage]:
    """Prepares the data, on the cluster or else in this process, and sizes the stages."""
    _read_sources(plan.tables, plan.run, cluster)
    _build_examples(plan, is_here=not cluster)
    return _jobs(plan, capacity, is_here=not cluster)


def check_fit(plan: Plan, capacity: Capacity) -> None:
    """Refuses a stage whose workers can never fit in the cluster."""
    for stage in plan.stages:
        if not stage.is_done:
            capacity.check(stage.name, stage.objective.fewest_workers)


def share_backbone(plan: Plan, cluster: Cluster) -> None:
    """Copies a local backbone into the run's folder, where other machines can load it."""
    if not cluster.is_private:
        from keblm_ray.model.saving import stage_backbone  # Only now: it imports transformers.

        stage_backbone(plan.backbone)


def _begin(plan: Plan) -> bool:
    """Logs the plan's notes, and copies its starting weights. Returns whether data was damaged."""
    if plan.start:
        if plan.start.note:
            log.warning(plan.start.note)
        if not plan.is_done or plan.uncompared:
            log.info(plan.start.describe(plan.recipe))
            plan.start.copy_weights()
    if plan.note:
        log.warning(plan.note)
    affected = plan.stale + plan.uncompared
    corrected = {key: stage.corrected[key] for stage in affected for key in stage.corrected}
    for key, settings in corrected.items():
        log.warning(f"{key} has been corrected since this run used it. {settings.correction}")
    tables = [source.discard_if_damaged() for source in plan.tables.values()]
    examples = [dataset.store.discard_if_damaged() for dataset in plan.datasets]
    return any(tables + examples)


def _train_and_publish(plan: Plan, watch: Watcher) -> None:
    was_damaged = _begin(plan)
    overview_of(plan).write(plan.run.overview)
    with track_status(plan.run.root) as status:

        def report(stages: dict[str, StageStatus]) -> None:
            status.stages = stages
            watch(stages)

        has_trained = False
        if may_train := not plan.is_done or plan.uncompared:
            require_weights(plan)
        if may_train or was_damaged:
            with _connected(plan.tables, plan.run) as cluster:
                if not plan.is_done:  # Preparing the data may take hours.
                    check_fit(plan, _capacity(plan, cluster))
                _read_sources(plan.tables, plan.run, cluster)
                overview_of(plan).write(plan.run.overview)
                _build_examples(plan)
                overview_of(plan).write(plan.run.overview)
                if has_trained := not plan.is_done:
                    back_up_model(plan)
                    _train(plan, cluster, status.stages, report)
                    if has_forked_workers():  # This spares the driver the import of transformers.
                        publish_model(plan, run_parallel)
        if not has_trained:
            log.info("Nothing to train: every stage is already done.")
            plan.run.write_recipe(plan.recipe)
            status.stages = {s.name: _as_reused(s, status.stages) for s in plan.stages}
        publish_model(plan)
        plan.run.write_summary(plan.stages)
        score_tasks(plan)
        mark_documents(plan)


@contextmanager
def _connected(tables: dict[str, PreparedSource], folder: RunFolder) -> Iterator[Cluster]:
    """Connects to the cluster, whose nodes must reach the run's folder and each unread source."""
    unread = files_for_nodes({name: t for name, t in tables.items() if not t.is_done})
    with connected() as cluster:
        cluster.require_shared({"--out": folder.mark, **unread})
        yield cluster


def files_for_nodes(tables: dict[str, PreparedSource]) -> dict[str, Location]:
    """Returns a file of each source by its key, but for downloads, of which nodes get a copy."""
    files = {f"sources.{name}.path": source.files[0].location for name, source in tables.items()}
    return {key: file for key, file in files.items() if not is_kept_here(file)}


def _capacity(plan: Plan, cluster: Cluster | None) -> Capacity:
    """Without a cluster, it is that of the private Ray which a run would start."""
    recipe = plan.recipe
    if not cluster:
        return Capacity([LocalResources.detect().as_node()], recipe.device, recipe.cpus_per_worker)
    return Capacity(cluster.max_nodes(), recipe.device, recipe.cpus_per_worker, cluster.autoscales)


def _read_sources(
    tables: dict[str, PreparedSource], folder: RunFolder, cluster: Cluster | None
) -> None:
    shared = folder.parsed if cluster and not cluster.is_private else None
    unread = {name: t.for_workers(shared) for name, t in tables.items() if not t.is_done}
    if builds := table_builds(unread):
        log.info("Reading %s.", ", ".join(builds))
        run_builds(builds.values(), run_parallel if cluster else run_here)
    for name, source in tables.items():
        for problem in source.counts().tally.skipped:
            log.warning("%s skips a file. %s", name, problem)


def _build_examples(plan: Plan, is_here: bool = False) -> None:
    if builds := plan.example_builds():
        log.info("Building examples for %s.", ", ".join(builds))
        run_builds(builds.values(), run_here if is_here else run_parallel)
    _log_dropped_rows(overview_of(plan), plan.run.log.name, is_news=bool(builds))
    _compare_examples(plan)


def _compare_examples(plan: Plan) -> None:
    """Finds out which stages a correction has changed, and says so before any of them trains."""
    while plan.uncompared:  # One verdict can change which earlier stage the plan looks at next.
        stage = plan.uncompared[0]
        for key, (earlier, present) in stage.uncompared.items():
            if _restore_examples(plan, earlier, stage.data):
                is_same = _are_same(present, earlier) or _rebuilds_the_same(
                    plan, present, earlier, stage.data
                )
                plan.metadata.same_examples[key] = is_same
        plan.metadata.write(plan.run.mark)
        plan.choose_stages()
    for stage in plan.stale:
        log.warning(f"{key_of(stage.name)} trains again: {stage.why_stale}")
    stale = [stage.name for stage in plan.stale]
    if stale and plan.final.name not in stale and not plan.final.has_begun:
        log.warning(f"{plan.final.name} trains again: it builds on {' and '.join(stale)}.")


def _are_same(present: StageDataset, earlier: StageDataset) -> bool:
    return all(run_parallel(present.store.comparisons(earlier.store)))


def _rebuilds_the_same(
    plan: Plan, present: StageDataset, earlier: StageDataset, data: DataVersion
) -> bool:
    """Tells whether the two differ only in how examples are now made, and not in what was read."""
    again = replace(earlier, store=ExampleStore(plan.run.examples / "compared"))
    again.store.folder.delete()
    is_same = _restore_examples(plan, again, data) and _are_same(present, again)
    again.store.folder.delete()
    return is_same


def _restore_examples(plan: Plan, earlier: StageDataset, data: DataVersion) -> bool:
    """Builds lost examples from an earlier reader's tables. Returns False if those are lost too."""
    earlier.store.discard_if_damaged()
    if not earlier.store.is_done:
        for tables in plan.earlier_tables(earlier.name, data).values():
            if tables.discard_if_damaged() or not tables.is_done:
                return False
        log.info("Building the earlier examples of %s, to compare them.", earlier.name)
        run_builds([plan.example_build(earlier, data.tables)], run_parallel)
    return True


def _log_dropped_rows(overview: Overview, log_name: str, is_news: bool) -> None:
    parts: dict[str, SourceOverview | ExamplesOverview] = {
        **{f"sources.{name}": source for name, source in overview.sources.items()},
        **{key_of(name): examples for name, examples in overview.examples.items()},
    }
    expected, suspicious, level = 0, 0, logging.WARNING if is_news else logging.DEBUG
    for key, part in parts.items():
        for reason, rows in part.dropped.items():
            if reason in part.suspicious:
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


def _train(plan: Plan, cluster: Cluster, earlier: dict[str, StageStatus], watch: Watcher) -> None:
    """Trains all adapters at once, and then the last stage."""
    capacity = _capacity(plan, cluster)
    check_fit(plan, capacity)
    jobs = _jobs(plan, capacity)
    tasks = tasks_during_training(plan)
    for job in jobs:
        job.tasks = [] if job.stage.objective.finds_mentions else tasks  # It changes no vector.
        last = earlier.get(job.stage.name)
        if last and last.fingerprint == job.stage.fingerprint:
            job.restart_times, job.last_error = last.restart_times, last.last_error
    plan.run.write_recipe(plan.recipe)
    share_backbone(plan, cluster)
    heads = ", ".join(s.name for s in plan.stages if s.objective.loss.masked_share > 0)
    if heads and not plan.backbone.has_head:
        log.info(f"The backbone has no masked-LM head, so a new one trains in: {heads}.")

    supervisor = Supervisor(cluster, capacity)
    *adapter_jobs, final_job = jobs
    for phase in (adapter_jobs, [final_job]):
        plan.run.write_summary(plan.stages)
        supervisor.run_stages(
            [job for job in phase if job.state == "waiting"],
            tick=lambda: watch(stage_statuses(jobs, capacity)),
        )
        if causes := describe_failures(phase):
            best_effort(lambda: plan.run.write_summary(plan.stages))
            raise StageError(f"{causes}\nFinished stages are kept. The log is {plan.run.log}.")


def _jobs(plan: Plan, capacity: Capacity, is_here: bool = False) -> list[ScheduledStage]:
    steps = {stage.name: plan.steps(stage) for stage in plan.stages}
    left = {stage.name: stage for stage in plan.stages if not stage.is_done}
    earlier = {name: checkpoint_progress(stage.checkpoint_file) for name, stage in left.items()}
    starts = {name: progress.step for name, progress in earlier.items()}
    samplers = [partial(stage_work, left[name], starts[name], steps[name]) for name in left]
    sampled = [sample() for sample in samplers] if is_here else run_parallel(samplers)
    work = dict(zip(left, sampled, strict=True))
    unfinished = [stage for stage in plan.adapters if not stage.is_done]
    groups = capacity.groups(plan.adapters, work) | capacity.groups([plan.final], work)
    groups |= capacity.groups(unfinished, work)  # They take over the share of those that are done.
    jobs = []
    for stage in plan.stages:
        name = stage.name
        state: State = "reused" if stage.is_done else "waiting"
        if capacity.use_gpu and name in work:
            stage = resolve_compile(stage, work[name], groups[name].workers, earlier[name])
        start = starts.get(name, 0)
        jobs.append(ScheduledStage(stage, steps[name], groups[name], state, work.get(name), start))
    return jobs


def _as_reused(stage: Stage, earlier: dict[str, StageStatus]) -> StageStatus:
    last, steps = earlier.get(stage.name), stage.result().steps
    if last and last.fingerprint == stage.fingerprint and last.state in DONE:
        return last
    return StageStatus(
        fingerprint=stage.fingerprint, state="reused", step=steps, steps=steps, workers=""
    )


def overview_of(plan: Plan) -> Overview:
    """Counts what the run is made of, as far as its data has been prepared."""
    read = {name: tables for name, tables in plan.tables.items() if tables.is_done}
    built = (dataset for dataset in plan.datasets if dataset.store.is_done)
    return Overview(
        backbone=plan.backbone.public_name,
        start=plan.start.describe(plan.recipe) if plan.start else "",
        stages={stage.name: stage.fingerprint for stage in plan.stages},
        sources={name: _source_overview(tables) for name, tables in read.items()},
        examples={dataset.name: _examples_overview(plan, dataset) for dataset in built},
        tasks=[task.name for task in plan.tasks],
    )


def _source_overview(tables: PreparedSource) -> SourceOverview:
    counts, source = tables.counts(), tables.source
    return SourceOverview(
        format=source.format,
        file=source.public_path,
        files=len(tables.files),
        records=counts.tally.records,
        rows={name: counts.rows[name] for name in source.provides if name in counts.rows},
        dropped=dict(counts.tally.dropped.most_common()),
        suspicious=list(counts.tally.suspicious),
        doubts=dict(counts.tally.doubts),
        skipped_files=len(counts.tally.skipped),
    )


def _examples_overview(plan: Plan, dataset: StageDataset) -> ExamplesOverview:
    counts = dataset.store.counts()
    return ExamplesOverview(
        sources=plan.recipe.sources_of(dataset.name),
        train=counts.train,
        held_out=counts.held_out,
        dropped=counts.dropped,
        suspicious=counts.suspicious,
    )
