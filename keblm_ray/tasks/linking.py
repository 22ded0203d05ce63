"""Linking: finding each mention's concept in a dictionary, with the linker that `link` uses."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.random import Generator
from pydantic import Field, NonNegativeFloat, model_validator
from torch import Tensor, nn

from keblm_ray.config.training import Count, Length, Precision, Share, Whole
from keblm_ray.errors import InputError
from keblm_ray.linking import calibrating
from keblm_ray.linking.candidate import ACCEPT_AT
from keblm_ray.linking.confidence import Calibration
from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.linking.evidence import Evidence, coverage
from keblm_ray.linking.linker import NGRAM_WEIGHT, Linker, Method, Part
from keblm_ray.linking.mentions import expand, find_abbreviations
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.batch import Batch
from keblm_ray.model.device import to_device
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.saved import SavedModel
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.synonyms import MultiSimilarity
from keblm_ray.reading.keys import Column, TableKeys
from keblm_ray.sources.base import Source
from keblm_ray.sources.dictionaries import NameSource
from keblm_ray.sources.umls_names import UmlsNames
from keblm_ray.tasks.base import FinalAnswers, Task
from keblm_ray.tasks.examples import Mention
from keblm_ray.tasks.formats import DOCUMENTS, biosyn, table
from keblm_ray.tasks.formats.documents import Document
from keblm_ray.tasks.formats.splits import SplitFiles
from keblm_ray.tasks.labelled import SCORED, Answer, Corpus, Floats, Split
from keblm_ray.tasks.linking_batches import TrainingSet
from keblm_ray.tasks.linking_corpus import Mentions, Query

TOP = 5


class Queries(Split):
    dictionary: NameSource | None = None


class Linking(MultiSimilarity, TableKeys, Task[Any]):
    metrics = ("top1", "top5", "unseen_top1")
    data_keys = Task.data_keys | {
        *("dictionary", "add_mentions", "columns", "types", *TableKeys.model_fields),
        *("strip_punctuation", "expand_abbreviations", "split_composites"),
    }
    answer_keys = Task.answer_keys | {"pooling", "strip_punctuation", "ngram_weight"}
    value_before_added = (
        Task.value_before_added | TableKeys.value_before_added | {"ngram_weight": 0}
    )
    tiny_lr = 5e-4

    task: Literal["linking"] = "linking"
    format: Literal["bioc", "biosyn", "brat", "pubtator", "cometa", "table"]
    train: Queries | None = None
    dev: Queries | None = None
    test: Queries | None = None
    dictionary: NameSource | None = None
    """For the splits without one of their own."""
    add_mentions: bool = False
    """Add the training mentions to dev's dictionary, and those and dev's to test's."""
    columns: dict[Literal["id", "doc_id", "mention", "concept_id"], Column] = Field({})
    """What the files call our columns, or their positions from 1."""
    types: list[str] | None = Field(None, min_length=1)
    """Keep only mentions of these types, in a format that has types."""
    strip_punctuation: bool = True
    expand_abbreviations: bool = True
    split_composites: bool = True

    pooling: Pooling | None = None
    """By default the model's own."""
    ngram_weight: Share = NGRAM_WEIGHT
    """The share of character trigram TF-IDF in the score that ranks concepts."""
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

    @property
    def answer_precision(self) -> Precision:
        """That of `keblm link`, which must give the same answers."""
        return "fp32"

    @property
    def method(self) -> Method:
        assert self.pooling is not None
        return Method(self.strip_punctuation, self.max_length, self.pooling, self.ngram_weight)

    def for_model(self, saved: SavedModel) -> Self:
        return self.model_copy(update={"pooling": self.pooling or saved.pooling})

    def read(self, labels: list[str] | None = None) -> Mentions:
        raw, splits_lists = self._read_splits(), self.format in DOCUMENTS and self.split_composites
        corpus = Mentions({}, [], raw.notes, self.add_mentions, "lists" if splits_lists else "bars")
        sources = {repr(source): source for source in map(self._source, raw.splits)}
        read = cache(lambda key: Dictionary.read([sources[key]], self.strip_punctuation))
        for split, mentions in raw.splits.items():
            source = self._source(split)
            try:
                dictionary = read(repr(source))
            except (InputError, OSError) as error:
                raise InputError(f"{split}.dictionary: {error}") from None
            corpus.add_split(split, mentions, source, dictionary)
        return corpus

    def head(self, width: int, labels: Sequence[str]) -> nn.Module:
        return nn.Identity()

    def training_examples(self, corpus: Corpus[Query], tokenizer: Tokenizer) -> TrainingSet:
        assert isinstance(corpus, Mentions)
        return TrainingSet.of(corpus)

    def epoch(
        self, number: int, examples: TrainingSet, corpus: Mentions, encoder: Encoder, rng: Generator
    ) -> Iterator[Batch]:
        wrong = [list[int]() for _ in examples.mentions]
        if self.negatives and number >= self.easy_epochs:
            wrong = examples.hard_negatives(encoder, self.method, self.negatives)
        return (
            examples.batch(group, self.positives, encoder.tokenizer, self.max_length, rng)
            for group in self._shuffled(list(zip(examples.mentions, wrong, strict=True)), rng)
        )

    def loss(self, encoder: Encoder, batch: Batch) -> Tensor:
        vectors = encoder.pooled(batch, self.method.pooling)
        labels = to_device(batch.labels[batch.offsets[:-1]], vectors.device)
        with torch.autocast(vectors.device.type, enabled=False):
            return self.multi_similarity(vectors, labels)

    def predict(self, encoder: Encoder | None, corpus: Mentions, split: str) -> list[Answer]:
        """For each part of each mention, its best candidates. Without an encoder, TF-IDF's."""
        linker = Linker(corpus.dictionaries[split], encoder, self.method)
        texts = [each.text for each in corpus.splits[split]]
        return list(map(_answer, linker.link(texts, TOP, corpus.splitting)))

    def final_answers(self, encoder: Encoder, corpus: Mentions) -> FinalAnswers:
        """Confidence is calibrated on dev, whose dictionary has none of dev's mentions."""
        calibration, answers, evidence = None, {}, {}
        for split in (each for each in SCORED if each in corpus.splits):
            scored = corpus.splits[split]
            queries = scored + corpus.without_concept(split)
            linker = Linker(corpus.dictionaries[split], encoder, self.method)
            found = linker.link([each.text for each in queries], TOP, corpus.splitting)
            right = list(map(_are_right, queries, found))
            if split == "dev":
                calibration = calibrating.on_dev(linker, found, right)
            calibration = calibration or calibrating.on_own_names(linker)
            threshold = calibration.threshold(ACCEPT_AT)
            answers[split] = [
                _judged(query, parts, linker.dictionary, calibration, threshold)
                for query, parts in zip(scored, found, strict=False)
            ]
            outcomes = zip(map(calibration.confidence, found), map(all, right), strict=True)
            evidence[split] = Evidence(
                mentions=len(scored),
                unseen_count=sum(each.is_unseen for each in scored),
                tfidf=self.score(corpus, split, self.predict(None, corpus, split)),
                coverage=coverage(calibration, list(outcomes)),
            )
        test, dev = answers.get("test", []), answers.get("dev")
        return FinalAnswers(answers=test, dev=dev, evidence=evidence, calibration=calibration)

    def gold(self, example: Query) -> Answer:
        return example.concepts

    def count(self, example: Query, answer: Answer, labels: Sequence[str]) -> list[int]:
        """A candidate is right if it has any of the mention's ids. Every part needs one."""
        right = [[example.is_right(x["concept_id"]) for x in part["candidates"]] for part in answer]
        top1, top5 = (all(any(part[:top]) for part in right) for top in (1, TOP))
        return [1, top1, top5, example.is_unseen, example.is_unseen and top1]

    def measure(self, totals: Floats) -> dict[str, Floats]:
        mentions, top1, top5, unseen, unseen_top1 = np.moveaxis(totals, -1, 0)
        shares = top1 / mentions, top5 / mentions, unseen_top1 / np.maximum(unseen, 1)
        return dict(zip(self.metrics, shares, strict=True))

    def score(
        self, corpus: Corpus[Query], split: str, answers: Sequence[Answer]
    ) -> dict[str, float]:
        scores = super().score(corpus, split, answers)
        if not any(each.is_unseen for each in corpus.splits[split]):
            del scores["unseen_top1"]
        return scores

    def _examples(self, split: str, files: SplitFiles) -> Iterable[Mention]:
        if self.format == "biosyn":
            return biosyn.read_queries(files)
        if self.format in DOCUMENTS:
            return (m for each in DOCUMENTS[self.format](files) for m in self._mentions_in(each))
        own = table.COMETA if self.format == "cometa" else {}
        return table.read_mentions(files, own | self.columns, self)

    def _mentions_in(self, document: Document) -> Iterator[Mention]:
        spans = (each.span for each in document.annotations)
        defined = find_abbreviations(document.text, spans) if self.expand_abbreviations else {}
        wanted = {type.casefold() for type in self.types or ()}
        for each in document.annotations:
            start, end, type = each.span
            if not wanted or type.casefold() in wanted:
                given = each.parts if self.split_composites else ()
                parts = tuple(expand(x, defined) for x in given or [each.text_in(document.text)])
                id = f"{document.id}:{start}-{end}"
                yield Mention(id, document.id, parts, each.concepts, id_cell=each.id_cell)

    def _source(self, split: str) -> Source:
        own = getattr(self, split) or self.train or self.test  # Dev may be taken from these.
        assert own is not None
        if not (source := own.dictionary or self.dictionary):
            raise InputError(f"{split}.dictionary: this key is required, or one for all splits.")
        if self.format == "cometa" and isinstance(source, UmlsNames):
            snomed = {"ids": "code", "vocabularies": ["SNOMEDCT_US"]}
            return source.model_copy(update=snomed | source.model_dump(exclude_unset=True))
        return source


def _are_right(query: Query, parts: list[Part]) -> list[bool]:
    return [bool(own) and query.is_right(own[0].concept.concept_id) for _, own in parts]


def _answer(parts: list[Part]) -> list[dict[str, object]]:
    return [
        {"text": text, "candidates": [asdict(match.candidate()) for match in matches]}
        for text, matches in parts
    ]


def _judged(
    query: Query, parts: list[Part], dictionary: Dictionary, calibration: Calibration, least: float
) -> Answer:
    """With all that a reader of the errors needs. `least` is the confidence that is accepted."""
    known = dictionary.concepts_at(dictionary.concepts_with(query.concepts))
    gold = ", ".join([f"{each.label} ({each.concept_id})" for each in known] or query.concepts)
    answer = _answer(parts)
    for part, own, is_right in zip(parts, answer, _are_right(query, parts), strict=True):
        confidence, decision = calibration.confidence([part]), calibration.decide([part], least)
        own |= {"confidence": confidence, "decision": decision, "is_right": is_right, "gold": gold}
    return answer
