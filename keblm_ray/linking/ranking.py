"""From the search's hits to one order of concepts, which rounding and chance do not decide."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from keblm_ray.linking.candidate import Candidate
from keblm_ray.linking.dictionary import Concept, Dictionary, Name
from keblm_ray.linking.index import Hit
from keblm_ray.linking.mentions import signs

TIE = 2e-6
"""Scores that differ by less are equal, since a vector's last bits depend on its batch."""


@dataclass(frozen=True)
class Match:
    """A concept's nearest name, with all that ranks it."""

    row: int
    name: Name
    concept: Concept
    cosine: float
    rank_score: float
    is_equal: bool
    """Whether the name and the mention are one text, once they are normalised."""
    has_same_signs: bool
    refusals: int
    """How many labelled mentions with the mention's text had no concept at all."""
    ties: int = 0

    @property
    def merit(self) -> tuple[bool, float, bool, int]:
        return self.is_equal, self.rank_score, self.has_same_signs, self.name.uses

    def candidate(self) -> Candidate:
        return Candidate(
            concept_id=self.concept.concept_id,
            name=self.name.name,
            score=self.cosine,
            label=self.concept.label,
            rank_score=self.rank_score,
            ties=self.ties,
            alt_ids=tuple(self.concept.alt_ids),
        )


class Ranking:
    """`hits` are by normalised text. The dictionary is read once, for all of them."""

    def __init__(
        self, dictionary: Dictionary, hits: Mapping[str, list[Hit]], hidden: Collection[int]
    ) -> None:
        self.dictionary, self.hits = dictionary, hits
        near = dictionary.names_at(list({hit.row for own in hits.values() for hit in own}))
        found = dictionary.rows_with({*hits, *(name.text for name in near)})
        rows = [row for own in found.values() for row in own if row not in hidden]
        names = dictionary.names_at(rows)
        concepts = dictionary.concepts_at([name.concept for name in names])
        self.names = dict(zip(rows, names, strict=True))
        self.concepts = dict(zip(rows, concepts, strict=True))
        self.signs = {row: signs(name.name) for row, name in self.names.items()}
        self.rows_with = defaultdict(list)
        for row, name in self.names.items():
            self.rows_with[name.text].append(row)

    def of(self, mention: str) -> list[Match]:
        """One match for each concept. Of equal ones, the mention's own spelling is first."""
        matches, words = list(self._matches(mention)), mention.lower().split()
        matches.sort(key=lambda match: (match.name.name.lower().split() != words, match.row))
        matches.sort(key=lambda match: match.merit, reverse=True)
        best: dict[int, Match] = {}
        for match in matches:
            best.setdefault(match.name.concept, match)
        equals = Counter(match.merit for match in best.values())
        return [replace(match, ties=equals[match.merit] - 1) for match in best.values()]

    def _matches(self, mention: str) -> Iterator[Match]:
        """The search cannot tell "HER2+" from "HER2-", nor two names apart that differ only in
        unknown characters or past the cut. So equal names are added to its hits, and so are the
        names that differ from a hit's only in having the mention's signs."""
        text, own_signs = self.dictionary.normalize(mention), signs(mention)
        refusals = self.dictionary.refusals.get(text, 0)
        equal = [Hit(row, 1.0, 1.0) for row in self.rows_with[text]]
        near = [hit for hit in self.hits[text] if self.names[hit.row].text != text]
        for found, cosine, score in _levelled(equal + near):
            rows = [found]
            if self.signs[found] != own_signs:
                twins = self.rows_with[self.names[found].text]
                rows += [row for row in twins if self.signs[row] == own_signs]
            for row in rows:
                name, has_same_signs = self.names[row], self.signs[row] == own_signs
                scores = min(cosine, 1.0), score, name.text == text, has_same_signs
                yield Match(row, name, self.concepts[row], *scores, refusals)


def _levelled(hits: Iterable[Hit]) -> Iterator[Hit]:
    """Those that tie with an earlier one get its very score."""
    level = 1.0
    for hit in hits:
        if level - hit.rank_score >= TIE:
            level = hit.rank_score
        yield hit._replace(rank_score=level)
