"""Defines `load`, the `Model` that it returns, and the results of that model's methods."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from numbers import Real
from typing import Any, Protocol, get_args, overload, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from keblm_ray.config.training import InferencePrecision
from keblm_ray.errors import InputError
from keblm_ray.inference.linkers import Dictionaries, Linkers, OpenLinker
from keblm_ray.inference.mentions import MentionFinder
from keblm_ray.inference.notebook import counted, showing_status
from keblm_ray.inference.results import Annotations, Candidates, Label, Labels, Links, Spans
from keblm_ray.inference.spans import (
    MATCHED_TYPE,
    LinkedSpan,
    Span,
    linked_spans,
    matched_spans,
    with_inner_spans,
)
from keblm_ray.inference.texts import checked_pairs, checked_texts, in_batches
from keblm_ray.inference.truncation import Truncation, cut_mentions, cut_pairs
from keblm_ray.linking.calibration import EQUAL_NAME_CONFIDENCE
from keblm_ray.linking.candidate import ACCEPT_AT, MAX_TOP
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.device import autocast, choose_device, half_type
from keblm_ray.model.encoder import Encoder, NotFiniteError
from keblm_ray.model.fused import FusedModel
from keblm_ray.model.loader import SavedModel
from keblm_ray.model.manifest import TASK_HEAD, TaskEntry
from keblm_ray.model.weights import load_trained
from keblm_ray.sources.reading.folders import warn_once
from keblm_ray.store import Location
from keblm_ray.tasks import TASKS
from keblm_ray.tasks.base import TrainableTask
from keblm_ray.tasks.examples import Passage

Pathname = str | os.PathLike[str]
Texts = Iterable[str | None]
"""Any sequence, Series, or array of NumPy or Arrow will do. A missing value is an empty text."""


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Holds the weight that the fusion gave each adapter."""

    tokens: list[str]
    adapters: list[str]
    weights: list[list[list[float]]]
    """The weights are by layer, token and adapter, and sum to 1 over the adapters."""


@runtime_checkable
class SpanTask(Protocol):
    """The models of such a task find spans in a text."""

    def spans_in(self, passages: list[Passage], encoder: Encoder, types: list[str]) -> list: ...


@runtime_checkable
class PairTask(Protocol):
    """The models of such a task give a label to a pair of texts."""

    def logits(self, pairs: Sequence[tuple[str, str]], encoder: Encoder) -> Tensor: ...


def load(
    model: Pathname, *, device: str | None = None, precision: InferencePrecision = "fp32"
) -> "Model":
    """Opens a run, a fine-tuning, a model folder or a Hugging Face encoder, by path, URI or name.

    `device` is torch's, such as "cpu", "cuda:1" or "mps". By default it is an NVIDIA GPU if there
    is one. `precision` may also be "bf16", "fp16", "auto" for the one that suits the device, or
    "int8", which is the fastest on a CPU.
    """
    if precision not in get_args(InferencePrecision):
        raise InputError("precision: it should be fp32, bf16, fp16, int8 or auto.")
    return Model(os.fspath(model), choose_device(device), precision)


def name_of(model: "Model") -> str:
    """Returns what `load` was given."""
    return model._name


def finds_spans(saved: SavedModel) -> bool:
    """Says whether `annotate` uses this model's own spans, and not the matcher's."""
    tuned = saved.manifest.finetuned
    return issubclass(TASKS[tuned.task], SpanTask) if tuned else saved.finder is not None


