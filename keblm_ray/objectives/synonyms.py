"""Synonyms, by KEBLM's method, which is SapBERT's: a concept's names should have close vectors."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from keblm_ray.config.settings import Settings
from keblm_ray.config.training import Count, Length
from keblm_ray.model.batch import Batch, Forward, Integers
from keblm_ray.model.device import full_precision, to_device
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.gathering import gather
from keblm_ray.objectives.names import OnNames, top1
from keblm_ray.sources.tables import Tables, distinct
from keblm_ray.sources.tally import Tally
from keblm_ray.store import hashes


class MultiSimilarity(Settings):
    alpha: PositiveFloat = 2
    """The multi-similarity loss's scale for positive pairs."""
    beta: PositiveFloat = 50
    """The same loss's scale for negative pairs."""
    base: float = 0.5
    """The cosine from which the loss measures both kinds of pair."""
    epsilon: NonNegativeFloat = 0.2
    """The margin by which the loss's miner picks hard pairs."""

    def multi_similarity(self, vectors: Tensor, labels: Tensor) -> Tensor:
        """The multi-similarity loss with its miner. vectors: [n, d]. labels: [n].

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


class Synonyms(MultiSimilarity, OnNames):
    loss_keys = frozenset(MultiSimilarity.model_fields)
    accumulates = False

    objective: Literal["synonyms"] = "synonyms"
    """The names of one concept are to have close vectors."""
    batch_size: Count = 256
    """The pairs of names in a step."""
    max_length: Length = 25
    pairs_per_concept: Count = 50
    candidates: Count = 50_000

    def spell(self, names: pa.ChunkedArray) -> pa.ChunkedArray:
        return pc.utf8_lower(names)

    def distinct_names(self, names: pa.Table, tally: Tally) -> pa.Table:
        return distinct(names, tally, "differs from another name only in case")

    def texts(self, examples: pa.Table, lookup: Tables) -> list[str]:
        pairs = zip(examples["first"].to_pylist(), examples["second"].to_pylist(), strict=True)
        return [name for pair in pairs for name in pair]

    def encode(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Batch:
        concepts = np.repeat(hashes(examples["concept_id"]), 2)
        return self.vector_batch(self.texts(examples, lookup), concepts, tokenizer)

    def vector_batch(self, texts: list[str], labels: Integers, tokenizer: Tokenizer) -> Batch:
        return tokenizer(texts, self.max_length).first_tokens(labels)

    def loss(self, forward: Forward, head: nn.Module, batch: Batch) -> Tensor:
        vectors = full_precision(forward(batch))
        labels = to_device(batch.labels, vectors.device)
        with torch.autocast(vectors.device.type, enabled=False):
            return self.multi_similarity(gather(vectors), gather(labels))

    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        vectors = normalize(full_precision(torch.cat([forward(batch) for batch in batches])))
        labels = to_device(np.concatenate([batch.labels for batch in batches]), vectors.device)
        return top1(vectors, labels)


def _log_one_plus_sum_exp(x: Tensor, keep: Tensor) -> Tensor:
    return pad(x.where(keep, -torch.inf), (0, 1)).logsumexp(1)
