"""Pairs a linking task's mentions with each split's dictionary, and draws what it trains on."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.random import Generator

from keblm_ray.errors import InputError, without_secrets
from keblm_ray.linking.abbreviations import Abbreviations, Reading, Resolved, resolve
from keblm_ray.linking.dictionary import Dictionary, LabelledText
from keblm_ray.linking.ids import OMOP_NO_CONCEPT, concept_ids
from keblm_ray.linking.index import Index
from keblm_ray.linking.linker import split_mentions, unit_vectors, vectors_in_memory
from keblm_ray.linking.normalization import normalize_name
from keblm_ray.linking.settings import VERSION, LinkerSettings, Splitting
from keblm_ray.model.encoder import Encoder
from keblm_ray.sources.base import Source
from keblm_ray.sources.tables import drop_duplicates
from keblm_ray.store import fingerprint
from keblm_ray.tasks.base import TaskData
from keblm_ray.tasks.examples import Mention
from keblm_ray.tasks.formats.annotations import Document


@dataclass(frozen=True)
class MentionInText(Mention):
    """Holds a mention of a document, with the abbreviations that it defines expanded."""

    readings: tuple[Reading, ...]
    """Each part has one. The split's dictionary decides whether its guess is taken."""


def mentions_in(
    document: Document, types: Collection[str] | None, *, expands: bool, splits: bool
) -> Iterator[Mention]:
    """Yields the mentions of these types as `annotate` reads them. `splits` takes given parts."""
    places = [annotation.span[:2] for annotation in document.annotations]
    abbreviations = Abbreviations(document.text, places) if expands else Abbreviations("")
    wanted = {type.casefold() for type in types or ()}
    for annotation in document.annotations:
        start, end, type = annotation.span
        if not wanted or type.casefold() in wanted:
            texts = (splits and annotation.parts) or [annotation.text_in(document.text)]
            readings = tuple(abbreviations.read(text, start) for text in texts)
            id, parts = f"{document.id}:{start}-{end}", tuple(text for text, _ in readings)
            concepts, cell = annotation.concepts, annotation.id_cell
            yield MentionInText(id, document.id, parts, concepts, readings, id_cell=cell)


@dataclass(frozen=True)
class Query(Mention):
    """Holds a mention as its split's dictionary sees it, with the `parts` that the linker makes."""

    text: str
    """`keblm link` would be given this text."""
    right_ids: frozenset[str]
    """These are its ids, and those of the concepts that have one of them as an alternative id."""
    is_unseen: bool
    """A mention is unseen if it is no name in the dictionary, and no earlier mention equals it."""
    is_guess: bool = False
    """If true, it rests on a short form whose letters do not fit, and is never accepted."""

    def is_right(self, concept_id: str) -> bool:
        return not self.right_ids.isdisjoint(concept_ids(concept_id))

    def labelled_parts(self) -> list[LabelledText]:
        """Pairs each part with its ids. A composite with an id for each part has them in order."""
        if len(self.parts) == len(self.concepts):
            pairs = zip(self.parts, self.concepts, strict=True)
            return [LabelledText(text, (id,)) for text, id in pairs]
        return [LabelledText(text, self.concepts) for text in self.parts]


@dataclass
class LinkingData(TaskData[Query]):
    """Holds the queries of each split, with the dictionary that they are searched in."""

    adds_mentions: bool = False
    splitting: Splitting = "bars"
    dictionaries: dict[str, Dictionary] = field(default_factory=dict)
    queries: dict[str, list[Query]] = field(default_factory=dict)
    """Unlike `splits`, these include the mentions that have no concept."""

    def add_split(
        self, split: str, mentions: list[Mention], source: Source, given: Dictionary
    ) -> None:
        """Adds the next split. They must come in the order train, dev, test."""
        mentions = _without_omop_zero(mentions, given)
        if not any(given.concepts_with(mention.concepts) for mention in mentions):
            problem = f"{split}: none of its concept ids is in {without_secrets(source.path)}."
            is_only_scored = split == "test" and not self.splits
            if not (is_only_scored and any(mention.concepts for mention in mentions)):
                raise InputError(problem)
            self.notes.append(problem)
        earlier = chain(*self.queries.values()) if self.adds_mentions else ()
        added = [part for query in earlier for part in query.labelled_parts()]
        dictionary = given.plus(added) if added else given
        self.queries[split] = queries = list(_queries(mentions, dictionary, self.splitting))
        self.splits[split] = kept = [query for query in queries if query.concepts]
        self.dictionaries[split], self.sources[split] = dictionary, source

        note = f"{split}: {len(kept):,} mentions, against {self.describe_dictionary(split)}"
        if absent := sum(not dictionary.concepts_with(query.concepts) for query in kept):
            note += f". The concepts of {absent:,} are not among them"
        if others := len(queries) - len(kept):
            note += f". {others:,} more have no concept, and count only where they are accepted"
        self.notes.append(f"{note}.")

    def held_out_names(self) -> set[str]:
        return {normalize_name(part) for s in self.scored for part in self._unknown_parts(s)}

    def with_known_names(self, names: set[str]) -> Self:
        splits = dict(self.splits)
        for split in self.scored:
            new = {part for part in self._unknown_parts(split) if normalize_name(part) not in names}
            splits[split] = [
                replace(query, is_unseen=query.is_unseen and not new.isdisjoint(query.parts))
                for query in splits[split]
            ]
        return replace(self, splits=splits)

    def describe_dictionary(self, split: str) -> str:
        dictionary, file = self.dictionaries[split], self.sources[split].public_path
        names = f"the {len(dictionary.names) - dictionary.added:,} names of {file}"
        added = f" and {dictionary.added:,} mentions of earlier splits"
        return names + added if dictionary.added else names

    def content(self, split: str) -> object:
        queries = [(q.id, q.document, q.text, q.concepts) for q in self.queries[split]]
        return [queries, self.splitting, self.dictionaries[split].fingerprint]

    def final_fingerprint(self) -> str:
        """The final predictions also depend on spelling, and on the linker's version."""
        content = []
        for split in self.scored:
            queries = [(q.text, q.concepts, q.is_guess) for q in self.queries[split]]
            content.append([queries, self.dictionaries[split].fingerprint])
        return fingerprint(VERSION, self.splitting, content)

    def _unknown_parts(self, split: str) -> set[str]:
        """Returns the parts of the split's mentions that are no name in its dictionary."""
        dictionary = self.dictionaries[split]
        parts = {part for query in self.splits[split] for part in query.parts}
        names = dictionary.rows_with(map(dictionary.normalize, parts))
        return {part for part in parts if dictionary.normalize(part) not in names}


