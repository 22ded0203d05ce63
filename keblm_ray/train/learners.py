"""Builds what the loop trains: an adapter, the fusion or the whole model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from keblm_ray.data.batches import make_steps, new_tokens
from keblm_ray.model.batch import Batch, Forward, MicroBatch
from keblm_ray.model.device import autocast, half_type, hold_in_half
from keblm_ray.model.encoder import NotFiniteError, hold_decoder_in_half
from keblm_ray.model.fused import (
    ADAPTER_WEIGHTS,
    BACKBONE,
    FUSION,
    FUSION_WEIGHTS,
    USABLE_COSINE,
    FusedModel,
    LayerProducts,
)
from keblm_ray.model.fusion import fusion_penalty, make_plain_mean
from keblm_ray.model.huggingface import load_for_pretraining, load_masked_lm
from keblm_ray.model.loader import build_model
from keblm_ray.model.saving import save_route
from keblm_ray.model.weights import load_trained, save_trained, trainable
from keblm_ray.objectives.base import HELD_OUT_TOKENS
from keblm_ray.runs.stage import MIXTURE, Mixture, Progress, Scores, Stage
from keblm_ray.store import Location
from keblm_ray.tasks.evaluator import Evaluator
from keblm_ray.train.divergence import divergence
from keblm_ray.train.engine import TrainStep

HeldOut = dict[str, list[Batch]]
"""It has the held-out batches of each dataset, by name."""
FUSION_SAMPLE_TOKENS = 2048
"""The fusion's weights are averaged over so many tokens of each kind of input."""
PROVEN_COSINE = 0.996
"""MiniLM's outputs in 8 bits have 0.998 to the exact ones, and its recipes score as well that way.
BERT-base's have 0.991, and none of its recipes has been compared."""
PROBE_SHARE, PROBE_TOKENS = 0.2, 500_000
"""A linear probe learns from that share of the stage's steps, or fewer if they have more tokens."""
PROBE_EPOCHS, PROBE_LR = 10, 3e-3


