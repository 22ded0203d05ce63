"""Holds all of a `Model` that needs torch: its layers, its head and its linkers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import nn

from keblm_ray.config.training import InferencePrecision
from keblm_ray.errors import InputError, without_secrets
from keblm_ray.inference.dictionaries import ModelDictionaries, changed_since_loading
from keblm_ray.inference.linkers import Linkers, OpenLinker
from keblm_ray.inference.mentions import MentionFinder
from keblm_ray.inference.predicting_tasks import PairTask, SpanTask
from keblm_ray.inference.results import Label
from keblm_ray.inference.spans import Span
from keblm_ray.linking.matcher import Matcher
from keblm_ray.model.device import autocast, choose_device, half_type
from keblm_ray.model.encoder import Encoder, NotFiniteError
from keblm_ray.model.finding import FoundModel
from keblm_ray.model.fused import FusedModel
from keblm_ray.model.loader import SavedModel
from keblm_ray.model.manifest import TASK_HEAD, TaskEntry
from keblm_ray.model.weights import load_trained
from keblm_ray.tasks.base import TASKS, TrainableTask
from keblm_ray.tasks.examples import Passage


class Network:
    """Reads a model's weights onto a device, and runs them."""

    def __init__(
        self, saved: SavedModel, device: torch.device, precision: InferencePrecision
    ) -> None:
        self.saved, self._precision = saved, precision
        tuned = saved.manifest.finetuned
        self.labels = tuned.labels if tuned else []
        self.task = _stored_task(tuned, saved.name) if tuned else None
        with torch.random.fork_rng(devices=[]):  # New layers draw from the caller's random state.
            width = saved.backbone.shape.width
            head = self.task.head(width, self.labels) if self.task else nn.Identity()
            self.fused = saved.load(head, device)
        if head.state_dict():
            load_trained(head, saved / TASK_HEAD)
        self.encoder = self._encoder_of(self.fused)
        self._weights = saved.fingerprint  # Its folder may later hold another model.
        half = None if precision == "int8" else half_type(device, precision)
        if rounding := torch.int8 if self.encoder.is_int8 else half:
            self._weights += "-" + str(rounding).removeprefix("torch.")  # It has other vectors.

    @classmethod
    def read(
        cls, name: str, found: FoundModel | None, device: str | None, precision: InferencePrecision
    ) -> Self:
        """Reads the model of this name. If it was `found` earlier, it must still be that one."""
        chosen = choose_device(device)
        saved = SavedModel.from_pretrained(found.path if found else name, key="model")
        saved = replace(saved, name=without_secrets(name))
        if found and not found.is_still(saved.model_folder):
            raise changed_since_loading(saved.name)
        return cls(saved, chosen, precision)

    def linkers(self, dictionaries: ModelDictionaries) -> Linkers:
        settings = self.task.linker_settings if self.task else None
        return Linkers(self.saved, dictionaries, self.encoder, settings, self._weights)

    @cached_property
    def mention_encoder(self) -> Encoder:
        """Loads the adapter that finds mentions, unless the whole model is a tagger."""
        if not (finder := self.saved.finder):
            return self.encoder
        from keblm_ray.objectives.mentions import mention_head  # No other command needs it.

        assert finder.finder_head is not None
        with torch.random.fork_rng(devices=[]):
            fused = finder.load(mention_head(finder.backbone), self.fused.device)
        load_trained(fused.head, finder.finder_head)
        return self._encoder_of(fused)

    def _encoder_of(self, fused: FusedModel) -> Encoder:
        """Gives only the layers the precision. Heads and searches stay in float32."""
        if self._precision == "int8":
            return fused.encoder(int8=True)
        forward = autocast(fused.device, self._precision)(fused.forward)
        return replace(fused.encoder(), forward=forward)

    def finder(self, matcher: Matcher, linker: OpenLinker) -> MentionFinder:
        return MentionFinder(self.mention_encoder, matcher, linker)

    def find_spans(self, texts: list[str]) -> list[list[Span]]:
        assert isinstance(self.task, SpanTask)
        passages = [Passage.of_text("", "", text, []) for text in texts]
        found = self.task.spans_in(passages, self.encoder, self.labels)
        return [
            [Span(start=at, end=end, type=type, text=text[at:end]) for at, end, type in spans]
            for text, spans in zip(texts, found, strict=True)
        ]

    def label_pairs(self, pairs: list[tuple[str, str]]) -> Iterator[Label]:
        assert isinstance(self.task, PairTask)
        rows = self.task.logits(pairs, self.encoder).softmax(1).tolist()
        for pair, row in zip(pairs, rows, strict=True):
            by_label = dict(zip(self.labels, row, strict=True)) if "".join(pair).strip() else {}
            best = max(by_label, key=by_label.__getitem__, default=None)
            yield Label(label=best, probabilities=by_label)

    @contextmanager
    def inference_mode(self) -> Iterator[None]:
        """Turns off gradients and the caller's autocast, and names the model if it has diverged."""
        try:
            with torch.no_grad(), torch.autocast(self.fused.device.type, enabled=False):
                yield
        except NotFiniteError as error:
            raise InputError(f"{self.saved.name}: {error}.") from None


def _stored_task(entry: TaskEntry, model: str) -> TrainableTask:
    """Returns a model's task, with only the keys that predictions depend on."""
    kind = TASKS[entry.task]
    if not issubclass(kind, TrainableTask):
        raise InputError(f"model: {model} names the task {entry.task}, which trains no model.")
    settings: dict[str, Any] = entry.full_settings
    return kind.model_construct(**settings)
