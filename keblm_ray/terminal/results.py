"""What `finetune` and `ablate` end with."""

import sys

from keblm_ray.tasks import tables
from keblm_ray.tasks.results import Ablation, Results
from keblm_ray.terminal.layout import new_table, print_table


def print_results(results: Results) -> None:
    if len(results.grid) > 1:
        _print(tables.of_grid(results))
        print()
    _print(tables.of_scores(results))


def print_ablation(ablation: Ablation) -> None:
    _print(tables.of_ablation(ablation.rows))


def _print(content: tables.Table) -> None:
    for note in content.notes:
        print(note, file=sys.stderr)
    table = new_table(content.words, content.numbers)
    for row in content.rows:
        table.add_row(*row)
    print_table(table)
