"""Recognizes named entities, as typed spans, by a BIO tag on the first token of each word."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, Literal, Self

import numpy as np
import safetensors.torch
from numpy.random import Generator
from pydantic import Field, JsonValue, PositiveFloat
from torch import nn

from keblm_ray.config.training import Count, Length
from keblm_ray.errors import InputError
from keblm_ray.linking.segmentation import find_hyphenated, unwrap, words_by_block
from keblm_ray.model.batch import Batch, Integers, offsets_of
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.loader import SavedModel
from keblm_ray.model.tokenizer import Tokenizer, Window
from keblm_ray.tasks.base import Floats, Prediction, TaskData, TrainableTask, f1, spellings
from keblm_ray.tasks.examples import (
    OUTSIDE,
    Passage,
    Tag,
    TypedSpan,
    spans_to_tags,
    tags_to_spans,
    trim_span,
    words_in,
)
from keblm_ray.tasks.formats import SplitFiles, passages
from keblm_ray.tasks.formats.annotations import Document
from keblm_ray.tasks.formats.detection import find_format
from keblm_ray.tasks.formats.documents import DOCUMENTS

MARGIN = 1 / 8
"""This share of a window, at each inner edge, is only context for the words that it tags."""
WORDS_PER_FRAGMENT = 10
"""Training cuts a fragment out of a window for each so many of its words."""
SPANS_TO_JUDGE = 20
"""A tagger that works may get all of fewer spans wrong."""
SPANS_TO_STAND_ALONE = 1000
"""A tagger that has learnt from fewer spans does better beside the dictionary's matches."""
Passages = TaskData[Passage]


