"""Expands the abbreviations that a document defines in its mentions."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from keblm_ray.linking.candidate import Link
from keblm_ray.linking.definitions import (
    ROMAN,
    Definition,
    find_definitions,
    find_guesses,
    singular,
)
from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.linking.segmentation import Offsets, unwrap

RIGHT_GUESSES = 0.8
"""This share of the guesses in the training splits of NCBI-disease and BC5CDR is right."""
MAX_NESTING = 2
"""A long form may have a short form in it, as in "HIV-associated nephropathy (HIVAN)"."""

_GENE = re.compile(r" (?:gene|locus)$")
"""A disease is meant where "the Wilson disease gene (WND)" is followed by a mention of WND."""


class Guess(NamedTuple):
    """Holds a mention as it reads if `short`, whose letters do not fit, is defined all the same."""

    short: str
    text: str


class Reading(NamedTuple):
    """Holds a mention with its document's abbreviations expanded."""

    text: str
    guess: Guess | None = None


class Resolved(NamedTuple):
    text: str
    """The linker is given this text."""
    is_guess: bool
    """If true, the link is never accepted."""

    def judged(self, link: Link) -> Link:
        """Returns the link of this text, for review if the text is a guess."""
        if not self.is_guess:
            return link
        decision = "review" if link.decision == "accept" else link.decision
        return replace(
            link, confidence=round(link.confidence * RIGHT_GUESSES, 4), decision=decision
        )


class Abbreviations:
    """Expands a document's short forms. `mentions` has the start and end of each of its mentions.

    Letters that do not fit define nothing. If they follow a mention, as in "Malaria (FM)", they
    may still stand for it, and a reading then has that as a guess.
    """

    def __init__(self, text: str, mentions: Iterable[Offsets] = ()) -> None:
        self._defined = _by_stem(find_definitions(text))
        guesses = _by_stem(find_guesses(text, mentions))
        self._guessed = {stem: guesses[stem] for stem in guesses if stem not in self._defined}

    def read(self, mention: str, start: int) -> Reading:
        """Turns "WD gene" into "Wilson disease gene". `start` is where the mention stands."""
        text = _expand(mention, start, self._defined)
        for short, definitions in self._guessed.items():
            if short in text and (guess := _expand(text, start, {short: definitions})) != text:
                return Reading(text, Guess(short, _expand(guess, start, self._defined)))
        return Reading(text)


def resolve(readings: Sequence[Reading], dictionary: Dictionary) -> list[Resolved]:
    """Takes a guess only where the dictionary lacks its short form, so that FAP stays FAP."""
    shorts = {dictionary.normalize(guess.short) for _, guess in readings if guess}
    known = dictionary.rows_with(shorts) if shorts else {}
    return [
        Resolved(guess.text, True)
        if guess and dictionary.normalize(guess.short) not in known
        else Resolved(text, False)
        for text, guess in readings
    ]


def _by_stem(definitions: Iterable[Definition]) -> dict[str, list[Definition]]:
    groups = defaultdict(list)
    for definition in definitions:
        groups[singular(unwrap(definition.short))].append(definition)
    return dict(groups)


def _expand(
    mention: str, start: int, defined: Mapping[str, list[Definition]], depth: int = 0
) -> str:
    """Replaces each short form by its latest definition, or by its first if none has come yet."""
    unwrapped = unwrap(mention)
    shorts = sorted((short for short in defined if short in unwrapped), key=len, reverse=True)
    if not shorts:
        return unwrapped

    def long_form(found: re.Match[str]) -> str:
        if found.start() and ROMAN.fullmatch(found["short"]):  # "Stage IV" is not intravenous.
            return found[0]
        first, *later = defined[found["short"]]
        earlier = (
            other for other in reversed(later) if min(other.short_at, other.long_at)[0] <= start
        )
        definition = next(earlier, first)
        long = _GENE.sub("", unwrap(definition.long))
        if long.lower() in unwrapped.lower():  # It is as in "Wilson disease (WD)".
            return ""
        if depth < MAX_NESTING:
            long = _expand(long, definition.long_at[0], defined, depth + 1)
        return f"{found['open'] or ''}{long}{found['close'] or ''}"

    short = rf"(?<!\w)(?P<short>{'|'.join(map(re.escape, shorts))})s?(?!\w)"
    pattern = rf"(?P<open> ?[(\[])?{short}(?(open)(?P<close>[)\]]))"
    expanded = re.sub(pattern, long_form, unwrapped)
    return " ".join(expanded.split()) or unwrapped