class Model:
    """Embeds, links and predicts with a loaded model. Only `load` makes one."""

    def __init__(self, name: str, device: torch.device, precision: InferencePrecision) -> None:
        self._name = name
        self._saved = saved = SavedModel.from_pretrained(name, key="model")
        tuned = saved.manifest.finetuned
        self._labels = tuned.labels if tuned else []
        self._task = _stored_task(tuned, saved.name) if tuned else None
        with torch.random.fork_rng(devices=[]):  # New layers draw from the caller's random state.
            width = saved.backbone.shape.width
            head = self._task.head(width, self._labels) if self._task else nn.Identity()
            self._fused = saved.load(head, device)
        if head.state_dict():
            load_trained(head, saved / TASK_HEAD)
        self._precision = precision
        self._encoder = self._encoder_of(self._fused)
        linker_settings = self._task.linker_settings if self._task else None
        half = None if precision == "int8" else half_type(device, precision)
        rounding = torch.int8 if self._encoder.is_int8 else half
        self._linkers = Linkers(saved, self._encoder, linker_settings, rounding)
        self.truncation = Truncation()
        """Its `rows` are the positions of the inputs that the latest call cut."""

    def __repr__(self) -> str:
        return f"keblm_ray.load({self._saved.name!r})"

    @property
    def width(self) -> int:
        """Returns the length of a vector."""
        return self._encoder.width(self._saved.pooling)

    @property
    def task(self) -> str | None:
        """Returns the task that the model was fine-tuned for, such as "linking" or "tagging"."""
        return self._task.task if self._task else None

    @showing_status()
    def embed(self, texts: Texts, *, pooling: Pooling | None = None) -> NDArray[np.float32]:
        """Returns a vector for each text. `truncation` then has the texts that were too long.

        `pooling` is by default the model's own, with which a sentence encoder gives its published
        vectors. "first" is the first token's last hidden state, and "mean" the tokens' mean.
        """
        pooling, encoder = _checked_pooling(pooling) or self._saved.pooling, self._encoder
        vectors, is_cut = [np.empty((0, encoder.width(pooling)), np.float32)], list[bool]()
        limit = encoder.tokenizer.max_length
        with self._inference_mode():
            for batch in _batches(checked_texts(texts)):
                vectors.append(encoder.vectors(batch, pooling, limit).cpu().numpy())
                is_cut += encoder.is_cut(batch, pooling, limit)
        self.truncation.note(is_cut, encoder.limit(pooling))
        return np.concatenate(vectors)

    @showing_status()
    def link(
        self,
        mentions: Texts,
        dictionary: Dictionaries = None,
        *,
        top: int = 5,
        pooling: Pooling | None = None,
    ) -> Candidates:
        """Returns for each mention the `top` concepts with the nearest names, best first.

        `dictionary` is a path, a table, a source's keys, or a list of those. By default
        it is the one that a fine-tuning kept. It stays open, and its vectors are cached on disk.
        """
        top, texts = _checked_top(top), checked_texts(mentions)
        with open_linker(self, dictionary, pooling) as linker:
            self._note_cut_mentions(texts, linker)
            found = (linker.link(batch, top) for batch in _batches(texts))
            return Candidates.of(chain.from_iterable(found), texts, mentions)

    @showing_status()
    def decide(
        self,
        mentions: Texts,
        dictionary: Dictionaries = None,
        *,
        accept_at: float = ACCEPT_AT,
        top: int = 5,
        pooling: Pooling | None = None,
    ) -> Links:
        """Links as `link` does, and accepts mentions so that their precision is `accept_at`."""
        top, texts = _checked_top(top), checked_texts(mentions)
        with open_linker(self, dictionary, pooling, _checked_accept_at(accept_at)) as linker:
            self._note_cut_mentions(texts, linker)
            found = (linker.decide(batch, top, accept_at) for batch in _batches(texts))
            return Links.of(chain.from_iterable(found), texts, mentions)

    @showing_status()
    def annotate(
        self,
        texts: Texts,
        tagger: "Model | None" = None,
        dictionary: Dictionaries = None,
        *,
        accept_at: float = ACCEPT_AT,
        nested: bool = False,
    ) -> Annotations:
        """Finds the mentions of the dictionary's concepts in each text, and says which are negated.

        The spans are those of `tagger`, or this model's own if it has learnt to find them.
        Otherwise the dictionary's names are matched. `nested` adds mentions within mentions.
        """
        if tagger is not None and not (isinstance(tagger, Model) and finds_spans(tagger._saved)):
            hint = "" if isinstance(tagger, Model) else " A dictionary goes in dictionary=."
            raise InputError(
                "tagger: give a model that was fine-tuned on a task of tagging, or that has an "
                f"adapter for mentions.{hint}"
            )
        checked, accept_at = checked_texts(texts), _checked_accept_at(accept_at)
        self.truncation.note([], 0)
        found = self._annotate(checked, tagger or self, dictionary, nested, accept_at)
        return Annotations.of(found, checked, texts)

    @overload
    def predict(self, inputs: Texts) -> Spans[Span]: ...

    @overload
    def predict(self, inputs: Iterable[tuple[str, str]]) -> Labels: ...

    def predict(self, inputs: Iterable[Any]) -> Spans[Span] | Labels:
        """Returns a tagger's spans for each text, or a pair model's label for each pair.

        Pairs may also be the rows of a table with two columns.
        """
        with showing_status(), self._inference_mode():
            if isinstance(task := self._task, SpanTask):
                self.truncation.note([], 0)
                texts = checked_texts(inputs)
                found = (self._find_spans(task, batch) for batch in _batches(texts))
                return Spans.of(chain.from_iterable(found), texts, inputs)
            if isinstance(task, PairTask):
                pairs, tokenizer = checked_pairs(inputs), self._encoder.tokenizer
                labels, is_cut = list[Label](), list[bool]()
                for batch in _batches(pairs, size=lambda pair: sum(map(len, pair))):
                    labels += self._label_pairs(task, batch)
                    is_cut += cut_pairs(batch, tokenizer, task.max_length)
                self.truncation.note(is_cut, min(task.max_length, tokenizer.max_length))
                return Labels.of(labels, pairs, inputs)
        raise InputError(
            f"{self._saved.name} has no head to predict with. Fine-tune it on a task of pairs "
            "or tagging, or use link."
        )

    def explain(self, text: str) -> Explanation:
        """Returns the weight of each adapter in the fusion, for each token and layer."""
        if not self._fused.adapters:
            raise InputError(
                f"{self._saved.name} has no adapters that are fused, so no fusion to explain."
            )
        [text], tokenizer = checked_texts([text]), self._encoder.tokenizer
        weights = self._fused.fusion_weights(tokenizer([text], tokenizer.max_length))
        self.truncation.note(tokenizer.is_cut([text], tokenizer.max_length), tokenizer.max_length)
        tokens, adapters = tokenizer.spell(text), list(self._fused.adapters)
        return Explanation(tokens=tokens, adapters=adapters, weights=weights.tolist())

    def export(self, out: Pathname, *, int8: bool = False) -> None:
        """Writes a folder for transformers, sentence-transformers and ONNX Runtime.

        `out` is a new or empty folder, or its URI. With `int8` it also gets a quantized graph.
        """
        from keblm_ray.export.folder import Head, export  # It imports ONNX Runtime.

        if self._saved.finder and not self._saved.adapters:
            raise InputError(
                f"{self._saved.name} only finds mentions, which only annotate can do, so its "
                "export would be its backbone. Fine-tune a tagger from it, and export that."
            )
        head, task = None, self._task
        if task and isinstance(task, SpanTask | PairTask):
            kind = "tagging" if isinstance(task, SpanTask) else "pairs"
            corrects = getattr(task, "span_correction", False)
            head = Head(kind, task.head_rows(self._labels), task.max_length, corrects)
        export(self._saved, self._fused, head, empty_folder(out), int8)

    @cached_property
    def _mention_encoder(self) -> Encoder:
        """Loads the adapter that finds mentions, unless the whole model is a tagger."""
        if not (finder := self._saved.finder):
            return self._encoder
        from keblm_ray.objectives.mentions import mention_head  # No other command needs it.

        assert finder.finder_head is not None
        with torch.random.fork_rng(devices=[]):
            fused = finder.load(mention_head(finder.backbone), self._fused.device)
        load_trained(fused.head, finder.finder_head)
        return self._encoder_of(fused)

    def _encoder_of(self, fused: FusedModel) -> Encoder:
        """Gives only the layers the precision. Heads and searches stay in float32."""
        if self._precision == "int8":
            return fused.encoder(int8=True)
        forward = autocast(fused.device, self._precision)(fused.forward)
        return replace(fused.encoder(), forward=forward)

    def _note_cut_mentions(self, mentions: list[str], linker: OpenLinker) -> None:
        is_cut = cut_mentions(mentions, linker.linker, linker.splitting)
        self.truncation.note(is_cut, linker.linker.settings.max_length)

    def _annotate(
        self,
        texts: list[str],
        tagger: "Model",
        dictionary: Dictionaries,
        nested: bool,
        accept_at: float,
    ) -> list[list[LinkedSpan]]:
        if not finds_spans(tagger._saved):
            return self._match(texts, dictionary, nested, accept_at)
        if tagger._saved.finder or getattr(tagger._task, "join_matches", False):
            return self._find_mentions(texts, tagger, dictionary, nested, accept_at)
        tagged = self._tag_and_link(texts, tagger, dictionary, accept_at)
        if not nested:
            return tagged
        return list(map(with_inner_spans, tagged, self._match(texts, dictionary, True, accept_at)))

    def _match(
        self, texts: list[str], dictionary: Dictionaries, nested: bool, accept_at: float
    ) -> list[list[LinkedSpan]]:
        matcher = self._linkers.matcher(dictionary)
        _warn_if_no_match_is_accepted(accept_at)
        return [
            matched_spans(text, matcher.find(text, nested), accept_at)
            for batch in _batches(texts)
            for text in batch
        ]

    def _find_mentions(
        self,
        texts: list[str],
        tagger: "Model",
        dictionary: Dictionaries,
        nested: bool,
        accept_at: float,
    ) -> list[list[LinkedSpan]]:
        _warn_if_no_match_is_accepted(accept_at)
        [type] = tagger._labels or [MATCHED_TYPE]
        with open_finder(self, tagger, dictionary) as finder:
            return [
                matched_spans(text, found, accept_at, type)
                for batch in _batches(texts)
                for text, found in zip(batch, finder.find(batch, nested), strict=True)
            ]

    def _tag_and_link(
        self, texts: list[str], tagger: "Model", dictionary: Dictionaries, accept_at: float
    ) -> list[list[LinkedSpan]]:
        tokenize, task = tagger._encoder.tokenizer.pieces, tagger._task
        assert isinstance(task, SpanTask)
        linked = list[list[LinkedSpan]]()
        with open_linker(self, dictionary, None, accept_at) as linker:
            for batch in _batches(texts):
                with tagger._inference_mode():
                    found = tagger._find_spans(task, batch)
                linked += linked_spans(batch, found, tokenize, linker, accept_at)
        return linked

    def _find_spans(self, task: SpanTask, texts: list[str]) -> list[list[Span]]:
        passages = [Passage.of_text("", "", text, []) for text in texts]
        found = task.spans_in(passages, self._encoder, self._labels)
        return [
            [Span(start=at, end=end, type=type, text=text[at:end]) for at, end, type in spans]
            for text, spans in zip(texts, found, strict=True)
        ]

    def _label_pairs(self, task: PairTask, pairs: list[tuple[str, str]]) -> Iterator[Label]:
        rows = task.logits(pairs, self._encoder).softmax(1).tolist()
        for pair, row in zip(pairs, rows, strict=True):
            by_label = dict(zip(self._labels, row, strict=True)) if "".join(pair).strip() else {}
            best = max(by_label, key=by_label.__getitem__, default=None)
            yield Label(label=best, probabilities=by_label)

    @contextmanager
    def _inference_mode(self) -> Iterator[None]:
        """Turns off gradients and the caller's autocast, and names the model if it has diverged."""
        try:
            with torch.no_grad(), torch.autocast(self._fused.device.type, enabled=False):
                yield
        except NotFiniteError as error:
            raise InputError(f"{self._saved.name}: {error}.") from None


