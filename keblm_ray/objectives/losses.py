"""Defines the losses that objectives share, each with the head that it needs and its cost."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.distributed as dist
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, normalize, pad

from keblm_ray.config.settings import Settings
from keblm_ray.model.backbone import Backbone, Shape
from keblm_ray.model.batch import Batch, Forward
from keblm_ray.model.device import any_rows, compiled, full_precision, to_device
from keblm_ray.model.encoder import copy_masked_lm_head
from keblm_ray.model.pooling import BARE, SentenceModules


class Loss(ABC):
    """Computes a loss from the hidden states at a batch's `rows`. By default it has no head."""

    in_batch_negatives: ClassVar[bool] = False
    """If set, it compares all examples of a step, over all workers, with each other."""
    masked_share: float = 0.0
    """At this share of the tokens, the head gives a logit for every word of the vocabulary."""

    @abstractmethod
    def __call__(self, forward: Forward, head: nn.Module, batch: Batch) -> Tensor:
        """Returns the mean loss of a micro-batch. The engine weighs micro-batches by their rows."""

    def head(self, model: nn.Module, backbone: Backbone) -> nn.Module:
        """Builds what reads the hidden states. Its parameters that require gradients train."""
        return nn.Identity()

    def has_new_head(self, backbone: Backbone) -> bool:
        """Returns whether `head` starts from random weights."""
        return False

    def saved_head(self, head: nn.Module) -> nn.Module:
        """Returns the part of the head that is not already saved with the model."""
        return head

    def head_products(self, shape: Shape, batch: Batch) -> int:
        """Returns the head's multiply-adds on a batch, if they are enough to count."""
        return 0


@dataclass(frozen=True)
class InfoNCELoss(Loss):
    """Computes symmetric InfoNCE with in-batch negatives (van den Oord et al. 2018).

    sentence-transformers calls it the multiple negatives ranking loss. A batch has each pair's two
    texts in turn, and a text's label is its concept.
    """

    in_batch_negatives = True
    scale: float
    modules: SentenceModules = BARE["mean"]
    """They make a text's vector of its rows."""

    def __call__(self, forward: Forward, head: nn.Module, batch: Batch) -> Tensor:
        vectors, concepts = unit_vectors(forward, [batch], self.modules)
        with torch.autocast(vectors.device.type, enabled=False):
            return info_nce(all_gather(vectors), all_gather(concepts), self.scale)


