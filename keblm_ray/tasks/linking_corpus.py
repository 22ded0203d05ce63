"""A linking task's mentions, each split with the dictionary that it is searched in."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

from keblm_ray.errors import InputError
from keblm_ray.linking.dictionary import Dictionary, LabelledText
from keblm_ray.linking.ids import concept_ids
from keblm_ray.linking.linker import VERSION, Splitting, split_mentions
from keblm_ray.linking.mentions import plain
from keblm_ray.sources.base import Source
from keblm_ray.sources.ctd import Ctd
from keblm_ray.store import fingerprint
from keblm_ray.tasks.examples import Mention
from keblm_ray.tasks.labelled import SCORED, Corpus
from keblm_ray.tasks.linking_identity import Row, identity


@dataclass(frozen=True)
class Query(Mention):
    """A mention as its split's dictionary sees it. Its `parts` are those that the linker makes."""

    text: str
    """What `keblm link` would be given."""
    right_ids: frozenset[str]
    """Its own, and those of the concepts that have one of them as an alternative id."""
    is_unseen: bool
    """Whether it is no name in the dictionary, and the first mention of its kind."""

    def is_right(self, concept_id: str) -> bool:
        return not self.right_ids.isdisjoint(concept_ids(concept_id))

    def labelled_parts(self) -> list[LabelledText]:
        """A composite with an id for each part has them in order."""
        if len(self.parts) == len(self.concepts):
            pairs = zip(self.parts, self.concepts, strict=True)
            return [LabelledText(text, (id,)) for text, id in pairs]
        return [LabelledText(text, self.concepts) for text in self.parts]


@dataclass
class Mentions(Corpus[Query]):
    adds_mentions: bool = False
    splitting: Splitting = "bars"
    dictionaries: dict[str, Dictionary] = field(default_factory=dict)
    queries: dict[str, list[Query]] = field(default_factory=dict)
    """Those of `splits`, and those without a concept."""

    def add_split(
        self, split: str, mentions: list[Mention], source: Source, given: Dictionary
    ) -> None:
        """In the order train, dev, test."""
        if not any(given.concepts_with(each.concepts) for each in mentions):
            problem = f"{split}: none of its concept ids is in {source.path}."
            is_only_scored = split == "test" and not self.splits
            if not (is_only_scored and any(each.concepts for each in mentions)):
                raise InputError(problem)
            self.notes.append(problem)
        earlier = [part for each in self._earlier(split) for part in each.labelled_parts()]
        dictionary = given.plus(earlier) if earlier else given
        self.queries[split] = queries = list(_queries(mentions, dictionary, self.splitting))
        self.splits[split] = kept = [each for each in queries if each.concepts]
        self.dictionaries[split], self.sources[split] = dictionary, source

        note = f"{split}: {len(kept):,} mentions, against {self.describe_dictionary(split)}"
        if absent := sum(not dictionary.concepts_with(each.concepts) for each in kept):
            note += f". The concepts of {absent:,} are not among them"
        if others := len(queries) - len(kept):
            note += f". {others:,} more have no concept, and count only where they are accepted"
        self.notes.append(f"{note}.")

    def without_concept(self, split: str) -> list[Query]:
        """They have no place in `top1`. But to accept one of them is an error."""
        return [each for each in self.queries[split] if not each.concepts]

    def held_out_names(self) -> set[str]:
        scored = (split for split in SCORED if split in self.splits)
        return {plain(part) for split in scored for part in self._lacking(split)}

    def knowing(self, names: set[str]) -> Self:
        """For a model that has met these names. A mention with no other part is not unseen."""
        splits = dict(self.splits)
        for split in (split for split in SCORED if split in splits):
            new = {part for part in self._lacking(split) if plain(part) not in names}
            splits[split] = [
                replace(each, is_unseen=each.is_unseen and not new.isdisjoint(each.parts))
                for each in splits[split]
            ]
        return replace(self, splits=splits)

    def describe_dictionary(self, split: str) -> str:
        dictionary, file = self.dictionaries[split], self.sources[split].public_path
        names = f"the {len(dictionary.names) - dictionary.added:,} names of {file}"
        added = f" and {dictionary.added:,} mentions of earlier splits"
        return names + added if dictionary.added else names

    def content(self, split: str) -> object:
        own, earlier = (list(map(_as_read, x)) for x in (self.queries[split], self._earlier(split)))
        return identity(
            own, earlier, self.dictionaries[split], isinstance(self.sources[split], Ctd)
        )

    def final_fingerprint(self) -> str:
        """The final answers also depend on spelling, and on how this release links."""
        content = [
            [
                [(each.text, each.concepts) for each in self.queries[s]],
                self.dictionaries[s].fingerprint,
            ]
            for s in SCORED
            if s in self.splits
        ]
        return fingerprint(VERSION, self.splitting, content)

    def _lacking(self, split: str) -> set[str]:
        """The parts of its mentions that are no name in its dictionary."""
        dictionary = self.dictionaries[split]
        parts = {part for each in self.splits[split] for part in each.parts}
        names = dictionary.rows_with(map(dictionary.normalize, parts))
        return {part for part in parts if dictionary.normalize(part) not in names}

    def _earlier(self, split: str) -> list[Query]:
        """The mentions that the split's dictionary gains."""
        names = [*self.queries, split]
        earlier = names[: names.index(split)] if self.adds_mentions else []
        return [each for name in earlier for each in self.queries[name]]


def _as_read(query: Query) -> Row:
    parts = query.text.split("|") if "|" in query.text else query.parts
    return query.id, query.document, parts, query.id_cell


def _queries(
    mentions: list[Mention], dictionary: Dictionary, splitting: Splitting
) -> Iterator[Query]:
    texts = ["|".join(each.parts) for each in mentions]
    parts = split_mentions(texts, dictionary, splitting)
    names = dictionary.rows_with({dictionary.normalize(part) for own in parts for part in own})
    cells, met = dictionary.concepts["concept_id"], set()
    for mention, text, own in zip(mentions, texts, parts, strict=True):
        gold = mention.concepts
        renamed = (cells[row].as_py() for row in dictionary.concepts_once_called(gold))
        right_ids = frozenset(gold).union(*map(concept_ids, renamed))
        plain = tuple(map(dictionary.normalize, own))
        is_unseen = (plain, right_ids) not in met and any(each not in names for each in plain)
        met.add((plain, right_ids))
        fields = vars(replace(mention, parts=own))
        yield Query(**fields, text=text, right_ids=right_ids, is_unseen=is_unseen)
