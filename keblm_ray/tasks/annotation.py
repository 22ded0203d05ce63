"""Annotation goes from raw documents to spans with concept ids, as `keblm annotate` does."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field

from keblm_ray.errors import InputError, blaming
from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.linking.dictionary_cache import cached_dictionary, cached_matcher
from keblm_ray.linking.ids import concept_ids
from keblm_ray.linking.matcher import VERSION as MATCHER_VERSION
from keblm_ray.linking.settings import VERSION
from keblm_ray.model.encoder import Encoder
from keblm_ray.sources.dictionaries import NameSource
from keblm_ray.store import fingerprint
from keblm_ray.tasks.base import FinalPredictions, Floats, Task, TaskData, f1
from keblm_ray.tasks.evaluator import Evaluator
from keblm_ray.tasks.examples import Example
from keblm_ray.tasks.formats import SplitFiles
from keblm_ray.tasks.formats.annotations import Document
from keblm_ray.tasks.formats.detection import find_format
from keblm_ray.tasks.formats.documents import DOCUMENTS

Spans = Sequence[Mapping]
"""A document's prediction has the `start`, `end` and `concept_id` of each span, as in `annotate`'s
output. It may also have its `type`."""
ConceptKey = int | str
"""A concept is known by its row in the dictionary, or by its id if the dictionary lacks it."""


class GoldMention(NamedTuple):
    start: int
    end: int
    ids: tuple[str, ...]
    """A composite mention has several, and one without a concept has none."""


@dataclass(frozen=True)
class AnnotatedText(Example):
    text: str
    mentions: tuple[GoldMention, ...]
    other_types: tuple[str, ...]
    """The file also marks mentions of these types, which the task leaves out."""


@dataclass
class AnnotationData(TaskData[AnnotatedText]):
    dictionary: Dictionary = field(kw_only=True)
    matches: dict[str, list[Spans]] = field(default_factory=dict, kw_only=True)
    """Keeps the matcher's spans by split, since they are the same for every model."""

    def content(self, split: str) -> object:
        return [[example.text for example in self.splits[split]], self.dictionary.fingerprint]

    def final_fingerprint(self) -> str:
        return fingerprint(VERSION, MATCHER_VERSION)


class Annotation(Task[AnnotatedText]):
    """Finds each document's mentions of a dictionary's concepts. It cannot be fine-tuned on."""

    metrics = ("f1", "span_f1", "document_f1")
    also_compared = metrics[1:]
    prediction_keys = frozenset({"nested"})

    task: Literal["annotation"] = "annotation"
    format: Literal["bioc", "brat", "pubtator", "spans"] | None = None
    """By default the files show it."""
    dictionary: NameSource
    types: list[str] | None = Field(None, min_length=1)
    """Keep only mentions of these types."""
    nested: bool = False
    """Also find mentions within mentions, as `annotate --nested` does."""

    def read_examples(self, split: str, files: SplitFiles) -> Iterable[AnnotatedText]:
        documents = DOCUMENTS[find_format(self.format, files, "spans")](files)
        return (_annotated_text(document, self.types) for document in documents)

    def read(self, labels: list[str] | None = None) -> AnnotationData:
        raw = super().read()
        with blaming("dictionary"):
            dictionary = cached_dictionary([self.dictionary], strip_punctuation=True)
        data = AnnotationData(raw.splits, notes=raw.notes, dictionary=dictionary)
        data.split_files = raw.split_files
        data.sources = dict.fromkeys(data.scored, self.dictionary)
        data.notes += [self._describe(data, split) for split in data.scored]
        return data

    def texts(self, data: AnnotationData, split: str) -> list[str]:
        names = data.dictionary.names["text"].to_pylist()
        return names + [example.text for example in data.splits[split]]

    def predict(self, encoder: Encoder, data: AnnotationData, split: str) -> list[Spans]:
        """Returns the matcher's spans, as `annotate` does for an encoder that finds none itself."""
        return self.predict_tfidf(data, split)

    def predict_tfidf(self, data: AnnotationData, split: str) -> list[Spans]:
        """Returns the matcher's spans, which are what spelling alone gives on this task."""
        if split not in data.matches:
            matcher = cached_matcher(data.dictionary)
            data.matches[split] = [
                [
                    {"start": start, "end": end, "concept_id": meaning.concept_id}
                    for start, end, meaning in matcher.find(example.text, self.nested)
                ]
                for example in data.splits[split]
            ]
        return data.matches[split]

    def counts(self, data: AnnotationData, split: str, predictions: Sequence[Spans]) -> Floats:  # type: ignore[override]
        """Returns the hits, the gold and the predicted of each metric in turn, as [texts, 9]."""
        others = {type for example in data.splits[split] for type in example.other_types}
        rows = []
        for example, spans in zip(data.splits[split], predictions, strict=True):
            kept = (span for span in spans if span.get("type", "").casefold() not in others)
            rows.append(count_hits(example.mentions, kept, data.dictionary))
        return np.array(rows, np.float64)

    def measure(self, totals: Floats) -> dict[str, Floats]:
        triples = np.split(np.moveaxis(totals, -1, 0), len(self.metrics))
        return {metric: f1(*triple) for metric, triple in zip(self.metrics, triples, strict=True)}

    def sample_sizes(self, data: AnnotationData, split: str) -> dict[str, int]:  # type: ignore[override]
        nothing = self.counts(data, split, [[]] * len(data.splits[split]))
        return dict(zip(self.metrics, map(int, nothing.sum(0)[1::3]), strict=True))

    def summarize(  # type: ignore[override]
        self, data: AnnotationData, split: str, scores: dict[str, float], final: FinalPredictions
    ) -> dict[str, float]:
        evaluator = Evaluator(self, data, split)
        sizes = {"documents": len(data.splits[split]), "mentions": evaluator.sizes["span_f1"]}
        return scores | {f"matcher_{k}": v for k, v in evaluator.evaluate(None).items()} | sizes

    def _describe(self, data: AnnotationData, split: str) -> str:
        """Returns a note on what limits a split's scores, and refuses one that cannot have any."""
        examples, dictionary = data.splits[split], data.dictionary
        mentions = [mention for example in examples for mention in example.mentions]
        if not mentions:
            others = ", ".join(sorted({type for text in examples for type in text.other_types}))
            raise InputError(
                f"types: {split} has no mention of these. It has {others}."
                if others
                else f"{split}.path: its documents have no mentions."
            )
        known = sum(bool(dictionary.concepts_with(mention.ids)) for mention in mentions)
        if not known:
            raise InputError(f"{split}: none of its concept ids is in {self.dictionary.path}.")
        note = (
            f"{split}: {len(mentions):,} mentions in {len(examples):,} documents, against the "
            f"{len(dictionary.names):,} names of {self.dictionary.public_path}."
        )
        without_ids = sum(not mention.ids for mention in mentions)
        if absent := len(mentions) - without_ids - known:
            note += f" The concepts of {absent:,} are not among them."
        if without_ids:
            note += f" {without_ids:,} have no concept."
        inner = sum(_count_overlaps(example.mentions) for example in examples)
        if inner and not self.nested:
            note += f" {inner:,} overlap another, and only nested: true can find both."
        return note


