"""Chooses the concept of a mention that has the stems of some names, and gives it a confidence."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from keblm_ray.linking.acronyms import (
    WrittenName,
    case_disagrees,
    rests_on_acronym,
    uses_in_english,
)
from keblm_ray.linking.calibration import ACRONYM_CONFIDENCE, EQUAL_NAME_CONFIDENCE, EVEN_ODDS
from keblm_ray.linking.candidate import Decision
from keblm_ray.linking.dictionary import Concept, Dictionary
from keblm_ray.linking.long_forms import FUNCTION_WORDS
from keblm_ray.linking.normalization import normalize_name, short_word
from keblm_ray.linking.patterns import Patterns, as_in_text, is_no_finding
from keblm_ray.linking.quantities import agreement, quantities
from keblm_ray.linking.segmentation import unwrap
from keblm_ray.linking.stems import WORDS_CACHED, bases_in

# Each confidence is about how often such a match had the right id on the dev splits of
# NCBI-disease, BC5CDR-disease and GSC+, given that its span was right.
SAME_WORDS_CONFIDENCE = 0.92
"""The mention differs from a name only in plurals, British spellings or the order of its words."""
DERIVED_CONFIDENCE, COORDINATED_CONFIDENCE = 0.72, 0.72
LONGER_FORM_CONFIDENCE = 0.6
"""A short form has this confidence if only the end of its long form is a name."""
EVERYDAY_USES = 5000
"""A word with so many uses in English is far commoner than its acronym. "Aids" has fewer."""

MINUS = re.compile(r"[-–−](?![\w\n\r])")


class Meaning(NamedTuple):
    """Says what a stretch of text means, wherever it stands."""

    concepts: tuple[Concept, ...]
    """There are several for a coordination, such as "breast and ovarian cancer"."""
    confidence: float
    """The concepts are right with this probability, if the text is a mention at all."""
    needs_support: bool = False
    """An acronym of two letters counts only where its document also names the concept."""
    is_everyday_word: bool = False
    """So does an acronym such as WAS or PLAN, in a heading or in a note that is all in capitals."""

    @property
    def concept_id(self) -> str:
        return "|".join(concept.concept_id for concept in self.concepts)

    @property
    def label(self) -> str:
        return "|".join(concept.label for concept in self.concepts)

    def decision(self, accept_at: float) -> Decision:
        """Accepts as a linker without labels does. A name that stands in a text is worth a look."""
        is_sure = self.confidence >= accept_at and self.confidence > EVEN_ODDS
        return "accept" if is_sure else "review" if self.confidence else "none"


class _Name(NamedTuple):
    written: WrittenName
    text: str
    """This is the name normalized."""
    concept: Concept
    rank: tuple[int, bool, int, int]
    """It breaks ties: by labelled uses, then for a label, a concept with many names, the first."""


class Meanings:
    """Reads the names of a dictionary's patterns as they are first needed."""

    def __init__(self, dictionary: Dictionary, patterns: Patterns) -> None:
        self.dictionary = dictionary
        self._rows = patterns.patterns["names"]
        self._columns = dictionary.names.select(["concept", "name", "uses"]).columns
        self._concepts = dictionary.concepts.columns
        self._sizes = np.bincount(dictionary.names["concept"].to_numpy())
        self._names_of = lru_cache(WORDS_CACHED)(self._read_names)

    def of(self, pattern: int, written: str) -> Meaning | None:
        """Chooses among the names of a pattern, or returns None if the text means none of them."""
        mention, ranked = unwrap(written), {}
        text = normalize_name(mention)
        for name in self._names_of(pattern):
            if confidence := _confidence(mention, text, name):
                ranked[confidence, *name.rank] = name
        if not ranked:
            return None
        name = ranked[best := max(ranked)]
        tied = {other.concept.concept_id for rank, other in ranked.items() if rank[:2] == best[:2]}
        confidence, uses = best[0] / len(tied), name.rank[0]
        if refusals := self.dictionary.refusals(mention, text):
            confidence = min(confidence, uses / (uses + refusals))
        needs_support = len(name.text) < 3 and name.written.is_acronym
        is_word = mention.isupper() and _is_in_case_an_acronym(name.written)
        is_everyday = is_word and uses_in_english(mention) >= EVERYDAY_USES
        return Meaning((name.concept,), round(confidence, 4), needs_support, is_everyday)

    def _read_names(self, pattern: int) -> list[_Name]:
        """Reads a pattern's names cell by cell, which for so few is quicker than Arrow's `take`."""
        numbers, found = self._rows[pattern].as_py(), []
        rows = [[column[row].as_py() for column in self._columns] for row in numbers]
        for owner, name, uses in rows:
            concept = Concept(*(column[owner].as_py() for column in self._concepts))
            written = WrittenName(as_in_text(name), concept.label, self.dictionary.has_case)
            # A concept that is called "Right" is no finding as "right-sided" either.
            if not any(map(is_no_finding, {written.name, as_in_text(concept.label)})):
                has_label = any(row[:2] == [owner, concept.label] for row in rows)
                rank = uses, has_label, self._sizes[owner], -owner
                found.append(_Name(written, normalize_name(written.name), concept, rank))
        return found


