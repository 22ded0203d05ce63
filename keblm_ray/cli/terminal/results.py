"""What `finetune`, `ablate` and `compare` end with."""

import sys

from keblm_ray.cli.terminal.layout import new_table, print_table
from keblm_ray.report import result_tables
from keblm_ray.report.comparison import findings, of_comparison
from keblm_ray.runs.comparison import Comparison
from keblm_ray.runs.results import Ablation, Results


def print_results(results: Results) -> None:
    if len(results.grid) > 1:
        _print(result_tables.of_grid(results))
        print()
    _print(result_tables.of_scores(results))
    if results.linking:
        print()
        _print(result_tables.of_coverage(results.linking))


def print_ablation(ablation: Ablation) -> None:
    _print(result_tables.of_ablation(ablation.rows))


def print_comparison(comparison: Comparison) -> None:
    print(*(each.sentence for each in findings(comparison)), "", sep="\n")
    _print(of_comparison(comparison))


def _print(content: result_tables.ResultTable) -> None:
    for note in content.notes:
        print(note, file=sys.stderr)
    table = new_table(content.words, content.numbers)
    for row in content.rows:
        table.add_row(*row)
    print_table(table)
