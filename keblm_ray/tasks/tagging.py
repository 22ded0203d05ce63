"""Recognizes named entities, as typed spans, by a BIO tag on the first token of each word."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field, JsonValue, PositiveFloat

from keblm_ray.config.training import Count, Length
from keblm_ray.errors import InputError
from keblm_ray.model.batch import Batch, Integers, offsets_of
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.tasks.base import Floats, Prediction, TaskData, TrainableTask, f1, spellings
from keblm_ray.tasks.examples import OUTSIDE, Passage, Tag, TypedSpan, spans_to_tags, tags_to_spans
from keblm_ray.tasks.formats import SplitFiles, passages
from keblm_ray.tasks.formats.documents import DOCUMENTS, Document

MARGIN = 1 / 8
"""This share of a window, at each inner edge, is only context for the words that it tags."""
Passages = TaskData[Passage]


class Window(NamedTuple):
    """A window is a stretch of a passage that fits the backbone. Exactly one tags each word."""

    ids: list[int]
    first_tokens: Integers
    """The words that this window tags begin at these positions in `ids`."""
    labels: Integers


class Tagging(TrainableTask[Passage]):
    """Predicts typed spans, which are scored by the F1 of exact matches."""

    metrics = ("f1",)
    data_keys = TrainableTask.data_keys | {"types", "as_type", "columns"}
    prediction_keys = TrainableTask.prediction_keys | {"span_correction", "types", "as_type"}
    tiny_lr = 3e-4

    task: Literal["tagging"] = "tagging"
    format: Literal["bioc", "brat", "conll", "i2b2-2010", "i2b2-2012", "pubtator"]
    columns: dict[passages.ConllColumn, Count] = Field({})
    """The positions of CoNLL's columns, from 1. By default the word is first, and the tag last."""
    types: list[str] | None = Field(None, min_length=1)
    """Keep only spans of these types."""
    as_type: str | None = None
    """Give all spans this one type."""
    span_correction: bool = False  # It costs about three points of F1 on NCBI-disease's dev.
    """A predicted I that continues no span begins one. Otherwise it is dropped."""
    epochs: PositiveFloat = 5
    batch_size: Count = 32
    max_length: Length = 150

    def read_examples(self, split: str, files: SplitFiles) -> Iterator[Passage]:
        wanted = spellings(self.types or ())
        for passage in self._parse(files):
            kept = (span for span in passage.spans if not wanted or span.type.casefold() in wanted)
            spans = {span._replace(type=self.as_type or span.type) for span in kept}
            if passage.words:
                yield replace(passage, spans=tuple(sorted(spans)))

    def read(self, labels: list[str] | None = None) -> Passages:
        data = super().read()
        if labels is None:
            found = (span.type for passage in data.splits["train"] for span in passage.spans)
            if not (labels := sorted(spellings(found).values())):
                which = " of these types" if self.types else ""
                raise InputError(f"train: it has no spans{which}.")
        data.labels, known = labels, spellings(labels)
        for name, examples in data.splits.items():
            examples[:] = [_respell_types(passage, known) for passage in examples]
            spans = sum(len(passage.spans) for passage in examples)
            if lost := sum(_count_unreachable(passage, labels) for passage in examples):
                data.notes.append(
                    f"{name}: {lost:,} of {spans:,} spans overlap another, end within a word or "
                    "have a type that does not train. They count as missed."
                )
        return data

    def head_rows(self, labels: Sequence[str]) -> list[str]:
        return [f"{tag.prefix}-{tag.type}" if tag.type else tag.prefix for tag in _tags(labels)]

    def training_examples(self, data: Passages, tokenizer: Tokenizer) -> list[Window]:
        return self._windows(data.splits["train"], data.labels, tokenizer)

    def batch(self, examples: Sequence[Window], tokenizer: Tokenizer) -> Batch:
        batch = tokenizer.frame([[window.ids] for window in examples])
        starts = batch.offsets[:-1] + 1  # Every supported encoder has one special token in front.
        rows = [at + window.first_tokens for at, window in zip(starts, examples, strict=True)]
        labels = [window.labels for window in examples]
        return replace(batch, rows=np.concatenate(rows), labels=np.concatenate(labels))

    def predict(self, encoder: Encoder, data: Passages, split: str) -> list[list[TypedSpan]]:
        return self.spans_in(data.splits[split], encoder, data.labels)

    def spans_in(
        self, examples: list[Passage], encoder: Encoder, types: list[str]
    ) -> list[list[TypedSpan]]:
        """Returns the spans that a model, whose head knows `types`, finds in each passage."""
        windows = self._windows(examples, types, encoder.tokenizer)
        if not windows:
            return [[] for _ in examples]
        best = encoder.logits(self.batch(windows, encoder.tokenizer)).argmax(1).tolist()
        tags = map(_tags(types).__getitem__, best)
        return [
            tags_to_spans(list(islice(tags, len(words))), words, self.span_correction)
            for words in (passage.words for passage in examples)
        ]

    def gold(self, example: Passage) -> tuple[TypedSpan, ...]:
        return example.spans

    def counts(self, data: Passages, split: str, predictions: Sequence[Prediction]) -> Floats:
        """Returns the numbers of hits, gold spans and predicted spans in each passage."""
        rows = []
        for passage, spans in zip(data.splits[split], predictions, strict=True):
            hits = set(passage.spans).intersection(map(tuple, spans))
            rows.append([len(hits), len(passage.spans), len(spans)])
        return np.array(rows, np.float64)

    def measure(self, totals: Floats) -> dict[str, Floats]:
        return {"f1": f1(*np.moveaxis(totals, -1, 0))}

    def ablations(self) -> dict[str, dict[str, JsonValue]]:
        name = "without-span-correction" if self.span_correction else "with-span-correction"
        return {name: {"span_correction": not self.span_correction}}

    def _parse(self, files: SplitFiles) -> Iterable[Passage]:
        if self.format == "conll":
            return passages.read_conll(files, self.columns)
        if self.format in DOCUMENTS:
            return (_as_passage(document, files) for document in DOCUMENTS[self.format](files))
        is_2010 = self.format == "i2b2-2010"
        return passages.read_i2b2_2010(files) if is_2010 else passages.read_i2b2_2012(files)

    def _windows(
        self, examples: list[Passage], types: list[str], tokenizer: Tokenizer
    ) -> list[Window]:
        index, windows = {tag: place for place, tag in enumerate(_tags(types))}, list[Window]()
        for passage in examples:
            labels = [index.get(tag, 0) for tag in spans_to_tags(passage.spans, passage.words)]
            windows += sliding_windows(passage, labels, tokenizer, self.max_length)
        return windows