class TrainingMention(NamedTuple):
    text: str
    positives: list[int]
    """Its concept's names have these indices in the `TrainingSet`."""


class TrainingSet:
    """Holds the mentions that a linker is fine-tuned on, and the names that they are compared with.

    Each distinct mention is here once, so that rare ones count as much as common ones.
    """

    def __init__(self, data: LinkingData) -> None:
        dictionary = data.dictionaries["train"]
        rows = drop_duplicates(dictionary.names, ["text", "concept"])
        self.names, self.concepts = rows["text"].to_pylist(), rows["concept"].to_pylist()
        places = defaultdict(list)
        for place, concept in enumerate(self.concepts):
            places[concept].append(place)
        labelled = (part for query in data.splits["train"] for part in query.labelled_parts())
        self.mentions = []
        for text, ids in dict.fromkeys((dictionary.normalize(text), ids) for text, ids in labelled):
            if right := sorted(at for row in dictionary.concepts_with(ids) for at in places[row]):
                self.mentions.append(TrainingMention(text, right))

    def __len__(self) -> int:
        return len(self.mentions)

    def hard_negatives(
        self, encoder: Encoder, settings: LinkerSettings, count: int
    ) -> list[list[int]]:
        """Returns each mention's nearest names of other concepts, by cosine alone."""
        embed = partial(vectors_in_memory, encoder, settings)
        index = Index(pa.array(self.names), np.arange(len(self.names)), embed, ngram_weight=0)
        texts = [mention.text for mention in self.mentions]
        depth = count + max(len(mention.positives) for mention in self.mentions)
        found = index.search(texts, unit_vectors(encoder, settings, texts), depth)
        negatives = []
        for mention, hits in zip(self.mentions, found, strict=True):
            # A name that two concepts share cannot be pushed away from either.
            right = {mention.text, *(self.names[place] for place in mention.positives)}
            negatives.append([hit.row for hit in hits if self.names[hit.row] not in right][:count])
        return negatives

    def draw(
        self, group: Sequence[tuple[TrainingMention, list[int]]], positives: int, rng: Generator
    ) -> dict[str, int]:
        """Returns the concept of each text in a batch of mentions and their hard negatives."""
        concept_of: dict[str, int] = {}
        for mention, negatives in group:
            drawn = rng.permutation(mention.positives)[:positives]
            for text in (mention.text, *(self.names[place] for place in drawn)):
                concept_of[text] = self.concepts[mention.positives[0]]
            for place in negatives:
                concept_of.setdefault(self.names[place], self.concepts[place])
        return concept_of


def _without_omop_zero(mentions: list[Mention], dictionary: Dictionary) -> list[Mention]:
    """Reads the id 0 as no concept, unless the dictionary has a real concept of that id."""
    zero, name = OMOP_NO_CONCEPT
    known = dictionary.concepts_at(dictionary.concepts_with([zero]))
    if any(concept.label.casefold() != name.casefold() for concept in known):
        return mentions
    return [
        replace(mention, concepts=tuple(id for id in mention.concepts if id != zero))
        if zero in mention.concepts
        else mention
        for mention in mentions
    ]


def _texts(mentions: list[Mention], dictionary: Dictionary) -> Iterator[Resolved]:
    """Yields what `keblm link` would be given for each mention, with bars between its parts."""
    readings = [
        mention.readings if isinstance(mention, MentionInText) else [*map(Reading, mention.parts)]
        for mention in mentions
    ]
    resolved = iter(resolve(list(chain(*readings)), dictionary))
    for count in map(len, readings):
        parts = list(islice(resolved, count))
        yield Resolved("|".join(part.text for part in parts), any(part.is_guess for part in parts))


def _queries(
    mentions: list[Mention], dictionary: Dictionary, splitting: Splitting
) -> Iterator[Query]:
    resolved = list(_texts(mentions, dictionary))
    texts = [text for text, _ in resolved]
    split = split_mentions(texts, dictionary, splitting)
    names = dictionary.rows_with({dictionary.normalize(part) for parts in split for part in parts})
    cells, met = dictionary.concepts["concept_id"], set()
    for mention, (text, is_guess), parts in zip(mentions, resolved, split, strict=True):
        renamed = (cells[row].as_py() for row in dictionary.concepts_once_called(mention.concepts))
        right_ids = frozenset(mention.concepts).union(*map(concept_ids, renamed))
        normal = tuple(map(dictionary.normalize, parts))
        is_unseen = (normal, right_ids) not in met and any(part not in names for part in normal)
        met.add((normal, right_ids))
        fields = mention.id, mention.document, parts, mention.concepts, text, right_ids
        yield Query(*fields, is_unseen, is_guess, id_cell=mention.id_cell)
