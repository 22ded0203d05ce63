"""Prints the tables that the commands about runs and tasks end with."""

from rich.text import Text

from keblm_ray.cli.finetuning import print_comparison
from keblm_ray.cli.output import new_table, print_table
from keblm_ray.data.prepared_source import PreparedSource
from keblm_ray.pretrain.plan import Plan
from keblm_ray.report.tables import NO_TASKS
from keblm_ray.runs.metrics import score_changes, show
from keblm_ray.runs.results import Comparison


def print_gains(plan: Plan) -> None:
    """Prints a finished run's scores on its tasks, and then its held-out metrics."""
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