def sliding_windows(
    passage: Passage, labels: Sequence[int], tokenizer: Tokenizer, max_length: int
) -> Iterator[Window]:
    """Cuts a passage into windows. None crosses a line, which in a clinical note is a sentence."""
    # The space makes each a word's start for RoBERTa. BERT drops some characters whole.
    *pieces, unknown = tokenizer.pieces([*(f" {passage.text[a:b]}" for a, b in passage.words), "?"])
    gaps = (passage.text[end:start] for (_, end), (start, _) in pairwise(passage.words))
    breaks = [place for place, gap in enumerate(gaps, start=1) if "\n" in gap]
    room = tokenizer.free_tokens(max_length, parts=1)
    for first, stop in pairwise([0, *breaks, len(pieces)]):
        line = [word or unknown for word in pieces[first:stop]]
        yield from _slide(line, np.array(labels[first:stop], np.int64), room)


def _slide(words: list[list[int]], labels: Integers, room: int) -> Iterator[Window]:
    ids = list(chain.from_iterable(words))
    firsts = offsets_of(np.array([len(word) for word in words], np.int64))[:-1]
    margin, done = int(room * MARGIN), 0
    while done < len(words):
        start = max(0, min(firsts[done] - margin, len(ids) - room))
        end = start + room
        stop = len(words) if end >= len(ids) else int(np.searchsorted(firsts, end - margin))
        yield Window(ids[start:end], firsts[done:stop] - start, labels[done:stop])
        done = stop


def _as_passage(document: Document, files: SplitFiles) -> Passage:
    annotations, text = document.annotations, document.text
    spans = [annotation.span for annotation in annotations if not annotation.is_interrupted(text)]
    reason = "mention that other words interrupt, which tags cannot mark"
    files.tally.drop(reason, len(annotations) - len(spans))
    return Passage.of_text(document.id, document.id, text, spans)


def _tags(types: Sequence[str]) -> list[Tag]:
    """Returns all tags, in the order of the head's rows."""
    return [OUTSIDE, *(Tag(prefix, type) for type in types for prefix in "BI")]


def _respell_types(passage: Passage, known: dict[str, str]) -> Passage:
    spans = {s._replace(type=known.get(s.type.casefold(), s.type)) for s in passage.spans}
    return replace(passage, spans=tuple(sorted(spans)))


def _count_unreachable(passage: Passage, types: Sequence[str]) -> int:
    """Counts the gold spans that even perfect tags would miss."""
    best = tags_to_spans(spans_to_tags(passage.spans, passage.words), passage.words, correct=False)
    return len(set(passage.spans) - {span for span in best if span.type in types})
