"""Entity linking finds each mention's concept in a dictionary, with the linker of `link`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch
from numpy.random import Generator
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from keblm_ray.config.training import Count, Length, Precision, Share, Whole
from keblm_ray.errors import InputError, blaming
from keblm_ray.linking.abbreviations import Resolved
from keblm_ray.linking.calibration import Calibration, Evidence, coverage
from keblm_ray.linking.calibration_fit import DEPTH, Example, calibrate
from keblm_ray.linking.candidate import ACCEPT_AT, Link
from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.linking.linker import Linker, MentionPart
from keblm_ray.linking.saved_linker import SavedLinker
from keblm_ray.linking.settings import NGRAM_WEIGHT, LinkerSettings
from keblm_ray.linking.stale import StaleLinker, is_worth_keeping
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.batch import Batch
from keblm_ray.model.device import to_device
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.losses import MultiSimilarity
from keblm_ray.sources.base import Source
from keblm_ray.sources.dictionaries import NameSource
from keblm_ray.sources.reading.records import Column, TableKeys
from keblm_ray.sources.umls import UmlsNames
from keblm_ray.store import Location
from keblm_ray.tasks.base import (
    FinalPredictions,
    Floats,
    Prediction,
    Split,
    TaskData,
    TrainableTask,
)
from keblm_ray.tasks.evaluator import Evaluator
from keblm_ray.tasks.examples import Mention
from keblm_ray.tasks.formats import SplitFiles, records
from keblm_ray.tasks.formats.detection import find_format
from keblm_ray.tasks.formats.documents import DOCUMENTS
from keblm_ray.tasks.linking_data import LinkingData, MentionInText, Query, TrainingSet, mentions_in

TOP = 5


class Queries(Split):
    dictionary: NameSource | None = None


class Linking(MultiSimilarity, TableKeys, TrainableTask[Any]):
    """Predicts the nearest concepts of each mention. Fine-tuning trains the encoder alone."""

    metrics = ("top1", "top5", "unseen_top1")
    unseen_metric = "unseen_top1"  # Most of `top1` is equal names, which need no encoder.
    needs_finetuning = False
    has_head = False
    data_keys = TrainableTask.data_keys | {
        *("dictionary", "add_mentions", "columns", "types", *TableKeys.model_fields),
        *("strip_punctuation", "expand_abbreviations", "split_composites"),
    }
    prediction_keys = frozenset({"max_length", "pooling", "strip_punctuation", "ngram_weight"})
    # On dev, a third of this rate, InfoNCE, four hard negatives and 12 epochs were each within
    # noise of the defaults, or worse.
    tiny_lr = 5e-4
    default_epochs, min_steps = 4, 100

    task: Literal["linking"] = "linking"
    format: Literal["bioc", "biosyn", "brat", "pubtator", "spans", "cometa", "table"] | None = None
    """By default the files show it."""
    train: Queries | None = None
    dev: Queries | None = None
    test: Queries | None = None
    dictionary: NameSource | None = None
    """This dictionary serves the splits that name none."""
    add_mentions: bool = False
    """Add the training mentions to dev's dictionary, and those and dev's to test's."""
    columns: dict[Literal["id", "doc_id", "mention", "concept_id"], Column] = Field({})
    """Maps our columns to their names in the files, or to their positions from 1."""
    types: list[str] | None = Field(None, min_length=1)
    """Keep only mentions of these types, in a format that has types."""
    strip_punctuation: bool = True
    expand_abbreviations: bool = True
    split_composites: bool = True

    pooling: Pooling | None = None
    """By default the model's own pooling is used."""
    ngram_weight: Share = NGRAM_WEIGHT
    """The share of character trigram TF-IDF in the score that ranks concepts."""
    epochs: NonNegativeFloat | None = None
    """0 scores the model as it is."""
    batch_size: Count = 64
    """The number of mentions in a step, each with its positives and negatives."""
    max_length: Length = 25
    positives: Count = 2
    """The number of its concept's names that are drawn for each mention."""
    negatives: Whole = 0
    """The number of hard negatives: the nearest names of other concepts, mined in each epoch."""
    easy_epochs: Whole = 1
    """The number of epochs at the start that have no hard negatives."""

    @property
    def prediction_precision(self) -> Precision:
        """Returns that of `keblm link`, which must give the same predictions."""
        return "fp32"

    @property
    def linker_settings(self) -> LinkerSettings:
        assert self.pooling is not None
        return LinkerSettings(
            self.strip_punctuation, self.max_length, self.pooling, self.ngram_weight
        )

    def read_examples(self, split: str, files: SplitFiles) -> Iterable[Mention]:
        format = find_format(self.format or ("table" if self.columns else None), files, "table")
        if format == "biosyn":
            return records.read_biosyn(files)
        if format in DOCUMENTS:
            expands, splits = self.expand_abbreviations, self.split_composites
            read = partial(mentions_in, types=self.types, expands=expands, splits=splits)
            return chain.from_iterable(map(read, DOCUMENTS[format](files)))
        preset = records.COMETA if format == "cometa" else {}
        return records.read_mentions(files, preset | self.columns, self)

    def read(self, labels: list[str] | None = None) -> LinkingData:
        raw = super().read()
        data = LinkingData({}, notes=raw.notes, adds_mentions=self.add_mentions)
        data.split_files = raw.split_files
        in_documents = any(isinstance(split[0], MentionInText) for split in raw.splits.values())
        if in_documents and self.split_composites:
            data.splitting = "lists"
        sources = {repr(source): source for source in map(self._source, raw.splits)}
        read = cache(lambda key: Dictionary.read([sources[key]], self.strip_punctuation))
        for split, mentions in raw.splits.items():
            source = self._source(split)
            with blaming(f"{split}.dictionary"):
                dictionary = read(repr(source))
            data.add_split(split, mentions, source, dictionary)
        return data

    def training_examples(self, data: LinkingData, tokenizer: Tokenizer) -> TrainingSet:
        return TrainingSet(data)

    def epoch(
        self, number: int, examples: TrainingSet, data: Any, encoder: Encoder, rng: Generator
    ) -> Iterator[Batch]:
        negatives = [list[int]() for _ in examples.mentions]
        if self.negatives and number >= self.easy_epochs:
            negatives = examples.hard_negatives(encoder, self.linker_settings, self.negatives)
        groups = self._shuffled(list(zip(examples.mentions, negatives, strict=True)), rng)
        drawn = (examples.draw(group, self.positives, rng) for group in groups)
        tokenizer = encoder.tokenizer_for(self.linker_settings.pooling)
        return (self.batch(texts, tokenizer) for texts in drawn)

    def batch(self, examples: dict[str, int], tokenizer: Tokenizer) -> Batch:
        """Labels each token with the concept of its text."""
        batch = tokenizer(list(examples), self.max_length)
        return replace(batch, labels=np.repeat(list(examples.values()), batch.lengths))

    def loss(self, encoder: Encoder, batch: Batch) -> Tensor:
        vectors = encoder.pooled(batch, self.linker_settings.pooling)
        labels = to_device(batch.labels[batch.offsets[:-1]], vectors.device)
        with torch.autocast(vectors.device.type, enabled=False):
            return self.multi_similarity(vectors, labels)

    def texts(self, data: LinkingData, split: str) -> list[str]:
        names = data.dictionaries[split].names["text"].to_pylist()
        return names + [query.text for query in data.splits[split]]

    def predict(self, encoder: Encoder | None, data: LinkingData, split: str) -> list[Prediction]:
        """Returns the best candidates for each part of each mention."""
        linker = Linker(data.dictionaries[split], encoder, self.linker_settings)
        texts = [query.text for query in data.splits[split]]
        return list(map(_prediction, linker.link(texts, TOP, data.splitting)))

    def dev_predictor(
        self, data: LinkingData, rough: Callable[[], Encoder]
    ) -> Callable[[Encoder], list[Prediction]]:
        dictionary, texts = data.dictionaries["dev"], [query.text for query in data.splits["dev"]]
        # Hard negatives need every name's vector anyway, which the encoder then keeps.
        if self.negatives or not is_worth_keeping(len(dictionary.names), len(set(texts))):
            return super().dev_predictor(data, rough)
        link = partial(StaleLinker(dictionary, self.linker_settings, rough).link, mentions=texts)
        return lambda encoder: [*map(_prediction, link(encoder, top=TOP, splitting=data.splitting))]

    def predict_tfidf(self, data: LinkingData, split: str) -> list[Prediction]:
        return self.with_pooling("first").predict(None, data, split)  # Nothing is pooled.

    def predict_final(self, encoder: Encoder, data: LinkingData) -> FinalPredictions:
        """Adds a confidence, which is calibrated on dev. That is why dev never trains."""
        calibration, predictions, evidence = None, {}, {}
        for split in data.scored:
            scored, evaluator = data.splits[split], Evaluator(self, data, split)
            # Mentions without a concept have no place in `top1`, but to accept one is an error.
            queries = scored + [query for query in data.queries[split] if not query.concepts]
            linker = Linker(data.dictionaries[split], encoder, self.linker_settings)
            found = linker.link([query.text for query in queries], DEPTH, data.splitting)
            pairs = zip(queries, found, strict=True)
            examples = [
                labelled_example(query, parts) for query, parts in pairs if not query.is_guess
            ]
            calibration = calibration or calibrate(linker, examples if split == "dev" else ())
            threshold = calibration.threshold(ACCEPT_AT)
            predictions[split] = [
                _judged_prediction(query, parts, linker.dictionary, calibration, threshold)
                for query, parts in zip(scored, found, strict=False)
            ]
            outcomes = [(calibration.confidence(x.parts), x.is_linked_right()) for x in examples]
            outcomes += [(0.0, False)] * (len(queries) - len(examples))  # No guess is accepted.
            evidence[split] = Evidence(
                mentions=len(scored),
                unseen_count=evaluator.sizes["unseen_top1"],
                tfidf=evaluator.evaluate(None),
                coverage=coverage(calibration, outcomes),
            )
        test, dev = predictions.get("test", []), predictions.get("dev")
        return FinalPredictions(answers=test, dev=dev, evidence=evidence, calibration=calibration)

    def gold(self, example: Query) -> tuple[str, ...]:
        return example.concepts

    def counts(self, data: TaskData, split: str, predictions: Sequence[Prediction]) -> Floats:
        pairs = zip(data.splits[split], predictions, strict=True)
        return np.array([_count_hits(*pair) for pair in pairs], np.float64)

    def measure(self, totals: Floats) -> dict[str, Floats]:
        mentions, top1, top5, unseen, unseen_top1 = np.moveaxis(totals, -1, 0)
        shares = top1 / mentions, top5 / mentions, unseen_top1 / np.maximum(unseen, 1)
        return dict(zip(self.metrics, shares, strict=True))

    def sample_sizes(self, data: TaskData, split: str) -> dict[str, int]:
        unseen = sum(query.is_unseen for query in data.splits[split])
        return super().sample_sizes(data, split) | {"unseen_top1": unseen}

    def summarize(
        self, data: TaskData, split: str, scores: dict[str, float], final: FinalPredictions
    ) -> Mapping[str, object]:
        return final.evidence[split].beside(scores)

    def save_extras(
        self, out: Location, model: str, data: LinkingData, final: FinalPredictions
    ) -> None:
        """Stores the calibration, and the dictionary of the last split that was scored."""
        assert final.calibration is not None
        *_, (split, predictions) = final.by_split.items()
        SavedLinker(
            model=model,
            dictionary=data.dictionaries[split].fingerprint,
            described=data.describe_dictionary(split),
            split=split,
            top1=Evaluator(self, data, split).score(predictions)["top1"],
            splitting=data.splitting,
            used_documents=data.splitting == "lists",
            calibration=final.calibration,
        ).store(data.dictionaries[split], out)

    def _source(self, split: str) -> Source:
        files = getattr(self, split) or self.train or self.test  # Dev may be taken from these.
        assert files is not None
        if not (source := files.dictionary or self.dictionary):
            raise InputError(f"{split}.dictionary: this key is required, or one for all splits.")
        if self.format == "cometa" and isinstance(source, UmlsNames):
            snomed = {"ids": "code", "vocabularies": ["SNOMEDCT_US"]}
            return source.model_copy(update=snomed | source.model_dump(exclude_unset=True))
        return source