class Tagging(TrainableTask[Passage]):
    """Predicts typed spans, which are scored by the F1 of exact matches."""

    metrics = ("f1",)
    data_keys = TrainableTask.data_keys | {"types", "as_type", "columns", "join_matches"}
    prediction_keys = TrainableTask.prediction_keys | {
        "span_correction",
        "types",
        "as_type",
        "join_matches",
    }
    tiny_lr = 1e-3
    min_steps = 100

    task: Literal["tagging"] = "tagging"
    format: (
        Literal["bioc", "brat", "conll", "i2b2-2010", "i2b2-2012", "pubtator", "spans"] | None
    ) = None
    """By default the files show it."""
    columns: dict[passages.ConllColumn, Count] = Field({})
    """The positions of CoNLL's columns, from 1. By default the word is first, and the tag last."""
    types: list[str] | None = Field(None, min_length=1)
    """Keep only spans of these types."""
    as_type: str | None = None
    """Give all spans this one type."""
    span_correction: bool = False  # It costs about three points of F1 on NCBI-disease's dev.
    """A predicted I that continues no span begins one. Otherwise it is dropped."""
    join_matches: bool | None = None
    """`annotate` keeps the dictionary's matches, and takes the tagger's spans as proposals. By
    default it does if the tagger starts from a mentions adapter, and has few spans of one type."""
    epochs: PositiveFloat | None = None
    batch_size: Count = 16
    max_length: Length = 150

    def read_examples(self, split: str, files: SplitFiles) -> Iterator[Passage]:
        wanted = spellings(self.types or ())
        for passage in self._parse(files):
            kept = (span for span in passage.spans if not wanted or span.type.casefold() in wanted)
            trimmed = [trim_span(span, passage.words) for span in kept]
            files.tally.drop("span that is only white space", trimmed.count(None))
            spans = {span._replace(type=self.as_type or span.type) for span in trimmed if span}
            if passage.words:
                yield replace(passage, spans=tuple(sorted(spans)))

    def read(self, labels: list[str] | None = None) -> Passages:
        data = super().read()
        if labels is None:
            found = (span.type for passage in data.splits["train"] for span in passage.spans)
            if not (labels := sorted(spellings(found).values())):
                which = " of these types" if self.types else ""
                raise InputError(f"train: it has no spans{which}.")
        if self.join_matches and len(labels) > 1:
            raise InputError("join_matches: matches have no types, so it needs as_type.")
        data.labels, known = labels, spellings(labels)
        for name, examples in data.splits.items():
            examples[:] = [_respell_types(passage, known) for passage in examples]
            spans = sum(len(passage.spans) for passage in examples)
            causes = Counter(cause for one in examples for cause in _unreachable(one, labels))
            data.notes += [
                f"{name}: {count:,} of {spans:,} spans {cause}. They count as missed."
                for cause, count in causes.items()
            ]
        if "dev" in data.splits and not any(passage.spans for passage in data.splits["dev"]):
            data.notes.append("dev: it has no spans, so its F1 is 0 whatever the model finds.")
        return data

    def head_rows(self, labels: Sequence[str]) -> list[str]:
        return [f"{tag.prefix}-{tag.type}" if tag.type else tag.prefix for tag in _tags(labels)]

    def start_from(self, saved: SavedModel) -> SavedModel:
        """Returns the model's adapter for mentions, alone, if it has one."""
        return replace(saved.finder, is_fused=True) if saved.finder else saved

    def first_head(self, saved: SavedModel, labels: Sequence[str]) -> nn.Module:
        """Starts from that adapter's head, whose B and I all the types share equally."""
        head = super().first_head(saved, labels)
        if file := saved.finder_head:
            stored, rows = safetensors.torch.load(file.read_bytes()), [0, *[1, 2] * len(labels)]
            stored["bias"][1:] -= math.log(len(labels))
            head.load_state_dict({name: weight[rows] for name, weight in stored.items()})
        return head

    def for_prediction(self, saved: SavedModel, data: Passages) -> Self:
        spans = sum(len(passage.spans) for passage in data.splits["train"])
        joins = saved.finder_head and len(data.labels) == 1 and spans < SPANS_TO_STAND_ALONE
        is_open = self.join_matches is None
        return self.model_copy(update={"join_matches": True}) if joins and is_open else self

    def training_examples(self, data: Passages, tokenizer: Tokenizer) -> list[Window]:
        index = {tag: place for place, tag in enumerate(_tags(data.labels))}
        windows = list[Window]()
        for passage in data.splits["train"]:
            for block in split_blocks(passage, tokenizer):
                labels = [index.get(tag, 0) for tag in spans_to_tags(block.spans, block.words)]
                windows += sliding_windows(block, labels, tokenizer, self.max_length, fills=True)
        return windows

    def epoch(
        self, number: int, examples: list[Window], data: Any, encoder: Encoder, rng: Generator
    ) -> Iterator[Batch]:
        for windows in self._shuffled(examples, rng):
            fragments = [part for window in windows for part in _fragments(window, rng)]
            yield self.batch(windows + fragments, encoder.tokenizer)

    def batch(self, examples: Sequence[Window], tokenizer: Tokenizer) -> Batch:
        return tokenizer.frame_windows(examples)

    def predict(self, encoder: Encoder, data: Passages, split: str) -> list[list[TypedSpan]]:
        return self.spans_in(data.splits[split], encoder, data.labels)

    def spans_in(
        self, examples: list[Passage], encoder: Encoder, types: list[str]
    ) -> list[list[TypedSpan]]:
        """Returns the spans that a model, whose head knows `types`, finds in each passage."""
        blocks = [split_blocks(passage, encoder.tokenizer) for passage in examples]
        windows = list[Window]()
        for block in chain.from_iterable(blocks):
            no_labels = [0] * len(block.words)
            windows += sliding_windows(block, no_labels, encoder.tokenizer, self.max_length)
        if not windows:
            return [[] for _ in examples]
        best = encoder.logits(self.batch(windows, encoder.tokenizer)).argmax(1).tolist()
        tags = map(_tags(types).__getitem__, best)

        def decode(block: Passage) -> list[TypedSpan]:
            block_tags = list(islice(tags, len(block.words)))
            return tags_to_spans(block_tags, block.words, self.span_correction)

        return [[span for block in passage for span in decode(block)] for passage in blocks]

    def failure(self, examples: list[Passage], predictions: Sequence[Prediction]) -> str | None:
        gold = sum(len(passage.spans) for passage in examples)
        pairs = zip(examples, predictions, strict=True)
        has_hit = any(tuple(span) in one.spans for one, spans in pairs for span in spans)
        if not gold or has_hit or (any(predictions) and gold < SPANS_TO_JUDGE):
            return None
        return f"The model finds nothing: it misses every span in dev, which has {gold:,}."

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
        format = find_format(self.format, files, "conll")
        if format == "conll":
            return passages.read_conll(files, self.columns)
        if format in DOCUMENTS:
            return (_as_passage(document, files) for document in DOCUMENTS[format](files))
        is_2010 = format == "i2b2-2010"
        return passages.read_i2b2_2010(files) if is_2010 else passages.read_i2b2_2012(files)


