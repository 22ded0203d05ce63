"""Defines the baseline, which uses `adapters` as its examples do, on padded batches.

Its attention is SDPA. If it `unpads`, it has the kernels that our layers use on a GPU.
"""

from functools import cached_property
from typing import Any

import adapters
import numpy as np
import torch
from adapters import SeqBnConfig
from adapters.composition import Fuse
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM

from benchmarks.flash import layer_windows, unpadded_attention
from keblm_ray.model.batch import Batch, MicroBatch
from keblm_ray.model.device import autocast, to_device
from keblm_ray.runs.stage import Stage


class Stock:
    """Trains what the stage's `Learner` trains. Only its masked-LM loss is other code."""

    def __init__(self, stage: Stage, device: torch.device, unpads: bool = False) -> None:
        self.stage, self.device, self.unpads = stage, device, unpads
        self.model = AutoModelForMaskedLM.from_pretrained(
            stage.backbone.name, attn_implementation="sdpa"
        )
        adapters.init(self.model)
        names = [adapter.name for adapter in stage.adapters or [stage]]
        for name in names:
            self.model.add_adapter(name, SeqBnConfig(reduction_factor=stage.reduction_factor))
        if stage.adapters:
            self.model.add_adapter_fusion(Fuse(*names), "dynamic")
            self.model.train_adapter_fusion(Fuse(*names))
            self.model.get_output_embeddings().bias.requires_grad_(True)
        else:
            self.model.train_adapter(stage.name)
            for name in stage.backbone.architecture.masked_lm_head:
                self.model.get_submodule(name).requires_grad_(False)

        self.is_masked = stage.objective.loss.masked_share > 0
        self.head = (
            nn.Identity()
            if self.is_masked
            else stage.objective.loss.head(self.model, stage.backbone)
        )
        self.fused = nn.ModuleDict({"model": self.model, "head": self.head}).to(device).train()

    def loss(self, micro: MicroBatch) -> Tensor:
        batch, objective = micro.batch, self.stage.objective
        with autocast(self.device, objective.precision):
            if not self.is_masked:
                forward = self.words if objective.finds_mentions else self.first_tokens
                return objective.loss(forward, self.head, batch)
            labels = np.full(len(batch.ids), -100)
            labels[batch.rows] = batch.labels
            loss = self.run(self.model, batch, labels=self._padded(batch, labels, -100)).loss
        if self.stage.adapters:
            loss = loss + self.model.base_model.get_fusion_regularization_loss()
        return loss

    def first_tokens(self, batch: Batch) -> Tensor:
        return self.run(self.model.base_model, batch).last_hidden_state[:, 0]

    def words(self, batch: Batch) -> Tensor:
        real = np.arange(batch.lengths.max()) < batch.lengths[:, None]
        slots = to_device(np.flatnonzero(real)[batch.rows], self.device)
        hidden = self.run(self.model.base_model, batch).last_hidden_state
        return hidden.flatten(0, 1).index_select(0, slots)

    def run(self, model: nn.Module, batch: Batch, **inputs: Tensor) -> Any:
        """Returns the output of the model, or of its base, on the padded batch."""
        inputs["input_ids"] = self._padded(batch, batch.ids, 0)
        inputs["attention_mask"] = self._padded(batch, np.ones_like(batch.ids), 0)
        if not self.unpads:
            return model(**inputs)
        with unpadded_attention(batch, self._windows, self.device):
            return model(**inputs)

    @cached_property
    def _windows(self) -> list[int | None]:
        return layer_windows(self.model)

    def _padded(self, batch: Batch, values: np.ndarray, padding: int) -> Tensor:
        real = np.arange(batch.lengths.max()) < batch.lengths[:, None]
        padded = np.full(real.shape, padding)
        padded[real] = values
        return to_device(padded, self.device)