def _annotated_text(document: Document, types: Collection[str] | None) -> AnnotatedText:
    """Makes one mention of all labels at one place, without the spaces that a click may add."""
    wanted, others = {type.casefold() for type in types or ()}, set()
    ids = defaultdict[tuple[int, int], list[str]](list)
    for annotation in document.annotations:
        start, end, type = annotation.span
        if wanted and type.casefold() not in wanted:
            others.add(type.casefold())
        elif (marked := document.text[start:end]).strip():
            place = end - len(marked.lstrip()), start + len(marked.rstrip())
            ids[place] += annotation.concepts
    mentions = tuple(GoldMention(*place, tuple(sorted(set(ids[place])))) for place in sorted(ids))
    return AnnotatedText(document.id, document.id, document.text, mentions, tuple(sorted(others)))


def count_hits(
    gold: Sequence[GoldMention], spans: Iterable[Mapping], names: Dictionary
) -> list[int]:
    """Counts one document. A span is right if each of its concepts is one of the mention's.

    Spans at one place are one span, so a further id can never turn a miss into a hit.
    """
    found = defaultdict[tuple[int, int], set[ConceptKey]](set)
    for span in spans:
        found[span["start"], span["end"]] |= _concepts(concept_ids(span["concept_id"] or ""), names)
    linked = {place: concepts for place, concepts in found.items() if concepts}
    right = {(start, end): {*ids, *names.concepts_with(ids)} for start, end, ids in gold if ids}
    hits = sum(concepts <= right.get(place, set()) for place, concepts in linked.items())
    span_hits = sum((start, end) in found for start, end, _ in gold)
    in_gold = set().union(*(_concepts(mention.ids, names) for mention in gold))
    in_spans = set().union(*found.values())
    return [
        *(hits, len(right), len(linked)),
        *(span_hits, len(gold), len(found)),
        *(len(in_gold & in_spans), len(in_gold), len(in_spans)),
    ]


def _concepts(ids: Sequence[str], dictionary: Dictionary) -> set[ConceptKey]:
    """Returns the concepts that some ids name. MEDIC's `D001943|114480` is one, with two ids."""
    rows = dictionary.concepts_with(ids)
    own = {row: set(concept_ids(dictionary.concepts["concept_id"][row].as_py())) for row in rows}
    whole = {row for row in rows if own[row].issubset(ids)}
    others = set(ids).difference(*(own[row] for row in whole))
    return {*whole, *(next(iter(dictionary.concepts_with([id])), id) for id in others)}


def _count_overlaps(mentions: Sequence[GoldMention]) -> int:
    """Counts the mentions, which are in order, that begin before an earlier one has ended."""
    ends = np.maximum.accumulate([0, *(mention.end for mention in mentions)])
    return sum(bool(mention.start < end) for mention, end in zip(mentions, ends, strict=False))