def split_blocks(passage: Passage, tokenizer: Tokenizer) -> list[Passage]:
    """Returns a passage for each paragraph, heading and list item, since no span crosses them.

    Each has the whole text, with only its own words and spans.
    """
    words, done = list[tuple[int, int]](), 0
    for word in find_hyphenated(passage.text, tokenizer.pieces):
        first, stop = words_in(word, passage.words)
        if first >= done:
            words += [
                *passage.words[done:first],
                (passage.words[first][0], passage.words[stop - 1][1]),
            ]
            done = stop
    return _blocks(replace(passage, words=(*words, *passage.words[done:])))


def _blocks(passage: Passage) -> list[Passage]:
    ranges = words_by_block(passage.text, passage.words)
    firsts, stops = ([bounds[side] for bounds in ranges] for side in (0, 1))
    spans: list[list[TypedSpan]] = [[] for _ in ranges]
    for span in passage.spans:
        first, stop = words_in(span, passage.words)
        for block_spans in spans[bisect_right(stops, first) : bisect_left(firsts, stop)]:
            block_spans.append(span)
    return [
        replace(passage, words=passage.words[first:stop], spans=tuple(block_spans))
        for (first, stop), block_spans in zip(ranges, spans, strict=True)
    ]


def sliding_windows(
    passage: Passage,
    labels: Sequence[int],
    tokenizer: Tokenizer,
    max_length: int,
    fills: bool = False,
) -> Iterator[Window]:
    """Cuts a passage's words into windows that overlap.

    With `fills`, as in training, the last window is full and tags words up to its end. Few labels
    ever lie that far in, and a tagger misses spans there, so otherwise a short window follows.
    """
    words = (unwrap(passage.text[start:end], tokenizer.pieces) for start, end in passage.words)
    room = tokenizer.free_tokens(max_length, parts=1)
    return _slide(tokenizer.word_pieces(words), np.array(labels, np.int64), room, fills)


def _slide(words: list[list[int]], labels: Integers, room: int, fills: bool) -> Iterator[Window]:
    ids = list(chain.from_iterable(words))
    firsts = offsets_of(np.array([len(word) for word in words], np.int64))[:-1]
    margin, done = int(room * MARGIN), 0
    while done < len(words):
        start = max(0, min(firsts[done] - margin, len(ids) - room if fills else len(ids)))
        end = start + room
        is_last = fills and end >= len(ids)
        stop = len(words) if is_last else int(np.searchsorted(firsts, end - margin))
        yield Window(ids[start:end], firsts[done:stop] - start, labels[done:stop])
        done = stop


def _fragments(window: Window, rng: Generator) -> Iterator[Window]:
    """Yields runs of a few words that cut no span. About half of them begin with one.

    A model that has only read paragraphs would miss a finding that has a line to itself.
    """
    ids, firsts, labels = window
    is_beginning = labels % 2 == 1
    cuts = np.flatnonzero(is_beginning | (labels == 0))
    beginnings = np.flatnonzero(is_beginning[cuts[:-1]])
    for _ in range(rng.poisson(len(labels) / WORDS_PER_FRAGMENT) if len(cuts) > 1 else 0):
        has_span = len(beginnings) and rng.random() < 0.5
        place = rng.choice(beginnings) if has_span else rng.integers(len(cuts) - 1)
        first, stop = cuts[place], cuts[min(place + rng.geometric(0.4), len(cuts) - 1)]
        start = firsts[first]
        yield Window(ids[start : firsts[stop]], firsts[first:stop] - start, labels[first:stop])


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


def _unreachable(passage: Passage, types: Sequence[str]) -> Iterator[str]:
    """Yields the cause for each gold span that even perfect tags would miss."""
    reached, crossing = set[TypedSpan](), set[TypedSpan]()
    for block in _blocks(passage):
        reached.update(tags_to_spans(spans_to_tags(block.spans, block.words), block.words, False))
        crossing.update(span for span in block.spans if span.end > block.words[-1][1])
        crossing.update(span for span in block.spans if span.start < block.words[0][0])
    for span in passage.spans:
        first, stop = words_in(span, passage.words)
        if span.type not in types:
            yield "have a type that does not train"
        elif span in reached:
            continue
        elif (passage.words[first][0], passage.words[stop - 1][1]) != span[:2]:
            yield "begin or end within a word"
        elif span in crossing:
            yield "reach beyond a paragraph, a heading or the text of a list item"
        else:
            yield "overlap another"
