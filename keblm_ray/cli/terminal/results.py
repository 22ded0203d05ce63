"""Prints the tables that `finetune`, `ablate` and `compare` end with."""

import sys

from keblm_ray.cli.terminal.layout import new_table, print_table
from keblm_ray.report import tables
from keblm_ray.runs.results import Ablation, Comparison, Results


def print_results(results: Results) -> None:
    grid, coverage = tables.grid_table(results), tables.coverage_table(results)
    for place, table in enumerate(filter(None, [grid, tables.scores_table(results), coverage])):
        if place:
            print()
        _print(table)


def print_ablation(ablation: Ablation) -> None:
    _print(tables.ablation_table(ablation.rows))


def print_comparison(comparison: Comparison) -> None:
    print(*(finding.sentence for finding in tables.findings(comparison)), "", sep="\n")
    _print(tables.comparison_table(comparison))


def _print(content: tables.ResultTable) -> None:
    for note in content.notes:
        print(note, file=sys.stderr)
    table = new_table(content.text_columns, content.number_columns)
    for row in content.rows:
        table.add_row(*row)
    print_table(table)
