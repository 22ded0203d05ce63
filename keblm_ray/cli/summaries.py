"""Prints the tables and the advice that `run`, `prepare`, `plan` and `check` end with."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.text import Text

from keblm_ray.cli.output import new_table, print_comparison, print_table
from keblm_ray.cluster.cost import Hardware, run_seconds
from keblm_ray.data.prepared_source import PreparedSource
from keblm_ray.errors import InputError, StageError
from keblm_ray.pretrain.plan import Plan
from keblm_ray.pretrain.publish import require_weights
from keblm_ray.report.tables import NO_TASKS
from keblm_ray.runs.folder import Overview
from keblm_ray.runs.recipe import key_of
from keblm_ray.runs.results import Comparison
from keblm_ray.runs.stage import score_changes, show

if TYPE_CHECKING:  # These import Ray, which a run that is already done does not need.
    from keblm_ray.cluster.capacity import Capacity
    from keblm_ray.pretrain.dry_run import Check, Estimates
    from keblm_ray.pretrain.supervisor import ScheduledStage

Schedule = Sequence["ScheduledStage"]
SECONDS_WORTH_ADVICE = 180


def print_gains(plan: Plan) -> None:
    """Prints a finished run's scores on its tasks, its held-out metrics, and what it missed."""
    if comparison := Comparison.find(plan.run.task_scores):
        print_comparison(comparison)
    else:
        print(NO_TASKS)
    print("\nChecks of training, on the knowledge bases. They are no guide to your task.")
    fused = plan.final
    alone = {
        fused.metric_key(adapter): adapter.result().after[adapter.objective.metric]
        for adapter in plan.adapters
    }
    before = ["backbone", "adapter alone"] if alone else ["backbone"]
    table = new_table(["held-out metric"], [*before, "enhanced model", "change"])
    for gain in score_changes(fused.result()):
        adapter = show(gain.metric, alone[gain.metric]) if gain.metric in alone else ""
        change = Text(gain.change, "" if gain.is_better else "red")
        table.add_row(gain.metric, *[gain.before, adapter][: len(before)], gain.after, change)
    print_table(table)
    print(f"\nThe model is in {plan.run.model}\nThe report is {plan.run.report}")
    if plan.run.marked.exists():
        print(f"Some of the corpus's documents are marked in {plan.run.marked_page}")
    for sentence in Overview.read(plan.run.overview).source_changes:
        print(sentence)


def print_sources(tables: dict[str, PreparedSource]) -> None:
    table = new_table(["source", ""], ["rows"])
    for source, prepared in tables.items():
        counts, files = prepared.counts(), len(prepared.files)
        tally = counts.tally
        read = f"read from {files:,} file{'s' if files > 1 else ''}"
        table.add_row(source, read, f"{tally.records:,}")
        for name in filter(counts.rows.__contains__, prepared.source.provides):
            table.add_row(source, name, f"{counts.rows[name]:,}")
        for reason, rows in sorted((tally.dropped - tally.suspicious).items()):
            table.add_row(source, f"dropped: {reason}", f"{rows:,}", style="dim")
        for verb, reasons in ("dropped, suspicious", tally.suspicious), ("check", tally.doubts):
            for reason, rows in sorted(reasons.items()):
                table.add_row(source, Text(f"{verb}: {reason}"), f"{rows:,}", style="yellow")
    print_table(table)


def print_check(check: "Check") -> None:
    nodes = f"Each of {check.nodes} nodes" if check.nodes > 1 else "The one node"
    print(f"{nodes} reads the sources, writes to --out and loads the backbone.\n")
    if not check.stages:
        print("Every stage is already done.")
        return
    table = new_table(["stage", "device"], ["workers", "peak memory", "tokens/s", "minutes"])
    notes = []
    for checked in check.stages:
        name, timing = checked.name, checked.timing
        memory, rate = _gigabytes(timing.peak_bytes), f"{timing.tokens_per_second:,.0f}"
        minutes = _minutes(checked.estimate.seconds) if checked.estimate else "?"
        table.add_row(name, timing.device, str(checked.group), memory, rate, minutes)
        notes += [f"{name} {note}" for note in timing.notes]
    print_table(table)
    if check.samples:
        notes.append(
            f"This read only a sample of {' and '.join(check.samples)}. With all the data, the "
            "workers, their memory and whether they compile may differ."
        )
    total = (
        "The minutes marked ? need all the data. Run `keblm plan`, and then `keblm check` again."
    )
    if check.seconds is not None:
        minutes = _minutes(check.seconds)
        total = f"Training is projected to take {minutes} minutes, without start-up and scoring."
    print("", *notes, total, sep="\n")


