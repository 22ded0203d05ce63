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
    """If its text is this one, the letters do fit, but perhaps by chance."""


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
    may still stand for it, and a reading then has that as a guess. So it has if two letters come
    from one word, which is right in "dopamine (DA)" and chance in "pneumonia (PE)".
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
        short = singular(mention)
        is_weak = len(short) == 2 and short in self._defined and text.isalpha()
        return Reading(text, Guess(short, text) if is_weak else None)


def resolve(readings: Sequence[Reading], dictionary: Dictionary) -> list[Resolved]:
    """Takes a guess only where the dictionary lacks its short form, so that FAP stays FAP.

    Letters that may fit by chance are a guess if the dictionary has them for another concept.
    """
    guesses = {guess for _, guess in readings if guess}
    texts = {dictionary.normalize(text) for guess in guesses for text in guess}
    rows = dictionary.rows_with(texts) if texts else {}

    def concepts(text: str) -> set[int]:
        names = dictionary.names_at(rows.get(dictionary.normalize(text), []))
        return {name.concept for name in names}

    def resolved(text: str, guess: Guess | None) -> Resolved:
        if not guess:
            return Resolved(text, False)
        known = concepts(guess.short)
        if guess.text == text:
            return Resolved(text, bool(known) and known.isdisjoint(concepts(text)))
        return Resolved(text, False) if known else Resolved(guess.text, True)

    return [resolved(*reading) for reading in readings]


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
