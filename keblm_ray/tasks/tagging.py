"""Tagging: typed spans of text, as a BIO tag on the first token of each word."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Literal

import numpy as np
from pydantic import Field, PositiveFloat

from keblm_ray.config.training import Count, Length
from keblm_ray.errors import InputError
from keblm_ray.model.batch import Batch
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.tasks.base import Task, f1, spellings
from keblm_ray.tasks.examples import Passage, TypedSpan
from keblm_ray.tasks.formats import DOCUMENTS, conll, i2b2
from keblm_ray.tasks.formats.documents import Document
from keblm_ray.tasks.formats.splits import SplitFiles
from keblm_ray.tasks.labelled import Answer, Corpus, Floats
from keblm_ray.tasks.spans import OUTSIDE, Tag, spans_of, tags_of
from keblm_ray.tasks.windows import Window, batch_of, windows_of


class Tagging(Task[Passage]):
    metrics = ("f1",)
    data_keys = Task.data_keys | {"types", "as_type", "columns"}
    value_before_added = Task.value_before_added | {"columns": {}}
    answer_keys = Task.answer_keys | {"span_correction", "types", "as_type"}
    tiny_lr = 3e-4

    task: Literal["tagging"] = "tagging"
    format: Literal["bioc", "brat", "conll", "i2b2-2010", "i2b2-2012", "pubtator"]
    columns: dict[conll.Column, Count] = Field({})
    """Their positions in CoNLL, from 1. By default the word is first, and the tag last."""
    types: list[str] | None = Field(None, min_length=1)
    """Keep only spans of these types."""
    as_type: str | None = None
    """Give all spans this one type."""
    span_correction: bool = False
    """A predicted I that continues no span begins one. Otherwise it is dropped."""
    epochs: PositiveFloat = 5
    batch_size: Count = 32
    max_length: Length = 150

    def read(self, labels: list[str] | None = None) -> Corpus[Passage]:
        corpus = self._read_splits()
        if labels is None:
            own = (span.type for passage in corpus.splits["train"] for span in passage.spans)
            if not (labels := sorted(spellings(own).values())):
                which = " of these types" if self.types else ""
                raise InputError(f"train: it has no spans{which}.")
        corpus.labels, known = labels, spellings(labels)
        for name, passages in corpus.splits.items():
            passages[:] = [_respelt(passage, known) for passage in passages]
            spans = sum(len(passage.spans) for passage in passages)
            if lost := sum(_unreachable(passage, labels) for passage in passages):
                corpus.notes.append(
                    f"{name}: {lost:,} of {spans:,} spans overlap another, end within a word or "
                    "have a type that does not train. They count as missed."
                )
        return corpus

    def head_rows(self, labels: Sequence[str]) -> list[str]:
        return [f"{tag.place}-{tag.type}" if tag.type else tag.place for tag in _tags(labels)]

    def training_examples(self, corpus: Corpus[Passage], tokenizer: Tokenizer) -> list[Window]:
        return self._windows(corpus.splits["train"], corpus.labels, tokenizer)

    def batch(self, examples: Sequence[Window], tokenizer: Tokenizer) -> Batch:
        return batch_of(examples, tokenizer)

    def predict(
        self, encoder: Encoder, corpus: Corpus[Passage], split: str
    ) -> list[list[TypedSpan]]:
        return self.spans_in(corpus.splits[split], encoder, corpus.labels)

    def spans_in(
        self, passages: list[Passage], encoder: Encoder, types: list[str]
    ) -> list[list[TypedSpan]]:
        windows = self._windows(passages, types, encoder.tokenizer)
        if not windows:
            return [[] for _ in passages]
        best = encoder.logits(batch_of(windows, encoder.tokenizer)).argmax(1).tolist()
        tags = map(_tags(types).__getitem__, best)
        return [
            spans_of(list(islice(tags, len(each.words))), each.words, self.span_correction)
            for each in passages
        ]

    def gold(self, example: Passage) -> Answer:
        return example.spans

    def count(self, example: Passage, answer: Answer, labels: Sequence[str]) -> list[int]:
        hits = set(example.spans).intersection(map(tuple, answer))
        return [len(hits), len(example.spans), len(answer)]

    def measure(self, totals: Floats) -> dict[str, Floats]:
        return {"f1": f1(*np.moveaxis(totals, -1, 0))}

    def _examples(self, split: str, files: SplitFiles) -> Iterator[Passage]:
        wanted = spellings(self.types or ())
        for passage in self._passages(files):
            kept = (s for s in passage.spans if not wanted or s.type.casefold() in wanted)
            spans = {span._replace(type=self.as_type or span.type) for span in kept}
            if passage.words:
                yield replace(passage, spans=tuple(sorted(spans)))

    def _passages(self, files: SplitFiles) -> Iterable[Passage]:
        if self.format == "conll":
            return conll.read_sentences(files, self.columns)
        if self.format in DOCUMENTS:
            return (_passage(each, files) for each in DOCUMENTS[self.format](files))
        return i2b2.read_2010(files) if self.format == "i2b2-2010" else i2b2.read_2012(files)

    def _windows(
        self, passages: list[Passage], types: list[str], tokenizer: Tokenizer
    ) -> list[Window]:
        index, windows = {tag: place for place, tag in enumerate(_tags(types))}, []
        for passage in passages:
            labels = [index.get(tag, 0) for tag in tags_of(passage.spans, passage.words)]
            windows += list(windows_of(passage, labels, tokenizer, self.max_length))
        return windows


def _passage(document: Document, files: SplitFiles) -> Passage:
    spans = [each.span for each in document.annotations if not each.is_interrupted(document.text)]
    reason = "mention that other words interrupt, which tags cannot mark"
    files.tally.drop(reason, len(document.annotations) - len(spans))
    return Passage.of_text(document.id, document.id, document.text, spans)


def _tags(types: Sequence[str]) -> list[Tag]:
    """In the order of the head's rows."""
    return [OUTSIDE, *(Tag(place, type) for type in types for place in "BI")]


def _respelt(passage: Passage, known: dict[str, str]) -> Passage:
    spans = {s._replace(type=known.get(s.type.casefold(), s.type)) for s in passage.spans}
    return replace(passage, spans=tuple(sorted(spans)))


def _unreachable(passage: Passage, types: Sequence[str]) -> int:
    best = spans_of(tags_of(passage.spans, passage.words), passage.words, correct=False)
    return len(set(passage.spans) - {span for span in best if span.type in types})
