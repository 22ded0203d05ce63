"""What the loop trains: an adapter, the fusion or the whole model. None needs Ray or DeepSpeed."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import safetensors.torch
import torch
from adapters import SeqBnConfig
from adapters.composition import Fuse
from torch import Tensor, nn
from transformers import PreTrainedModel

from keblm_ray.data.batches import new_tokens
from keblm_ray.errors import StageError
from keblm_ray.model.batch import Batch, Forward, Part
from keblm_ray.model.device import autocast, hold_in_bf16, uses_bf16
from keblm_ray.model.encoder import Route, fastest_encoder
from keblm_ray.model.fusion import fusion_penalty
from keblm_ray.model.heads import hold_decoder_in_bf16
from keblm_ray.model.loading import load_model
from keblm_ray.model.mixture import fusion_weights
from keblm_ray.model.parameters import copy_weights, load_weights, set_dropout, trainable
from keblm_ray.model.pretraining import load_whole, own_heads
from keblm_ray.objectives.consolidation import Consolidation
from keblm_ray.objectives.joint import Joint
from keblm_ray.objectives.triples import Triples
from keblm_ray.stage import Mixture, Scores, Stage

HeldOut = dict[str, list[Batch]]
SAMPLE = 2048
"""The tokens of each kind of input over which the fusion's weights are averaged."""


class Learner(ABC):
    """A stage's model and head, as they are before training."""

    def __init__(
        self,
        stage: Stage,
        device: torch.device,
        model: PreTrainedModel,
        head: nn.Module,
        route: Route,
    ) -> None:
        self.stage, self.device = stage, device
        self.model, self.head, self.route = model, head, route
        self.modules = nn.ModuleDict({"model": self.model, "head": self.head})
        self.modules.to(device).train()
        settings = stage.objective
        if settings.dropout is not None:
            set_dropout(self.modules, settings.dropout)
        self.encoder = fastest_encoder(
            self.model, stage.backbone, settings.compile, settings.activation_checkpointing
        )
        self.forward = self.encoder.training(self.route)

    @property
    def weights(self) -> dict[str, nn.Parameter]:
        """Exactly what trains."""
        return trainable(self.modules)

    def loss(self, part: Part) -> Tensor:
        """The part's mean loss."""
        with autocast(self.device, self.stage.objective.precision):
            return self._loss(part)

    @abstractmethod
    def before(self, held_out: HeldOut) -> Scores:
        """The bare backbone's scores, with the head as it was before training."""

    @abstractmethod
    def after(self, held_out: HeldOut) -> Scores: ...

    @abstractmethod
    def save(self) -> None: ...

    def describe(self, held_out: HeldOut) -> None:  # noqa: B027
        """Store what else the report says about the trained stage."""

    def _loss(self, part: Part) -> Tensor:
        return self.stage.objective.loss(self.forward, self.head, part.batch)

    def _score(self, stage: Stage, route: Route, head: nn.Module, held_out: HeldOut) -> float:
        with self._scoring(route) as forward:
            return stage.objective.score(forward, head, held_out[stage.name])

    @contextmanager
    def _scoring(self, route: Route) -> Iterator[Forward]:
        def checked(batch: Batch) -> Tensor:
            hidden = forward(batch)
            if not hidden.isfinite().all():  # A ranking would make a plausible score of these.
                raise StageError("its outputs on held-out data are not finite. Try a lower lr.")
            return hidden

        with torch.no_grad(), autocast(self.device, self.stage.objective.precision):
            forward = self.encoder.inference(route)
            self.head.eval()
            yield checked
            self.head.train()

    def _save_head(self, head: nn.Module) -> None:
        if weights := copy_weights(trainable(head)):
            self.stage.head_file.write_bytes(safetensors.torch.save(weights))


class FrozenLearner(Learner):
    """New modules train in a frozen backbone."""

    def __init__(self, stage: Stage, device: torch.device) -> None:
        self.stage, self.device, self.model = stage, device, load_model(stage.backbone)
        self.bf16 = uses_bf16(device, stage.objective.precision)
        if self.bf16:
            hold_in_bf16(self.model.base_model)
        head, route = self._initial_head(stage), self._add_modules()
        # Routes are chosen for each call, so none may be active by default.
        self.model.set_active_adapters(None)
        # The library leaves the model's own head trainable. Ours is a copy.
        for name, module in self.model.named_children():
            if name != self.model.base_model_prefix:
                module.requires_grad_(False)
        super().__init__(stage, device, self.model, head, route)

    def before(self, held_out: HeldOut) -> Scores:
        score = self._score(self.stage, None, self._initial_head(self.stage), held_out)
        return {self.stage.objective.metric: score}

    def after(self, held_out: HeldOut) -> Scores:
        score = self._score(self.stage, self.route, self.head, held_out)
        return {self.stage.objective.metric: score}

    def save(self) -> None:
        with self.stage.weights.uploading() as folder:
            self._save_modules(str(folder))
        self._save_head(self.head)

    @abstractmethod
    def _add_modules(self) -> Route:
        """Add what the stage trains to the model, and freeze the rest."""

    @abstractmethod
    def _save_modules(self, folder: str) -> None: ...

    def _initial_head(self, stage: Stage) -> nn.Module:
        torch.manual_seed(stage.seed)
        head = stage.objective.head(self.model, stage.backbone)
        if self.bf16:
            hold_decoder_in_bf16(head, self.model)
        return head.to(self.device)


