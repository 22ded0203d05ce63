"""Defines `load`, the `Model` that it returns, and the results of that model's methods.

Matching a dictionary's names needs no weights, and importing torch takes longer than most matching.
So this file does without torch, and all that needs it is in `network.py`.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from numbers import Real
from typing import TYPE_CHECKING, Any, get_args, overload

import numpy as np
from numpy.typing import NDArray

from keblm_ray.config.training import InferencePrecision
from keblm_ray.errors import InputError, without_secrets
from keblm_ray.inference.dictionaries import Dictionaries, ModelDictionaries
from keblm_ray.inference.notebook import counted, showing_status
from keblm_ray.inference.predicting_tasks import PairTask, SpanTask, finds_spans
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
from keblm_ray.inference.truncation import Truncation, cut_pairs
from keblm_ray.linking.calibration import EQUAL_NAME_CONFIDENCE
from keblm_ray.linking.candidate import ACCEPT_AT, MAX_TOP
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.finding import FoundModel, find_model
from keblm_ray.sources.reading.folders import warn_once
from keblm_ray.store.outputs import empty_folder

if TYPE_CHECKING:
    from keblm_ray.inference.linkers import Linkers, OpenLinker
    from keblm_ray.inference.mentions import MentionFinder
    from keblm_ray.inference.network import Network
    from keblm_ray.model.encoder import Encoder
    from keblm_ray.model.loader import SavedModel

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
    return Model(os.fspath(model), device, precision, found=None)


def load_for_command(name: str, device: str | None, precision: InferencePrecision) -> "Model":
    """Does what `load` does, but leaves torch and the weights to the first call that needs them.

    `load` may not, since a program can delete or train the folder again while it uses the model.
    """
    can_wait = "torch" not in sys.modules and device in (None, "cpu")
    return Model(name, device, precision, find_model(name) if can_wait else None)


def name_of(model: "Model") -> str:
    """Returns what `load` was given."""
    return model._name


class Model:
    """Embeds, links and predicts with a loaded model. Only `load` makes one."""

    def __init__(
        self, name: str, device: str | None, precision: InferencePrecision, found: FoundModel | None
    ) -> None:
        """Reads the weights at once, unless the model has been `found` without them."""
        self._name, self._device, self._precision, self._found = name, device, precision, found
        self.truncation = Truncation()
        """Its `rows` are the positions of the inputs that the latest call cut."""
        self._folder = found.model_folder if found else self._saved.model_folder
        self._dictionaries = ModelDictionaries(without_secrets(name), self._folder)

    def __repr__(self) -> str:
        return f"keblm_ray.load({without_secrets(self._name)!r})"

    @property
    def width(self) -> int:
        """Returns the length of a vector."""
        return self._encoder.width(self._saved.pooling)

    @property
    def task(self) -> str | None:
        """Returns the task that the model was fine-tuned for, such as "linking" or "tagging"."""
        tuned = self._folder.manifest.finetuned if self._folder else None
        return tuned.task if tuned else None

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
        if tagger is not None and not (isinstance(tagger, Model) and tagger._finds_spans):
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
        network = self._network
        with showing_status(), self._inference_mode():
            if isinstance(task := network.task, SpanTask):
                self.truncation.note([], 0)
                texts = checked_texts(inputs)
                found = (network.find_spans(batch) for batch in _batches(texts))
                return Spans.of(chain.from_iterable(found), texts, inputs)
            if isinstance(task, PairTask):
                pairs, tokenizer = checked_pairs(inputs), self._encoder.tokenizer
                labels, is_cut = list[Label](), list[bool]()
                for batch in _batches(pairs, size=lambda pair: sum(map(len, pair))):
                    labels += network.label_pairs(batch)
                    is_cut += cut_pairs(batch, tokenizer, task.max_length)
                self.truncation.note(is_cut, min(task.max_length, tokenizer.max_length))
                return Labels.of(labels, pairs, inputs)
        raise InputError(
            f"{self._saved.name} has no head to predict with. Fine-tune it on a task of pairs "
            "or tagging, or use link."
        )

    def explain(self, text: str) -> Explanation:
        """Returns the weight of each adapter in the fusion, for each token and layer."""
        if not (fused := self._network.fused).adapters:
            raise InputError(
                f"{self._saved.name} has no adapters that are fused, so no fusion to explain."
            )
        [text], tokenizer = checked_texts([text]), self._encoder.tokenizer
        weights = fused.fusion_weights(tokenizer([text], tokenizer.max_length))
        self.truncation.note(tokenizer.is_cut([text], tokenizer.max_length), tokenizer.max_length)
        tokens, adapters = tokenizer.spell(text), list(fused.adapters)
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
        head, task = None, self._network.task
        if task and isinstance(task, SpanTask | PairTask):
            kind = "tagging" if isinstance(task, SpanTask) else "pairs"
            corrects = getattr(task, "span_correction", False)
            head = Head(kind, task.head_rows(self._network.labels), task.max_length, corrects)
        export(self._saved, self._network.fused, head, empty_folder(out), int8)

    @cached_property
    def _network(self) -> "Network":
        from keblm_ray.inference.network import Network

        return Network.read(self._name, self._found, self._device, self._precision)

    @cached_property
    def _linkers(self) -> "Linkers":
        return self._network.linkers(self._dictionaries)

    @property
    def _finds_spans(self) -> bool:
        return self._folder is not None and finds_spans(self._folder.manifest)

    @property
    def _saved(self) -> "SavedModel":
        return self._network.saved

    @property
    def _encoder(self) -> "Encoder":
        return self._network.encoder

    def _inference_mode(self) -> AbstractContextManager[None]:
        return self._network.inference_mode()

    def _note_cut_mentions(self, mentions: list[str], linker: "OpenLinker") -> None:
        is_cut = linker.is_cut(mentions)
        self.truncation.note(is_cut, linker.linker.settings.max_length)

    def _annotate(
        self,
        texts: list[str],
        tagger: "Model",
        dictionary: Dictionaries,
        nested: bool,
        accept_at: float,
    ) -> list[list[LinkedSpan]]:
        if not tagger._finds_spans:
            return self._match(texts, dictionary, nested, accept_at)
        if tagger._saved.finder or getattr(tagger._network.task, "join_matches", False):
            return self._find_mentions(texts, tagger, dictionary, nested, accept_at)
        tagged = self._tag_and_link(texts, tagger, dictionary, accept_at)
        if not nested:
            return tagged
        return list(map(with_inner_spans, tagged, self._match(texts, dictionary, True, accept_at)))

    def _match(
        self, texts: list[str], dictionary: Dictionaries, nested: bool, accept_at: float
    ) -> list[list[LinkedSpan]]:
        matcher = self._dictionaries.matcher(dictionary)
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
        [type] = tagger._network.labels or [MATCHED_TYPE]
        with open_finder(self, tagger, dictionary) as finder:
            return [
                matched_spans(text, found, accept_at, type)
                for batch in _batches(texts)
                for text, found in zip(batch, finder.find(batch, nested), strict=True)
            ]

    def _tag_and_link(
        self, texts: list[str], tagger: "Model", dictionary: Dictionaries, accept_at: float
    ) -> list[list[LinkedSpan]]:
        tokenize, linked = tagger._encoder.tokenizer.pieces, list[list[LinkedSpan]]()
        with open_linker(self, dictionary, None, accept_at) as linker:
            for batch in _batches(texts):
                with tagger._inference_mode():
                    found = tagger._network.find_spans(batch)
                linked += linked_spans(batch, found, tokenize, linker, accept_at)
        return linked


@contextmanager
def open_linker(
    model: Model, dictionary: Dictionaries, pooling: Pooling | None, accept_at: float | None = None
) -> Iterator["OpenLinker"]:
    """Yields the model's linker for a dictionary. With `accept_at`, it is calibrated first."""
    if accept_at is not None:
        _checked_accept_at(accept_at)
    with model._inference_mode():
        linker = model._linkers.get(dictionary, _checked_pooling(pooling))
        if accept_at:
            linker.warn_if_unreachable(accept_at)
        yield linker


@contextmanager
def open_finder(model: Model, tagger: Model, dictionary: Dictionaries) -> Iterator["MentionFinder"]:
    """Yields the finder that has the mentions adapter of `tagger`, and the linker of `model`."""
    matcher = model._dictionaries.matcher(dictionary)
    with open_linker(model, dictionary, None) as linker:
        yield tagger._network.finder(matcher, linker)


def _batches(items: list[Any], size: Callable[[Any], int] = len) -> Iterator[list[Any]]:
    return counted(in_batches(items, size), len(items))


def _warn_if_no_match_is_accepted(accept_at: float) -> None:
    if accept_at > EQUAL_NAME_CONFIDENCE:
        warn_once(
            f"A matched name has a confidence of at most {EQUAL_NAME_CONFIDENCE:.0%}, so none is "
            "accepted. Ask for less."
        )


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
