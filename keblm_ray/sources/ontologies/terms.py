"""Defines what an ontology says, in whichever form it is written."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

IS_A = "is_a"
SYNONYM_SCOPES = ("EXACT", "NARROW", "BROAD", "RELATED")
COMPLEX_LINK = "link that is conditional, negated or part of a longer expression"
_DISCARDED = re.compile(r"obsolete|discard|deprecat|(\b|_)exclude", re.IGNORECASE)


class Synonym(NamedTuple):
    text: str
    scope: str
    type: str = ""


class Link(NamedTuple):
    relation: str
    """A relation is given by its id, not its name."""
    tail: str


@dataclass
class Term:
    """Holds all that one place in the file says of a term."""

    id: str
    iri: str = field(default="", compare=False)
    """The id is short for this IRI, if the file states one."""
    names: list[str] = field(default_factory=list)
    types: list[str] = field(default_factory=list)
    default_type: str = ""
    synonyms: list[Synonym] = field(default_factory=list)
    definitions: list[str] = field(default_factory=list)
    comments: list[str] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    restrictions: list[str] = field(default_factory=list)
    """Each of these ids is that of a further link, a `Restriction` elsewhere in the file."""
    alternative_ids: list[str] = field(default_factory=list)
    xrefs: list[str] = field(default_factory=list)
    replaced_by: list[str] = field(default_factory=list)
    is_obsolete: bool = False
    is_class: bool = True
    """OWL may describe a thing in one place, and say in another what it is."""
    is_described: bool = True
    """An imported class is only declared."""
    left_out: list[str] = field(default_factory=list)
    """Each statement that was left out has its reason here."""

    def merge(self, later: "Term") -> None:
        for name, first in vars(self).items():
            second = getattr(later, name)
            setattr(self, name, first + second if isinstance(first, list) else first or second)


class Label(NamedTuple):
    """Names a relation, or a type of synonym."""

    id: str
    name: str


class Restriction(NamedTuple):
    id: str
    link: Link


class TypedSynonym(NamedTuple):
    """OWL gives a synonym's type apart from its term."""

    term: str
    text: str
    type: str


class Header(NamedTuple):
    licences: list[str]


Entry = Term | Label | Restriction | TypedSynonym | Header


class Survey:
    """Makes a first pass over an ontology, since a term may refer to what the file says later.

    It keeps eight bytes of an ordinary term, so that the second pass can take one at a time.
    """

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.obsolete: set[str] = set()
        self.labels: dict[str, str] = {}
        self.restrictions: dict[str, Link] = {}
        ids, typed = array("q"), defaultdict[str, "array[int]"](lambda: array("q"))
        for entry in entries:
            if isinstance(entry, Term):
                ids.append(hash(entry.id))
                self.obsolete.update([entry.id] * entry.is_obsolete)
            elif isinstance(entry, Label):
                self.labels.setdefault(entry.id, entry.name)
            elif isinstance(entry, Restriction):
                self.restrictions[entry.id] = entry.link
            elif isinstance(entry, TypedSynonym):
                typed[entry.type].append(hash((entry.term, entry.text)))
        self._discarded = {key for type in filter(self._discards, typed) for key in typed[type]}
        distinct, counts = np.unique(ids, return_counts=True)
        repeated = zip(distinct[counts > 1].tolist(), counts[counts > 1].tolist(), strict=True)
        self._repeated = Counter(dict(repeated))

    def is_discarded(self, term: Term, synonym: Synonym) -> bool:
        return self._discards(synonym.type) or hash((term.id, synonym.text)) in self._discarded

    def whole_terms(self, entries: Iterable[Entry]) -> Iterator[Term]:
        """Yields each term once. One that is described in several places waits for the last."""
        waiting, left = dict[str, Term](), self._repeated.copy()
        for term in (entry for entry in entries if isinstance(entry, Term)):
            if hash(term.id) not in left:
                yield term
                continue
            if waiting.setdefault(term.id, term) is not term:
                waiting[term.id].merge(term)
            left[hash(term.id)] -= 1
            if not left[hash(term.id)]:
                yield waiting.pop(term.id)
        yield from waiting.values()

    def _discards(self, type: str) -> bool:
        return bool(type and _DISCARDED.search(f"{type} {self.labels.get(type, '')}"))
