"""A model's answers, for a person at a terminal."""

from collections.abc import Sequence
from statistics import fmean

from keblm_ray.cli.terminal.layout import new_table, print_table
from keblm_ray.inference.answers import Explanation
from keblm_ray.linking.candidate import Candidate, Link
from keblm_ray.text import printable

BARS = "▁▂▃▄▅▆▇█"
LONGEST = 200


def print_candidates(answers: Sequence[tuple[str, list[Candidate] | Link]]) -> None:
    decides = any(isinstance(found, Link) for _, found in answers)
    numbers = ["score", *(["decision"] if decides else [])]
    table = new_table(["mention", "concept", "label", "by the name"], numbers)
    for mention, found in answers:
        candidates = found.candidates if isinstance(found, Link) else found
        first, *others = [_row(each) for each in candidates] or [["none", "", "", ""]]
        decided = [f"{found.decision} {found.confidence:.0%}"] if isinstance(found, Link) else []
        for row in ([mention, *first, *decided], *(["", *each] for each in others)):
            table.add_row(*map(_shown, row))
    print_table(table)


def _row(candidate: Candidate) -> list[str]:
    tie = f" (ties with {candidate.ties:,})" if candidate.ties else ""
    name = "" if candidate.name == candidate.label else candidate.name
    return [candidate.concept_id + tie, candidate.label, name, f"{candidate.score:.3f}"]


def print_explanation(explanation: Explanation) -> None:
    table = new_table(["token", *explanation.adapters], [])
    by_token = zip(*explanation.weights, strict=True)
    for token, layers in zip(explanation.tokens, by_token, strict=True):
        table.add_row(_shown(token), *map(_over_layers, zip(*layers, strict=True)))
    print_table(table)
    print("\nThe mean weight, and a bar for each layer from the first to the last.")


def _over_layers(weights: tuple[float, ...]) -> str:
    bars = "".join(BARS[round(weight * (len(BARS) - 1))] for weight in weights)
    return f"{fmean(weights):4.0%} {bars}"


def _shown(text: str) -> str:
    shown = printable(text[:LONGEST])
    return f"{shown}…" if len(text) > LONGEST else shown
