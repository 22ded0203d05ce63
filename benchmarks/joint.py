"""Defines the joint step's batches and its baseline, a padded `BertForPreTraining`."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import BertForPreTraining

from benchmarks.lengths import Lengths
from benchmarks.stock import Stock
from benchmarks.workloads import Workload, text_and_triples
from keblm_ray.model.batch import Batch, MicroBatch
from keblm_ray.model.device import autocast, to_device
from keblm_ray.objectives.joint import Joint, Kind, with_pair_rows
from keblm_ray.runs.stage import Stage


def joint_workload(stage: Stage, lengths: Lengths, batch_size: int, steps: int) -> Workload:
    joint, tokenizer = Joint(batch_size=batch_size), stage.backbone.tokenizer
    assert joint.triples is not None
    text = Workload.of(lengths["pairs"], joint.examples_per_step, steps, tokenizer, masked=True)
    facts = Workload.of(lengths["triples"], joint.triples.batch_size, steps, tokenizer, False)

    def mixed(pairs: Batch, triples: Batch) -> Batch:
        pairs = with_pair_rows(pairs, np.arange(len(pairs.lengths)) % 2)
        return joint.mix(pairs, replace(triples, labels=np.arange(len(triples.rows)) % 2))

    return Workload(
        list(map(mixed, text.drawn, facts.drawn)), list(map(mixed, text.grouped, facts.grouped))
    )


class StockJoint(Stock):
    """Trains the joint baseline. With `apart`, triples get a separate pass with less padding."""

    def __init__(
        self, stage: Stage, device: torch.device, apart: bool = False, unpads: bool = False
    ) -> None:
        self.stage, self.device, self.apart, self.unpads = stage, device, apart, unpads
        self.model = BertForPreTraining.from_pretrained(
            stage.backbone.name, attn_implementation="sdpa"
        )
        self.head = nn.ModuleDict({"triples": nn.Linear(stage.backbone.shape.width, 2)})
        self.fused = nn.ModuleDict({"model": self.model, "head": self.head}).to(device).train()

    def loss(self, micro: MicroBatch) -> Tensor:
        passes = text_and_triples(micro.batch) if self.apart else [micro.batch]
        with autocast(self.device, self.stage.objective.precision):
            return torch.stack([loss for batch in passes for loss in self._losses(batch)]).sum()

    def _losses(self, batch: Batch) -> list[Tensor]:
        assert batch.kinds is not None
        output, losses = self.run(self.model.bert, batch), []
        is_first = batch.kinds != Kind.WORDS

        def on_texts(kind: Kind, logits: Tensor) -> Tensor:
            labels = np.where(batch.kinds == kind, batch.labels, -100)[is_first]
            return cross_entropy(logits, to_device(labels, self.device))

        if Kind.PAIRS in batch.kinds:
            words, classes = self.model.cls(output.last_hidden_state, output.pooler_output)
            labels = np.full(len(batch.ids), -100)
            labels[batch.rows[~is_first]] = batch.labels[~is_first]
            targets = self._padded(batch, labels, -100).flatten()
            losses += [
                4 * cross_entropy(words.flatten(0, 1), targets),
                on_texts(Kind.PAIRS, classes),
            ]
        if Kind.TRIPLES in batch.kinds:
            logits = self.head.get_submodule("triples")(output.last_hidden_state[:, 0])
            losses.append(on_texts(Kind.TRIPLES, logits))
        return losses