@contextmanager
def open_linker(
    model: Model, dictionary: Dictionaries, pooling: Pooling | None, accept_at: float | None = None
) -> Iterator[OpenLinker]:
    """Yields the model's linker for a dictionary. With `accept_at`, it is calibrated first."""
    if accept_at is not None:
        _checked_accept_at(accept_at)
    with model._inference_mode():
        linker = model._linkers.get(dictionary, _checked_pooling(pooling))
        if accept_at:
            linker.warn_if_unreachable(accept_at)
        yield linker


@contextmanager
def open_finder(model: Model, tagger: Model, dictionary: Dictionaries) -> Iterator[MentionFinder]:
    """Yields the finder that has the mentions adapter of `tagger`, and the linker of `model`."""
    encoder, matcher = tagger._mention_encoder, model._linkers.matcher(dictionary)
    with open_linker(model, dictionary, None) as linker:
        yield MentionFinder(encoder, matcher, linker)


def _batches(items: list[Any], size: Callable[[Any], int] = len) -> Iterator[list[Any]]:
    return counted(in_batches(items, size), len(items))


def _warn_if_no_match_is_accepted(accept_at: float) -> None:
    if accept_at > EQUAL_NAME_CONFIDENCE:
        warn_once(
            f"A matched name has a confidence of at most {EQUAL_NAME_CONFIDENCE:.0%}, so none is "
            "accepted. Ask for less."
        )


