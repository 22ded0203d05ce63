"""Defines what an ontology says, in whichever form it is written."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from keblm_ray.sources.pieces import Notes

ENTRIES_IN_A_NOTE = 1000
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


def note_entries(entries: Iterator[Entry], notes: Notes) -> None:
    """Notes the entries by their kind, for `Survey`. That is quicker than parsing them twice."""
    while batch := list(islice(entries, ENTRIES_IN_A_NOTE)):
        by_kind = defaultdict[str, list[object]](list)
        for entry in batch:
            if isinstance(entry, Term):
                by_kind["Term"].append(list(vars(entry).values()))
                by_kind["ids"].append((entry.id, entry.is_obsolete))
            else:
                by_kind[type(entry).__name__].append(entry)
        for kind, values in by_kind.items():
            notes.add_values(kind, values)


class Survey:
    """Looks over all noted entries first, since a term may refer to what the file says later.

    It keeps eight bytes of an ordinary term, and then unpacks a few terms at a time.
    """

    def __init__(self, notes: Notes) -> None:
        self._notes, self.obsolete, ids = notes, set[str](), array("q")
        for id, is_obsolete in notes.values("ids"):
            ids.append(hash(id))
            if is_obsolete:
                self.obsolete.add(id)
        self.labels: dict[str, str] = {}
        for id, name in notes.values("Label"):
            self.labels.setdefault(id, name)
        self.restrictions = {id: Link(*link) for id, link in notes.values("Restriction")}
        self._discards = cache(self._is_discarding)
        typed = notes.values("TypedSynonym")
        self._discarded = {hash((id, text)) for id, text, type in typed if self._discards(type)}
        distinct, counts = np.unique(ids, return_counts=True)
        repeated = zip(distinct[counts > 1].tolist(), counts[counts > 1].tolist(), strict=True)
        self._repeated = Counter(dict(repeated))

    def terms(self) -> Iterator[Term]:
        """Yields a term for each place where the file speaks of one."""
        for values in self._notes.values("Term"):
            term = Term(*values)
            term.synonyms = list(map(Synonym._make, term.synonyms))
            term.links = list(map(Link._make, term.links))
            yield term

    def is_discarded(self, term: Term, synonym: Synonym) -> bool:
        return self._discards(synonym.type) or hash((term.id, synonym.text)) in self._discarded

    def whole_terms(self) -> Iterator[Term]:
        """Yields each term once. One that is described in several places waits for the last."""
        waiting, left = dict[str, Term](), self._repeated.copy()
        for term in self.terms():
            if hash(term.id) not in left:
                yield term
                continue
            if waiting.setdefault(term.id, term) is not term:
                waiting[term.id].merge(term)
            left[hash(term.id)] -= 1
            if not left[hash(term.id)]:
                yield waiting.pop(term.id)
        yield from waiting.values()

    def _is_discarding(self, type: str) -> bool:
        return bool(type and _DISCARDED.search(f"{type} {self.labels.get(type, '')}"))