class Learner(ABC):
    """Holds a stage's fused model, and computes its loss and its scores."""

    def __init__(self, stage: Stage, device: torch.device, was_int8: bool | None = None) -> None:
        """A stage that resumes says whether it `was_int8`. A new timing might decide otherwise."""
        self.was_int8 = was_int8
        self.stage, self.device, settings = stage, device, stage.objective
        self.fused = self._assemble().train()
        self.fused.compile_layers = bool(settings.compile)
        self.fused.recompute_layers = settings.activation_checkpointing
        self.fused.set_dropout(settings.dropout)
        self.fused.training_products = self._int8_products()

    @property
    def may_round(self) -> bool:
        """Says whether the stage's keys allow 8 bits on this device."""
        settings, is_cpu = self.stage.objective, self.device.type == "cpu"
        # A GPU's rounding costs more than it saves unless it is compiled, and a CPU's cannot be.
        suits = {"auto": is_cpu and not settings.compile, True: is_cpu or settings.compile}
        return bool(suits.get(settings.int8))

    def _int8_products(self) -> LayerProducts:
        settings, is_cpu = self.stage.objective, self.device.type == "cpu"
        if not self.may_round or self.was_int8 is False:
            return {}
        least = PROVEN_COSINE if settings.int8 == "auto" else USABLE_COSINE
        dtype = half_type(self.device, settings.precision)
        # A GPU fuses the rounding with its neighbours, so `fit_to_device` times whole passes.
        is_timed = is_cpu and not self.was_int8
        return self.fused.int8_products(dtype, trains=True, least_cosine=least, is_timed=is_timed)

    @abstractmethod
    def _assemble(self) -> FusedModel:
        """Builds the model, with exactly what the stage trains unfrozen."""

    @property
    def weights(self) -> dict[str, nn.Parameter]:
        return trainable(self.fused)

    def set_compiling(self, compiles: bool) -> None:
        """Turns `torch.compile` on or off, for the layers and for the objective's loss."""
        self.fused.compile_layers = compiles
        self.stage = self.stage.with_settings(compile=compiles)

    def loss(self, micro: MicroBatch) -> Tensor:
        with self.arithmetic():
            return self._loss(micro)

    def arithmetic(self) -> torch.autocast:
        return autocast(self.device, self.stage.objective.precision)

    def before(self, held_out: HeldOut, done: Progress) -> Scores:
        """Scores the bare backbone, with its own head, or else with one that is fitted to it."""
        head = self._initial_head(self.stage, self.fused.model)
        if self.stage.objective.loss.has_new_head(self.stage.backbone):
            _fit_probe(self.stage, done, partial(self.fused, route=BACKBONE), head)
        return self._scores(self.stage, BACKBONE, head, held_out)

    def after(self, held_out: HeldOut) -> Scores:
        """Scores the model as it now is."""
        return self._scores(self.stage, self.fused.route, self.fused.head, held_out)

    def task_scores(self, tasks: Sequence[Evaluator], route: str | None = None) -> Scores:
        """Returns the main score of each task, under the key `task/metric`."""
        encoder = replace(self.fused.encoder(), forward=partial(self.fused, route=route))
        scores = {}
        try:
            for task in tasks:
                with self._scoring():
                    metrics = task.evaluate(encoder, self.stage.pooling)
                scores[f"{task.name}/{task.main_metric}"] = metrics[task.main_metric]
        except NotFiniteError:
            problem = "its outputs on a task are not finite"
            raise divergence(problem, self.stage, self.device) from None
        return scores

    def task_scores_before(self, tasks: Sequence[Evaluator]) -> Scores:
        return self.task_scores(tasks, BACKBONE)

    def describe(self, held_out: HeldOut) -> None:  # noqa: B027
        """Stores what else the report says about the trained stage."""

    def save(self) -> None:
        save_route(self.fused, self.fused.route, self.stage.weights)
        save_trained(self.stage.objective.loss.saved_head(self.fused.head), self.stage.head_file)

    def _loss(self, micro: MicroBatch) -> Tensor:
        return self.stage.objective.loss(self._forward_of(micro), self.fused.head, micro.batch)

    def _forward_of(self, micro: MicroBatch) -> Forward:
        """Returns the forward pass. If gradients cannot accumulate, it recomputes in parts."""
        settings = self.stage.objective
        most = settings.micro_batch_size or micro.examples
        if settings.accumulates or micro.examples <= most:
            return self.fused
        return partial(self.fused.in_parts, texts=len(micro.batch.lengths) // micro.examples * most)

    def _scores(self, stage: Stage, route: str, head: nn.Module, held_out: HeldOut) -> Scores:
        def checked(batch: Batch) -> Tensor:
            hidden = self.fused(batch, route)
            if not hidden.isfinite().all():  # A ranking would make a plausible score of these.
                problem = "its outputs on held-out data are not finite"
                raise divergence(problem, self.stage, self.device)
            return hidden

        with self._scoring():
            datasets = (held_out[dataset.name] for dataset in stage.datasets)
            return stage.objective.scores(checked, head.eval(), *datasets)

    @contextmanager
    def _scoring(self) -> Iterator[None]:
        self.fused.eval()
        try:
            with torch.no_grad(), self.arithmetic():
                yield
        finally:
            self.fused.train()

    def _frozen_backbone(self) -> PreTrainedModel:
        model = load_masked_lm(self.stage.backbone)
        if dtype := half_type(self.device, self.stage.objective.precision):
            hold_in_half(model.base_model, dtype)
        return model

    def _starting_head(self, model: PreTrainedModel) -> nn.Module:
        head, start = self._initial_head(self.stage, model), self.stage.start
        if start and start.head:
            load_trained(head, start.head)
        return head

    def _initial_head(self, stage: Stage, model: PreTrainedModel) -> nn.Module:
        torch.manual_seed(stage.seed)
        head = stage.objective.loss.head(model, stage.backbone)
        if dtype := half_type(self.device, self.stage.objective.precision):
            hold_decoder_in_half(head, model, dtype)
        return head.to(self.device)


class AdapterLearner(Learner):
    """Trains one adapter on the frozen backbone."""

    def _assemble(self) -> FusedModel:
        stage, model = self.stage, self._frozen_backbone()
        head = self._starting_head(model)
        adapters = {stage.name: stage.start.weights if stage.start else stage.reduction_factor}
        fused = build_model(model, head, stage.backbone, self.device, adapters)
        fused.unfreeze(ADAPTER_WEIGHTS)
        if stage.objective.starts_as_the_backbone and not stage.start:
            for name, weight in trainable(model).items():
                if ".adapter_up." in name:
                    nn.init.zeros_(weight)
        return fused


class FusionLearner(Learner):
    """Trains the fusion of frozen adapters."""

    def _assemble(self) -> FusedModel:
        stage, model = self.stage, self._frozen_backbone()
        head = self._starting_head(model)
        adapters = {adapter.name: adapter.weights for adapter in stage.adapters}
        fusion: Location | Literal["new"] = stage.start.weights if stage.start else "new"
        fused = build_model(model, head, stage.backbone, self.device, adapters, fusion)
        fused.unfreeze(FUSION_WEIGHTS)
        weights = trainable(model)
        self._values = [w for name, w in weights.items() if name.endswith("value.weight")]
        if not stage.objective.learns_fusion:
            model.requires_grad_(False)
            make_plain_mean(weights)
        return fused

    def _loss(self, micro: MicroBatch) -> Tensor:
        penalty = fusion_penalty(self._values)
        if micro.teacher is None:
            return super()._loss(micro) + penalty
        adapter = self.stage.adapters[micro.teacher]
        distillation = self.stage.objective.replay_of(adapter.objective).distillation
        if distillation is None:
            forward = self._forward_of(micro)
            return adapter.objective.loss(forward, nn.Identity(), micro.batch) + penalty
        with torch.no_grad():
            teacher = self.fused(micro.batch, adapter.name)
        return distillation(self.fused(micro.batch), teacher) + penalty

    def before(self, held_out: HeldOut, done: Progress) -> Scores:
        """Adds the scores of the backbone that each adapter has measured on its own metric."""
        inherited = {
            self.stage.metric_key(adapter): adapter.result().before[adapter.objective.metric]
            for adapter in self.stage.adapters
        }
        if finder := self.stage.finder:
            inherited |= finder.result().before
        return inherited | super().before(held_out, done)

    def after(self, held_out: HeldOut) -> Scores:
        """Adds each adapter's metric through the fusion, with that adapter's own head."""
        scores = {}
        for adapter in self.stage.adapters:
            head = self._initial_head(adapter, self.fused.model)
            load_trained(head, adapter.head_file)
            measured = self._scores(adapter, FUSION, head, held_out)
            scores[self.stage.metric_key(adapter)] = measured[adapter.objective.metric]
        if finder := self.stage.finder:
            scores |= finder.result().after
        return scores | super().after(held_out)

    def describe(self, held_out: HeldOut) -> None:
        adapters, means = list(self.fused.adapters), {}
        with self._scoring():
            for name, batches in held_out.items():
                sample = batches[0].in_chunks(FUSION_SAMPLE_TOKENS)[0]
                every_token = replace(sample, rows=np.arange(len(sample.ids)))
                means[name] = self.fused.fusion_weights(every_token).mean(1).tolist()
        Mixture(adapters=adapters, weights=means).write(self.stage.folder / MIXTURE)


class BackboneLearner(Learner):
    """Trains the whole backbone. For the scores before training, it loads the backbone again."""

    def _assemble(self) -> FusedModel:
        stage = self.stage
        model = load_for_pretraining(stage.backbone, new_tokens(stage))
        torch.manual_seed(stage.seed)
        head = stage.objective.loss.head(model, stage.backbone)
        return build_model(model, head, stage.backbone, self.device, adapters={}).requires_grad_()

    def before(self, held_out: HeldOut, done: Progress) -> Scores:
        return BackboneLearner(self.stage, self.device).after(held_out)

    def task_scores_before(self, tasks: Sequence[Evaluator]) -> Scores:
        return BackboneLearner(self.stage, self.device).task_scores(tasks) if tasks else {}


def make_learner(stage: Stage, device: torch.device, was_int8: bool | None = None) -> Learner:
    if stage.objective.trains_backbone:
        return BackboneLearner(stage, device)
    return (FusionLearner if stage.adapters else AdapterLearner)(stage, device, was_int8)


def _fit_probe(stage: Stage, done: Progress, backbone: Forward, head: nn.Module) -> None:
    """Fits a new head to the bare backbone, by the stage's own loss.

    A random head would score below chance, and flatter any adapter. The backbone is frozen, so it
    reads each batch only once.
    """
    weights, objective = trainable(head), stage.objective
    optimizer = torch.optim.Adam(weights.values(), fused=True)
    with torch.no_grad(), autocast(next(iter(weights.values())).device, objective.precision):
        sample = [(batch, backbone(batch)) for batch in _probe_batches(stage, done)]
    step = TrainStep(weights, optimizer, objective.precision, clip=0)
    updates = sample * PROBE_EPOCHS
    for number, (batch, hidden) in enumerate(updates):
        loss = partial(objective.loss, _cached_forward(hidden), head.eval(), batch)
        step.run([loss], PROBE_LR * (1 - number / len(updates)))


def _probe_batches(stage: Stage, done: Progress) -> Iterator[Batch]:
    """Yields the stage's first batches, in parts that one worker can hold."""
    steps = math.ceil(done.step * min(PROBE_SHARE, PROBE_TOKENS / done.tokens))
    for step in make_steps(stage, 0, steps):
        if step.teacher is None:
            parts = min(step.examples, math.ceil(len(step.batch.ids) / HELD_OUT_TOKENS))
            yield from (micro.batch for micro in step.split(parts))


def _cached_forward(hidden: Tensor) -> Forward:
    return lambda batch: hidden