def empty_folder(out: Pathname, key: str = "out") -> Location:
    folder = Location.of(os.fspath(out))
    if folder.is_file() or folder.files():
        raise InputError(f"{key}: {folder} is not empty. Choose a new folder.")
    return folder


def _stored_task(entry: TaskEntry, model: str) -> TrainableTask:
    """Returns a model's task, with only the keys that predictions depend on."""
    kind = TASKS[entry.task]
    if not issubclass(kind, TrainableTask):
        raise InputError(f"model: {model} names the task {entry.task}, which trains no model.")
    settings: dict[str, Any] = entry.full_settings
    return kind.model_construct(**settings)


def _checked_pooling(pooling: Pooling | None) -> Pooling | None:
    if pooling not in (None, *get_args(Pooling)):
        raise InputError("pooling: it should be first or mean.")
    return pooling


def _checked_accept_at(accept_at: float) -> float:
    if not (isinstance(accept_at, Real) and 0.5 <= accept_at < 1):
        raise InputError("accept_at: it should be a share from 0.5 to below 1, such as 0.95.")
    return accept_at


def _checked_top(top: int) -> int:
    if top not in range(1, MAX_TOP + 1):
        raise InputError(f"top: it should be a whole number from 1 to {MAX_TOP:,}.")
    return int(top)