def info_nce(vectors: Tensor, concepts: Tensor, scale: float) -> Tensor:
    """Returns the mean loss of the unit `vectors` [2n, d] of n pairs, whose `concepts` are [2n].

    With S_ij the cosine of pair i's first text and pair j's second, the loss of that first text is
    −log(exp(scale·S_ii) / Σⱼ exp(scale·S_ij)), where j is i or any pair that shares no concept with
    it. A second text searches the first ones likewise.

    Texts of one side are not each other's negatives. A drug is more like other drugs than like the
    disease that it treats, and the quickest way to hide that would be to make all vectors alike.
    """
    pairs, ends = torch.arange(len(vectors) // 2, device=vectors.device), concepts.view(-1, 2)
    is_negative = (ends[:, None, :, None] != ends[None, :, None, :]).flatten(2).all(2)
    counts = is_negative | (pairs == pairs[:, None])
    logits = (scale * vectors[::2] @ vectors[1::2].T).where(counts, -torch.inf)
    return (cross_entropy(logits, pairs) + cross_entropy(logits.T, pairs)) / 2


class MultiSimilarity(Settings):
    """Holds the keys of the multi-similarity loss, which the linking task takes too."""

    alpha: PositiveFloat = 2
    """The multi-similarity loss's scale for positive pairs."""
    beta: PositiveFloat = 50
    """The same loss's scale for negative pairs."""
    base: float = 0.5
    """The cosine from which the loss measures both kinds of pair."""
    epsilon: NonNegativeFloat = 0.2
    """The margin by which the loss's miner picks hard pairs."""

    def multi_similarity(self, vectors: Tensor, labels: Tensor) -> Tensor:
        """Returns the mean loss of `vectors` [n, d], of which those with equal `labels` match.

        With cosines S, each anchor's loss over its hard positives and hard negatives is
        (1/α) log(1 + Σ exp(−α(S − base))) + (1/β) log(1 + Σ exp(β(S − base))).
        """
        unit = normalize(vectors)
        S = unit @ unit.T
        negative = labels[:, None] != labels
        positive = ~negative & ~torch.eye(len(S), dtype=torch.bool, device=S.device)

        nearest_negative = S.detach().where(negative, -torch.inf).amax(1, keepdim=True)
        farthest_positive = S.detach().where(positive, torch.inf).amin(1, keepdim=True)
        positive = positive & (S - self.epsilon < nearest_negative)
        negative = negative & (S + self.epsilon > farthest_positive)

        pull = _log_one_plus_sum_exp(-self.alpha * (S - self.base), positive) / self.alpha
        push = _log_one_plus_sum_exp(self.beta * (S - self.base), negative) / self.beta
        return (pull + push).mean()


def _log_one_plus_sum_exp(exponents: Tensor, keep: Tensor) -> Tensor:
    return pad(exponents.where(keep, -torch.inf), (0, 1)).logsumexp(1)


@dataclass(frozen=True)
class MultiSimilarityLoss(Loss):
    """Computes the multi-similarity loss with its miner (Wang et al. 2019), as SapBERT does.

    A batch has one row for each text, whose label is its concept.
    """

    in_batch_negatives = True
    settings: MultiSimilarity

    def __call__(self, forward: Forward, head: nn.Module, batch: Batch) -> Tensor:
        vectors = full_precision(forward(batch))
        labels = to_device(batch.labels, vectors.device)
        with torch.autocast(vectors.device.type, enabled=False):
            return self.settings.multi_similarity(all_gather(vectors), all_gather(labels))


@dataclass(frozen=True)
class MaskedLMLoss(Loss):
    """Predicts masked tokens, as BERT does. A row is a masked token, and its label the true one."""

    masked_share: float = 0.15
    trains_head: bool = False
    """If set, the backbone's head trains too. One that the backbone lacks always does."""
    compile: bool = False

    def __call__(self, forward: Forward, head: nn.Module, batch: Batch) -> Tensor:
        logits = head(forward(batch))  # [masked tokens, vocabulary]
        labels = to_device(batch.labels, logits.device)
        if self.compile and logits.requires_grad:  # This spares float32 copies of all the logits.
            return compiled(token_loss)(any_rows(logits), any_rows(labels))
        return token_loss(logits, labels)

    def head(self, model: nn.Module, backbone: Backbone) -> nn.Module:
        return copy_masked_lm_head(model, backbone, self.trains_head or not backbone.has_head)

    def has_new_head(self, backbone: Backbone) -> bool:
        return not backbone.has_head

    def head_products(self, shape: Shape, batch: Batch) -> int:
        return len(batch.rows) * shape.width * (shape.width + shape.vocabulary)


def token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(full_precision(logits), labels)


@dataclass(frozen=True)
class MarginRankingLoss(Loss):
    """Computes the hinge loss, by which a positive should outscore its negatives by a margin.

    A batch has one row for each text: a positive, and then its negatives. A negative with the
    label 0 does not count.
    """

    margin: float
    negatives: int

    def __call__(self, forward: Forward, head: nn.Module, batch: Batch) -> Tensor:
        return margin_loss(*self.scores(forward, head, batch), self.margin)

    def scores(
        self, forward: Forward, head: nn.Module, batch: Batch
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the positives' scores [n, 1], the negatives' [n, B], and which of those count."""
        first_tokens = full_precision(forward(batch))
        with torch.autocast(first_tokens.device.type, enabled=False):
            scores = head(first_tokens).view(-1, 1 + self.negatives)
        usable = to_device(batch.labels, scores.device).view_as(scores)
        return scores[:, :1], scores[:, 1:], usable[:, 1:]

    def head(self, model: nn.Module, backbone: Backbone) -> nn.Module:
        # A bias would cancel in every difference of scores.
        return nn.Linear(backbone.shape.width, 1, bias=False)

    def has_new_head(self, backbone: Backbone) -> bool:
        return True


def margin_loss(true: Tensor, false: Tensor, usable: Tensor, margin: float) -> Tensor:
    """Returns the mean of the KEBLM paper's equation 1, (1/B) Σᵢ max(0, λ − f(x) + f(x̃ᵢ)).

    `true` is [n, 1], and `false` and `usable` are [n, B].
    """
    hinges = (margin - true + false).relu() * usable
    return (hinges.sum(1) / usable.sum(1).clamp(min=1)).mean()


@dataclass(frozen=True)
class ClassificationLoss(Loss):
    """Computes the cross-entropy of a linear head. A row's label is its class."""

    classes: int

    def __call__(self, forward: Forward, head: nn.Module, batch: Batch) -> Tensor:
        logits = full_precision(head(forward(batch)))  # [rows, classes]
        return cross_entropy(logits, to_device(batch.labels, logits.device))

    def head(self, model: nn.Module, backbone: Backbone) -> nn.Module:
        return nn.Linear(backbone.shape.width, self.classes)

    def has_new_head(self, backbone: Backbone) -> bool:
        return True


def distillation_loss(student: Tensor, teacher: Tensor, weight: float) -> Tensor:
    """Returns the weighted mean squared error between two models' hidden states, [tokens, d]."""
    return weight * mse_loss(full_precision(student), full_precision(teacher))


def unit_vectors(
    forward: Forward, batches: Sequence[Batch], modules: SentenceModules
) -> tuple[Tensor, Tensor]:
    """Returns each text's vector at unit length, and each text's label."""
    vectors = torch.cat([modules.vectors(forward(batch), batch) for batch in batches])
    labels = [batch.labels[np.searchsorted(batch.rows, batch.offsets[:-1])] for batch in batches]
    return normalize(vectors), to_device(np.concatenate(labels), vectors.device)


def all_gather(local: Tensor) -> Tensor:
    """Returns the rows of all workers, so that a loss does not depend on how many there are."""
    workers = dist.get_world_size() if dist.is_initialized() else 1
    if workers == 1:
        return local
    parts = [torch.empty_like(local) for _ in range(workers)]
    dist.all_gather(parts, local.detach().contiguous())
    # Every worker computes the same loss, so the gradient that each of the others would send back
    # for these rows equals our own. Multiplying it saves that exchange.
    parts[dist.get_rank()] = local.detach() + workers * (local - local.detach())
    return torch.cat(parts)