class AdapterLearner(FrozenLearner):
    def _add_modules(self) -> Route:
        config = SeqBnConfig(reduction_factor=self.stage.reduction_factor)
        self.model.add_adapter(self.stage.name, config)
        self.model.train_adapter(self.stage.name)
        return self.stage.name

    def _save_modules(self, folder: str) -> None:
        self.model.save_adapter(folder, self.stage.name, with_head=False, use_safetensors=True)


class FusionLearner(FrozenLearner):
    def before(self, held_out: HeldOut) -> Scores:
        """Each adapter has already measured the backbone on its own metric."""
        inherited = {
            self.stage.metric_key(adapter): adapter.result().before[adapter.objective.metric]
            for adapter in self.stage.adapters
        }
        return inherited | super().before(held_out)

    def after(self, held_out: HeldOut) -> Scores:
        """Each adapter's metric through the fusion, with that adapter's own head."""
        fused = {
            self.stage.metric_key(adapter): self._score(
                adapter, self.route, self._head_of(adapter), held_out
            )
            for adapter in self.stage.adapters
        }
        return fused | super().after(held_out)

    def describe(self, held_out: HeldOut) -> None:
        assert isinstance(self.route, Fuse)
        with autocast(self.device, self.stage.objective.precision):
            weights = {
                name: fusion_weights(self.model, self.route, batches[0].in_parts(SAMPLE)[0])
                for name, batches in held_out.items()
            }
        means = {name: own.mean(1).tolist() for name, own in weights.items()}
        Mixture(adapters=list(self.route), weights=means).write(Mixture.file(self.stage.folder))

    def _add_modules(self) -> Route:
        for adapter in self.stage.adapters:
            with adapter.weights.downloaded() as folder:
                self.model.load_adapter(str(folder), with_head=False, use_safetensors=True)
        fusion = Fuse(*(adapter.name for adapter in self.stage.adapters))
        self.model.add_adapter_fusion(fusion, "dynamic")
        self.model.train_adapter_fusion(fusion)
        self._values = [
            weight
            for name, weight in trainable(self.model).items()
            if name.endswith("value.weight")
        ]
        return fusion

    def _save_modules(self, folder: str) -> None:
        self.model.save_adapter_fusion(folder, self.route, use_safetensors=True)

    def _loss(self, part: Part) -> Tensor:
        penalty = fusion_penalty(self._values)
        if part.teacher is None:
            return super()._loss(part) + penalty
        teacher = self.encoder.inference(self.stage.adapters[part.teacher].name)(part.batch)
        assert isinstance(self.stage.objective, Consolidation)
        return self.stage.objective.replay_loss(self.forward(part.batch), teacher) + penalty

    def _head_of(self, adapter: Stage) -> nn.Module:
        head = self._initial_head(adapter)
        if trainable(head):
            load_weights(trainable(head), safetensors.torch.load(adapter.head_file.read_bytes()))
        return head


class JointLearner(Learner):
    def __init__(self, stage: Stage, device: torch.device) -> None:
        model = load_whole(stage.backbone, new_tokens(stage))
        torch.manual_seed(stage.seed)
        heads = own_heads(model) | {"triples": Triples().head(model, stage.backbone)}
        super().__init__(stage, device, model, nn.ModuleDict(heads), None)

    def before(self, held_out: HeldOut) -> Scores:
        return JointLearner(self.stage, self.device).after(held_out)

    def after(self, held_out: HeldOut) -> Scores:
        stage, head = self.stage, self.head
        assert isinstance(stage.objective, Joint)
        with self._scoring(None) as forward:
            scores = stage.objective.scores(forward, head, held_out[stage.name])
        if triples := stage.knowledge:
            own = head.get_submodule("triples")
            scores[triples.objective.metric] = self._score(triples, None, own, held_out)
        return scores

    def save(self) -> None:
        with self.stage.weights.uploading() as folder:
            self.model.save_pretrained(folder)
        if self.stage.knowledge:
            self._save_head(self.head.get_submodule("triples"))


def make_learner(stage: Stage, device: torch.device) -> Learner:
    if isinstance(stage.objective, Joint):
        return JointLearner(stage, device)
    return (FusionLearner if stage.adapters else AdapterLearner)(stage, device)
