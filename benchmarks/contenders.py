"""Builds the stages that the step benchmark times, and a step by us or by the baseline."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from benchmarks.backbones import save_random_bert
from benchmarks.stock import Stock
from keblm_ray.cluster.cost import Work, forward_work
from keblm_ray.model.batch import Batch, MicroBatch
from keblm_ray.model.device import autocast
from keblm_ray.model.loader import find_backbone
from keblm_ray.objectives.base import Objective
from keblm_ray.objectives.consolidation import Consolidation
from keblm_ray.objectives.joint import Joint
from keblm_ray.objectives.mentions import Mentions
from keblm_ray.objectives.presets import PRESETS
from keblm_ray.runs.examples import ExampleStore
from keblm_ray.runs.recipe import CONSOLIDATE, JOINT
from keblm_ray.runs.stage import Stage, StageDataset
from keblm_ray.store import Location
from keblm_ray.train.learners import Learner, make_learner
from keblm_ray.train.profiling import bytes_held

ADAPTERS = ("descriptions", "relations", "synonyms")

logging.getLogger("adapters").setLevel(logging.ERROR)  # "None are activated", at every set-up.


@dataclass(frozen=True)
class Contender:
    step: Callable[[Batch], Tensor]
    bytes_held: Callable[[], int]
    """It returns the bytes that stay in memory between steps: weights and optimizer state."""

    def run(self, batches: list[Batch]) -> None:
        for batch in batches:
            self.step(batch)


def random_stages(folder: Path, size: str, **settings: object) -> dict[str, Stage]:
    """Returns one stage of every kind, with a random backbone and no data."""
    backbone = find_backbone(save_random_bert(folder / "backbone", size))

    def stage(name: str, kind: type[Objective]) -> Stage:
        location, objective = Location.of(folder / name), kind.model_validate(settings)
        datasets = (StageDataset(name, objective, ExampleStore(location)),)
        return Stage(name, datasets, backbone, seed=0, reduction_factor=4, folder=location)

    adapters = {name: stage(name, PRESETS["keblm"][name]) for name in ADAPTERS}
    for adapter in adapters.values():
        make_learner(adapter, torch.device("cpu")).save()
    fused = replace(stage(CONSOLIDATE, Consolidation), adapters=tuple(adapters.values()))
    others = {"mentions": stage("mentions", Mentions), JOINT: stage(JOINT, Joint)}
    return {CONSOLIDATE: fused, **adapters, **others}


def whole(batch: Batch) -> MicroBatch:
    return MicroBatch(step=0, batch=batch, examples=len(batch.lengths), share=1)


def training(learner: Learner | Stock) -> Contender:
    """Returns a training step: forward, backward, any clipping, and fused AdamW."""
    weights = [weight for weight in learner.fused.parameters() if weight.requires_grad]
    adam, clip = torch.optim.AdamW(weights, lr=1e-5, fused=True), learner.stage.objective.clip

    def step(batch: Batch) -> Tensor:
        loss = learner.loss(whole(batch))
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(weights, clip)
        adam.step()
        adam.zero_grad()
        return loss.detach()

    def held() -> int:
        moments = [moment for state in adam.state.values() for moment in state.values()]
        return bytes_held([*learner.fused.state_dict().values(), *moments])

    return Contender(step, held)


def inference(learner: Learner | Stock) -> Contender:
    """Returns a step that computes each text's vector through the fused adapters.

    It is in 8 bits if the learner would train so.
    """
    precision = autocast(learner.device, learner.stage.objective.precision)
    forward: Callable[[Batch], Tensor]
    if isinstance(learner, Stock):
        learner.fused.eval()
        forward = learner.first_tokens
    else:
        forward = partial(learner.fused.eval(), products=learner.fused.training_products)

    def held() -> int:
        tensors = list(cast(Any, learner.fused.model).base_model.state_dict().values())
        if isinstance(learner, Learner):
            with torch.no_grad(), precision:
                for folded in learner.fused.fusion.folded(is_learning=False):
                    tensors += [*folded.down, *folded.query, folded.value]
        return bytes_held(tensors)

    return Contender(torch.no_grad()(precision(forward)), held)


def inference_work(stage: Stage, batch: Batch) -> Work:
    """Returns the work of one forward pass through a fusion that is already folded."""
    shape = stage.backbone.shape
    fusion = 3 * len(stage.adapters) * shape.width * (shape.width // stage.reduction_factor)
    return Work(len(batch.ids), 2 * forward_work(shape, batch, fusion))
