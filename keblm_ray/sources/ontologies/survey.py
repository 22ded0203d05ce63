"""A first reading of an ontology, for what a term may refer to before the file has said it.

It keeps eight bytes of an ordinary term, so that the second reading can take one at a time.
"""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from keblm_ray.sources.ontologies.terms import (
    Entry,
    Label,
    Link,
    Restriction,
    Synonym,
    Term,
    TypedSynonym,
)

_DISCARDED = re.compile(r"obsolete|discard|deprecat|(\b|_)exclude", re.IGNORECASE)


class Survey:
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
        self._discarded = {x for type, own in typed.items() if self._discards(type) for x in own}
        distinct, counts = np.unique(ids, return_counts=True)
        repeated = zip(distinct[counts > 1].tolist(), counts[counts > 1].tolist(), strict=True)
        self._repeated = Counter(dict(repeated))

    def is_discarded(self, term: Term, synonym: Synonym) -> bool:
        return self._discards(synonym.type) or hash((term.id, synonym.text)) in self._discarded

    def whole_terms(self, entries: Iterable[Entry]) -> Iterator[Term]:
        """One that is described in several places waits for the last."""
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
