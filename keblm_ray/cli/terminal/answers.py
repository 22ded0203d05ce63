"""A model's answers, for a person at a terminal."""

from collections.abc import Iterable
from statistics import fmean

from keblm_ray.cli.terminal.layout import new_table, print_table
from keblm_ray.inference.answers import Explanation
from keblm_ray.linking.candidate import Candidate

BARS = "▁▂▃▄▅▆▇█"
LONGEST = 200


def print_candidates(answers: Iterable[tuple[str, list[Candidate]]]) -> None:
    table = new_table(["mention", "concept", "name"], ["score"])
    for mention, candidates in answers:
        rows = [(c.concept_id, c.name, f"{c.score:.3f}") for c in candidates] or [("none", "", "")]
        for rank, row in enumerate(rows):
            table.add_row(*map(_printable, ("" if rank else mention, *row)))
    print_table(table)


def print_explanation(explanation: Explanation) -> None:
    table = new_table(["token", *explanation.adapters], [])
    by_token = zip(*explanation.weights, strict=True)
    for token, layers in zip(explanation.tokens, by_token, strict=True):
        table.add_row(_printable(token), *map(_over_layers, zip(*layers, strict=True)))
    print_table(table)
    print("\nThe mean weight, and a bar for each layer from the first to the last.")


def _over_layers(weights: tuple[float, ...]) -> str:
    bars = "".join(BARS[round(weight * (len(BARS) - 1))] for weight in weights)
    return f"{fmean(weights):4.0%} {bars}"


def _printable(text: str) -> str:
    """A terminal would obey the control characters in a file's text."""
    shown = "".join(each if each.isprintable() else " " for each in text[:LONGEST])
    return f"{shown}…" if len(text) > LONGEST else shown