def print_plan(schedule: Schedule, capacity: "Capacity", is_real: bool = True) -> None:
    numbers = ["examples", "held out", "steps", "tokens", "lr", "workers"]
    table = new_table(["stage", "to do"], numbers)
    dropped = []
    for entry in schedule:
        stage, counts = entry.stage, entry.stage.store.counts()
        to_do = f"resume at {entry.first_step:,}" if entry.first_step else "train"
        table.add_row(
            stage.name,
            "reuse" if entry.state == "reused" else to_do,
            *(f"{count:,}" for count in (counts.train, counts.held_out, entry.steps)),
            _short(entry.work.tokens) if entry.work else "",
            f"{stage.objective.lr:g}",
            str(entry.group),
        )
        for dataset in stage.datasets:
            counts = dataset.store.counts()
            if dataset.name != stage.name:
                table.add_row(dataset.name, "", f"{counts.train:,}", f"{counts.held_out:,}")
            for reason, rows in counts.dropped.items():
                dropped.append(f"{dataset.name} drops {rows:,} rows: {reason}.")
    print_table(table)

    asked = sum(entry.group.workers for entry in schedule[:-1] if entry.state != "reused")
    verb = capacity.verb if is_real else "would have"
    print("", *dropped, f"The cluster {verb} {capacity}.", sep="\n")
    if asked:
        outcome = "they train at once" if asked <= capacity.workers else "they do not fit at once"
        print(f"The adapters ask for {asked} in all, so {outcome}.")
    if capacity.use_gpu:
        _print_idle_gpus(schedule[:-1], capacity.gpus)
        _print_idle_gpus(schedule[-1:], capacity.gpus)
        if asked <= capacity.gpus:
            _print_turns(schedule[:-1], capacity.gpus)


def print_projection(schedule: Schedule, capacity: "Capacity", hardware: Hardware) -> None:
    from keblm_ray.pretrain.dry_run import project

    minutes = _print_estimates(schedule, capacity, project(schedule, hardware))
    print(f"On {hardware}, that is about {minutes} minutes.", end=" ")
    print("This is arithmetic: `keblm check` measures.")


def print_estimate(plan: Plan, schedule: Schedule, capacity: "Capacity") -> None:
    from keblm_ray.pretrain.dry_run import time_locally

    print("\nTiming a few steps of each stage.", flush=True)
    try:
        require_weights(plan)
        estimates = time_locally(schedule, capacity)
    except (InputError, StageError, OSError) as error:  # The plan itself stands.
        print(f"That failed: {error}")
        return
    minutes = _print_estimates(schedule, capacity, estimates)
    print(f"On this machine, that is about {minutes} minutes, without start-up and scoring.")


def _print_estimates(schedule: Schedule, capacity: "Capacity", estimates: "Estimates") -> str:
    """Prints a row for each stage that has steps left, and returns the minutes of the run."""
    table, notes = new_table(["stage"], ["workers", "peak memory", "minutes"]), []
    for entry in schedule:
        if not entry.work:
            continue
        name = entry.name
        cost, seconds = estimates[name].cost, estimates[name].seconds
        table.add_row(name, str(entry.group), _gigabytes(cost.peak_bytes), _minutes(seconds))
        if cost.is_batch_too_small and seconds > SECONDS_WORTH_ADVICE:
            tokens = entry.work.tokens / entry.steps_left / entry.group.workers
            notes.append(
                f"{name} gives each GPU {tokens:,.0f} tokens a step, too few to keep it busy. "
                f"A larger {key_of(name)}.batch_size would end sooner."
            )
    print()
    print_table(table)
    print("", *notes, sep="\n")
    return _minutes(run_seconds(list(estimates.values()), capacity))


def _print_turns(schedule: Schedule, gpus: int) -> None:
    """Advises turns if one adapter has so much of the work that no split lets all end together."""
    left = [(entry, entry.work.flop) for entry in schedule if entry.work]
    if len(left) < 2 or any(entry.stage.objective.batch_size % gpus for entry, _ in left):
        return
    at_once = max(flop / entry.group.workers for entry, flop in left)
    saving = 1 - sum(flop for _, flop in left) / gpus / at_once
    if saving > 0.15:
        print(
            f"With workers: {gpus} on each, the adapters would take turns, and end up to "
            f"{saving:.0%} sooner."
        )


def _print_idle_gpus(schedule: Schedule, gpus: int) -> None:
    left = [(entry, entry.work.flop / entry.group.workers) for entry in schedule if entry.work]
    idle = gpus - sum(entry.group.workers for entry, _ in left)
    if left and idle > 0:
        last, _ = max(left, key=lambda pair: pair[1])
        key, workers = key_of(last.name), last.group.workers + idle
        unset = f", and leave {key}.workers unset" if last.stage.objective.workers else ""
        print(
            f"{idle} GPU would be idle while {last.name} trains. To use them, make "
            f"{key}.batch_size a multiple of {workers}{unset}."
        )


def _short(number: float) -> str:
    """Writes 1234567 as 1.23M."""
    rounded = float(f"{number:.3g}")
    thousands = min(6, (len(f"{rounded:.0f}") - 1) // 3)
    return f"{rounded / 1000**thousands:g}{' kMGTPE'[thousands]}".strip()


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def _minutes(seconds: float) -> str:
    return f"{seconds / 60:,.1f}"
