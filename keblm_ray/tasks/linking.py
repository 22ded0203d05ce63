"""Linking: a mention's concept is that of the dictionary's nearest name."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.random import Generator
from pydantic import Field, NonNegativeFloat, model_validator
from torch import Tensor, nn

from keblm_ray.config.training import Count, Length, Whole
from keblm_ray.errors import InputError
from keblm_ray.linking.dictionary import Dictionary, concept_ids
from keblm_ray.linking.mentions import expand, find_abbreviations, normalize, split_composite
from keblm_ray.model.batch import Batch
from keblm_ray.model.device import to_device
from keblm_ray.model.encoder import Encoder, Pooling
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.synonyms import MultiSimilarity
from keblm_ray.sources.base import Source
from keblm_ray.sources.dictionaries import NameSource, UmlsNames
from keblm_ray.tasks.base import Answer, Corpus, Floats, Split, Task
from keblm_ray.tasks.examples import Mention
from keblm_ray.tasks.formats import biosyn, pubtator, table

TOP = 5


class Queries(Split):
    dictionary: NameSource | None = None


@dataclass
class Mentions(Corpus[Mention]):
    dictionaries: dict[str, Dictionary] = field(default_factory=dict)

    def content(self, split: str) -> object:
        dictionary = self.dictionaries[split]
        return super().content(split), dictionary.names, dictionary.concepts


class TrainingMention(NamedTuple):
    text: str
    right: list[int]
    """The rows of the training dictionary that have its concept."""


class Linking(MultiSimilarity, Task[Mention]):
    metrics = ("top1", "top5")
    data_keys = Task.data_keys | {
        *("dictionary", "add_mentions", "columns", "types"),
        *("strip_punctuation", "expand_abbreviations", "split_composites"),
    }
    answer_keys = Task.answer_keys | {"pooling", "strip_punctuation"}
    tiny_lr = 5e-4

    task: Literal["linking"] = "linking"
    format: Literal["biosyn", "pubtator", "cometa", "table"]
    train: Queries | None = None
    dev: Queries | None = None
    test: Queries | None = None
    dictionary: NameSource | None = None
    """For the splits without one of their own."""
    add_mentions: bool = False
    """Add the training mentions to dev's dictionary, and those and dev's to test's."""
    columns: dict[Literal["id", "doc_id", "mention", "concept_id"], str] = Field({})
    """What the files call our columns, where that differs."""
    types: list[str] | None = Field(None, min_length=1)
    """Keep only PubTator mentions of these types."""
    strip_punctuation: bool = True
    expand_abbreviations: bool = True
    split_composites: bool = True

    pooling: Pooling = "first"
    epochs: NonNegativeFloat = 4
    """0 scores the model as it is."""
    batch_size: Count = 64
    """Mentions, each with its positives and negatives."""
    max_length: Length = 25
    positives: Count = 2
    """Names of its concept that are drawn for each mention."""
    negatives: Whole = 0
    """The nearest names of other concepts, found again at the start of each epoch."""
    easy_epochs: Whole = 1
    """The first epochs, which have no such negatives."""

    @model_validator(mode="after")
    def _has_no_head(self) -> Self:
        if "head_lr" in self.model_fields_set:
            raise ValueError("head_lr: linking adds no layers, so it has only lr")
        return self

    def read(self, labels: list[str] | None = None) -> Mentions:
        raw = self._read_splits()
        corpus = Mentions({}, notes=raw.notes)
        earlier: list[tuple[str, str]] = []
        sources = {repr(source): source for source in map(self._source, raw.splits)}
        read = cache(lambda key: Dictionary.read(sources[key], self.strip_punctuation))
        for name, mentions in raw.splits.items():
            source = self._source(name)
            try:
                dictionary = read(repr(source))
            except (InputError, OSError) as error:
                raise InputError(f"{name}.dictionary: {error}") from None
            kept = [self._normalized(each, dictionary) for each in mentions if each.concepts]
            if not any(dictionary.rows_of(each.concepts) for each in kept):
                raise InputError(f"{name}: none of its concept ids is in {source.path}.")
            added = dictionary.plus(earlier) if earlier else dictionary
            corpus.splits[name], corpus.dictionaries[name] = kept, added
            corpus.notes.append(_describe(name, source, len(mentions), kept, dictionary, added))
            if self.add_mentions:
                earlier += [(text, "|".join(ids)) for each in kept for text, ids in _with_ids(each)]
        return corpus

    def head(self, width: int, labels: Sequence[str]) -> nn.Module:
        return nn.Identity()

    def training_examples(
        self, corpus: Corpus[Mention], tokenizer: Tokenizer
    ) -> list[TrainingMention]:
        """Each distinct mention once: a third of a corpus's, and the rare ones count as much."""
        assert isinstance(corpus, Mentions)
        parts = dict.fromkeys(part for each in corpus.splits["train"] for part in _with_ids(each))
        dictionary = corpus.dictionaries["train"]
        examples = (TrainingMention(text, dictionary.rows_of(ids)) for text, ids in parts)
        return [mention for mention in examples if mention.right]

    def epoch(
        self, number: int, examples: Sequence, corpus: Mentions, encoder: Encoder, rng: Generator
    ) -> Iterator[Batch]:
        dictionary, wrong = corpus.dictionaries["train"], [list[int]() for _ in examples]
        if self.negatives and number >= self.easy_epochs:
            wrong = self._hard_negatives(examples, dictionary, encoder)
        groups = self._shuffled(list(zip(examples, wrong, strict=True)), rng)
        return (self._batch(group, dictionary, encoder.tokenizer, rng) for group in groups)

    def loss(self, encoder: Encoder, batch: Batch) -> Tensor:
        vectors = encoder.pooled(batch, self.pooling)
        labels = to_device(batch.labels[batch.offsets[:-1]], vectors.device)
        with torch.autocast(vectors.device.type, enabled=False):
            return self.multi_similarity(vectors, labels)

    def predict(self, encoder: Encoder, corpus: Mentions, split: str) -> list[Answer]:
        """For each part of each mention, its best candidates."""
        mentions, dictionary = corpus.splits[split], corpus.dictionaries[split]
        texts = list(dict.fromkeys(part for mention in mentions for part in mention.parts))
        found = {}
        for text, best in zip(texts, self._search(texts, dictionary, encoder, TOP), strict=True):
            names, ids = dictionary.names, dictionary.concepts
            found[text] = [{"concept_id": ids[n], "name": names[n], "score": x} for n, x in best]
        return [[{"text": t, "candidates": found[t]} for t in each.parts] for each in mentions]

    def gold(self, example: Mention) -> Answer:
        return example.concepts

    def count(self, example: Mention, answer: Answer, labels: Sequence[str]) -> list[int]:
        """A candidate is right if it has any of the mention's ids. Every part needs one."""
        gold = set(example.concepts)
        right = [
            [not gold.isdisjoint(concept_ids(each["concept_id"])) for each in part["candidates"]]
            for part in answer
        ]
        return [1, *(all(any(part[:top]) for part in right) for top in (1, TOP))]

    def measure(self, totals: Floats) -> dict[str, Floats]:
        mentions, top1, top5 = np.moveaxis(totals, -1, 0)
        return {"top1": top1 / mentions, "top5": top5 / mentions}

    def _examples(self, split: str, path: str) -> Iterable[Mention]:
        if self.format == "biosyn":
            return biosyn.read_queries(path)
        if self.format == "pubtator":
            return (m for each in pubtator.read_abstracts(path) for m in self._mentions_in(each))
        own = table.COMETA if self.format == "cometa" else {}
        return table.read_mentions(path, own | self.columns)

    def _mentions_in(self, abstract: pubtator.Abstract) -> Iterator[Mention]:
        spans = (each.span for each in abstract.annotations)
        defined = find_abbreviations(abstract.text, spans) if self.expand_abbreviations else {}
        wanted = {type.casefold() for type in self.types or ()}
        for each in abstract.annotations:
            start, end, type = each.span
            if not wanted or type.casefold() in wanted:
                given = each.parts if self.split_composites else ()
                parts = tuple(expand(part, defined) for part in given or [abstract.text[start:end]])
                yield Mention(f"{abstract.pmid}:{start}-{end}", abstract.pmid, parts, each.concepts)

    def _normalized(self, mention: Mention, dictionary: Dictionary) -> Mention:
        """A name in the dictionary, such as "head and neck cancer", is no composite."""
        parts = mention.parts
        if self.format == "pubtator" and self.split_composites and len(parts) == 1:
            is_name = normalize(parts[0], self.strip_punctuation) in dictionary.rows_named
            parts = parts if is_name else split_composite(parts[0])
        return replace(mention, parts=tuple(normalize(p, self.strip_punctuation) for p in parts))

    def _source(self, split: str) -> Source:
        own = getattr(self, split) or self.train  # A dev split that was taken from train.
        assert own is not None
        if not (source := own.dictionary or self.dictionary):
            raise InputError(f"{split}.dictionary: this key is required, or one for all splits.")
        if self.format == "cometa" and isinstance(source, UmlsNames):
            snomed = {"ids": "code", "vocabularies": ["SNOMEDCT_US"]}
            return source.model_copy(update=snomed | source.model_dump(exclude_unset=True))
        return source

    def _search(
        self, texts: list[str], dictionary: Dictionary, encoder: Encoder, count: int
    ) -> list[list[tuple[int, float]]]:
        names = encoder.embed(list(dictionary.rows_named), self.pooling, self.max_length)
        return dictionary.search(encoder.embed(texts, self.pooling, self.max_length), names, count)

    def _hard_negatives(
        self, examples: Sequence[TrainingMention], dictionary: Dictionary, encoder: Encoder
    ) -> list[list[int]]:
        depth = self.negatives + max(len(mention.right) for mention in examples)
        found = self._search([mention.text for mention in examples], dictionary, encoder, depth)
        negatives = []
        for mention, best in zip(examples, found, strict=True):
            # A name that two concepts share cannot be pushed away from either.
            own = {mention.text, *(dictionary.names[row] for row in mention.right)}
            wrong = [row for row, _ in best if dictionary.names[row] not in own]
            negatives.append(wrong[: self.negatives])
        return negatives

    def _batch(
        self, group: Sequence, dictionary: Dictionary, tokenizer: Tokenizer, rng: Generator
    ) -> Batch:
        """From mentions, each with its hard negatives. A token's label is its text's concept."""
        concept_of: dict[str, str] = {}
        for mention, wrong in group:
            right = rng.permutation(mention.right)[: self.positives]
            for text in (mention.text, *(dictionary.names[row] for row in right)):
                concept_of[text] = dictionary.concepts[mention.right[0]]
            for row in wrong:
                concept_of.setdefault(dictionary.names[row], dictionary.concepts[row])
        batch = tokenizer(list(concept_of), self.max_length)
        _, labels = np.unique(list(concept_of.values()), return_inverse=True)
        return replace(batch, labels=np.repeat(labels, batch.lengths))


def _with_ids(mention: Mention) -> list[tuple[str, tuple[str, ...]]]:
    """Each part with its ids. A composite with an id for each part has them in order."""
    if len(mention.parts) == len(mention.concepts):
        return [(text, (id,)) for text, id in zip(mention.parts, mention.concepts, strict=True)]
    return [(text, mention.concepts) for text in mention.parts]


def _describe(
    name: str, source: Source, read: int, kept: list[Mention], given: Dictionary, used: Dictionary
) -> str:
    file = source.path.rpartition("/")[2]
    note = f"{name}: {len(kept):,} mentions, against the {len(given.names):,} names of {file}"
    if added := len(used.names) - len(given.names):
        note += f" and {added:,} mentions of earlier splits"
    if absent := sum(not used.rows_of(mention.concepts) for mention in kept):
        note += f". The concepts of {absent:,} are not among them"
    if read > len(kept):
        note += f". {read - len(kept):,} more have no concept, and are left out"
    return f"{note}."