def joined(parts: list[Meaning]) -> Meaning:
    concepts = {concept.concept_id: concept for part in parts for concept in part.concepts}
    confidence = min(COORDINATED_CONFIDENCE, *(part.confidence for part in parts))
    return Meaning(tuple(concepts.values()), confidence)


def _confidence(mention: str, text: str, candidate: _Name) -> float:
    """Returns how likely a mention with a name's stems means that name. It is 0 if it cannot.

    `text` is the mention normalized.
    """
    name, theirs = candidate.written, candidate.text
    if MINUS.fullmatch(mention[-1]) and not text.endswith("-"):
        return 0
    if text != theirs and agreement(quantities(text), quantities(theirs)) != "same":
        return 0
    if _is_in_case_an_acronym(name):
        if not (name.is_acronym or mention == name.name):
            return 0
    elif mention.isupper() and len(mention) > 4:
        mention = mention.lower()
    if rests_on_acronym(mention, name):
        confidence = ACRONYM_CONFIDENCE.get(len(theirs.replace(" ", "")), EQUAL_NAME_CONFIDENCE)
        return confidence if _is_the_acronym(mention, name) else 0
    if case_disagrees(mention, name):
        return 0
    if text == theirs:
        return EQUAL_NAME_CONFIDENCE
    ours, others = (
        [base for base in bases_in(t) if base[0].isalnum()] for t in (mention, name.name)
    )
    if {*ours, "of"} == {*others, "of"}:
        return SAME_WORDS_CONFIDENCE
    if FUNCTION_WORDS.intersection(ours).difference(others, ["of"]):  # "Her" is not Dr Hers.
        return 0
    # One word has nothing beside it to show that "activation" is no "activator".
    return DERIVED_CONFIDENCE if len(others) > 1 else 0


def _is_in_case_an_acronym(name: WrittenName) -> bool:
    """Also counts a longer word that only this name has in capitals, as in CHARGE syndrome."""
    word = short_word(name.name)
    stands_out = name.has_case and word.isupper() and word.lower() != name.label.lower()
    return stands_out or name.is_acronym


def _is_the_acronym(mention: str, name: WrittenName) -> bool:
    """Says whether a mention has the acronym's case, or is typed in lower case and is no word."""
    ours, theirs = short_word(mention), short_word(name.name)
    if ours and ours in (theirs, f"{theirs}s"):
        return not case_disagrees(mention, name)
    is_typed = (ours.islower() and len(ours) > 2) or not name.has_case or not name.is_acronym
    is_equal = normalize_name(mention) == normalize_name(name.name)
    return bool(ours) and is_typed and is_equal and not case_disagrees(mention, name)