def labelled_example(query: Query, parts: list[MentionPart]) -> Example:
    group = query.document, query.text.casefold()
    return Example(parts, lambda match: query.is_right(match.concept.concept_id), group)


def _count_hits(query: Query, prediction: Prediction) -> list[int]:
    """Counts a hit if every part has a candidate with any of the mention's ids."""
    right = [[query.is_right(c["concept_id"]) for c in part["candidates"]] for part in prediction]
    top1, top5 = (all(any(part[:top]) for part in right) for top in (1, TOP))
    return [1, top1, top5, query.is_unseen, query.is_unseen and top1]


def _prediction(parts: list[MentionPart]) -> list[dict[str, object]]:
    return [
        {"text": text, "candidates": [asdict(match.candidate()) for match in matches[:TOP]]}
        for text, matches in parts
    ]


def _judged_prediction(
    query: Query,
    parts: list[MentionPart],
    dictionary: Dictionary,
    calibration: Calibration,
    least: float,
) -> Prediction:
    """Adds what the report of errors shows. `least` is the lowest confidence that is accepted."""
    known = dictionary.concepts_at(dictionary.concepts_with(query.concepts))
    gold = ", ".join([f"{c.label} ({c.concept_id})" for c in known] or query.concepts)
    prediction = _prediction(parts)
    for part, row in zip(parts, prediction, strict=True):
        confidence, decision = calibration.confidence([part]), calibration.decide([part], least)
        link = Link(candidates=[], confidence=confidence, decision=decision)
        link = Resolved(part.text, query.is_guess).judged(link)
        row |= {"confidence": link.confidence, "decision": link.decision}
        row |= {"is_right": labelled_example(query, [part]).is_linked_right(), "gold": gold}
    return prediction
