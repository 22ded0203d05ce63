"""Synonyms: names of one concept should have close vectors. This is SapBERT's procedure."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.distributed as dist
from pydantic import NonNegativeFloat, PositiveFloat, field_validator
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from keblm_ray.config.settings import Settings
from keblm_ray.config.training import Count, Length
from keblm_ray.model.batch import Batch, Forward, Integers, offsets_of, places_in
from keblm_ray.model.device import full_precision, to_device
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.base import Examples, Objective, Partition
from keblm_ray.objectives.concepts import Concepts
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


class Synonyms(MultiSimilarity, Objective):
    table = "names"
    metric = "synonym_top1"
    loss_keys = frozenset(MultiSimilarity.model_fields)

    objective: Literal["synonyms"] = "synonyms"
    """The names of one concept are to have close vectors."""
    batch_size: Count = 256
    """The pairs of names in a step."""
    max_length: Length = 25
    pairs_per_concept: Count = 50
    """The most pairs of one concept's names."""
    candidates: Count = 50_000
    """The most preferred names that a held-out synonym is searched among."""

    @field_validator("micro_batch_size")
    @classmethod
    def _never_accumulates(cls, size: int | None) -> None:
        if size is not None:
            raise ValueError("this loss compares all of a batch at once; use more workers instead")

    @property
    def bytes_per_concept(self) -> int:
        return 6 * self.pairs_per_concept  # UMLS has few concepts with that many pairs.

    def examples(self, partition: Partition) -> Examples:
        rows, tally = partition.tables["names"], Tally()
        names = pa.table({"concept_id": rows["concept_id"], "name": pc.utf8_lower(rows["name"])})
        names = distinct(names, tally, "differs from another name only in case")
        names = names.sort_by([("concept_id", "ascending"), ("name", "ascending")])
        counts = pc.value_counts(names["concept_id"]).field("counts").to_numpy()
        names = tally.keep(names, np.repeat(counts > 1, counts), "the concept's only name")
        held = self.hold_out(names["concept_id"], partition, "concepts")
        queries = _queries(names.filter(held), partition.concepts)
        return Examples(self._pairs(names.filter(~held)), queries, tally)

    def _pairs(self, names: pa.Table) -> pa.Table:
        """`names` is sorted by concept."""
        concepts = pc.value_counts(names["concept_id"])
        seeds, counts = hashes(concepts.field("values")), concepts.field("counts").to_numpy()
        first, second = sample_pairs(counts, self.pairs_per_concept, seeds)
        pairs = names.take(first).rename_columns(["concept_id", "first"])
        return pairs.append_column("second", names["name"].take(second))

    def lookup(self, concepts: Concepts, train: Iterator[pa.Table], held_out: pa.Table) -> Tables:
        """The right answers, and other preferred names up to the cap."""
        names = pc.unique(pc.utf8_lower(concepts.ids["name"]))
        is_answer = pc.is_in(names, held_out["preferred"]).to_numpy(zero_copy_only=False)
        order = np.lexsort((hashes(names), ~is_answer))[: max(self.candidates, is_answer.sum())]
        return {"candidates": pa.table({"name": names.take(order)})}

    def texts(self, examples: pa.Table, lookup: Tables) -> list[str]:
        pairs = zip(examples["first"].to_pylist(), examples["second"].to_pylist(), strict=True)
        return [name for pair in pairs for name in pair]

    def encode(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Batch:
        batch = tokenizer(self.texts(examples, lookup), self.max_length)
        return batch.first_tokens(np.repeat(hashes(examples["concept_id"]), 2))

    def encode_held_out(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer
    ) -> list[Batch]:
        """Candidates, labelled -1, and then queries, labelled with their answer's index."""
        candidates = lookup["candidates"]["name"]
        answers = pc.index_in(examples["preferred"], candidates).to_numpy()
        texts = candidates.to_pylist() + examples["name"].to_pylist()
        labels = np.concatenate([np.full(len(candidates), -1), answers])
        batches = []
        for part in self.held_out_slices(pa.table({"name": texts, "label": labels})):
            batch = tokenizer(part["name"].to_pylist(), self.max_length)
            batches.append(batch.first_tokens(part["label"].to_numpy()))
        return batches

    def loss(self, forward: Forward, head: nn.Module, batch: Batch) -> Tensor:
        vectors = full_precision(forward(batch))
        labels = to_device(batch.labels, vectors.device)
        with torch.autocast(vectors.device.type, enabled=False):
            return self.multi_similarity(_gather(vectors), _gather(labels))

    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        vectors = normalize(full_precision(torch.cat([forward(batch) for batch in batches])))
        labels = to_device(np.concatenate([batch.labels for batch in batches]), vectors.device)
        candidates, queries = vectors[labels < 0], vectors[labels >= 0]
        with torch.autocast(vectors.device.type, enabled=False):
            nearest = torch.cat([(block @ candidates.T).argmax(1) for block in queries.split(256)])
        return (nearest == labels[labels >= 0]).double().mean().item()


def sample_pairs(counts: Integers, limit: int, seeds: Integers) -> tuple[Integers, Integers]:
    """Row indices of all pairs within each run of `counts` rows, or of `limit` random ones.

    Pairs are numbered (0, 1), (0, 2), (1, 2), (0, 3), ..., so that a sample of numbers is a
    sample of pairs, and a concept with thousands of names never has them listed.
    """
    possible = counts * (counts - 1) // 2
    kept = np.minimum(possible, limit)
    numbers, starts = places_in(kept), offsets_of(kept)
    for run in np.flatnonzero(possible > limit):
        sample = np.random.default_rng(seeds[run]).choice(possible[run], limit, replace=False)
        numbers[starts[run] : starts[run + 1]] = sample
    second = ((1 + np.sqrt(1 + 8 * numbers)) // 2).astype(np.int64)
    first = numbers - second * (second - 1) // 2
    run_start = np.repeat(offsets_of(counts)[:-1], kept)
    return run_start + first, run_start + second


def _queries(names: pa.Table, concepts: Concepts) -> pa.Table:
    """The held-out concepts' other names, each with the preferred name that it should find."""
    preferred = concepts.find(names["concept_id"])["name"]
    names = names.append_column("preferred", pc.utf8_lower(preferred))
    return names.filter(pc.field("name") != pc.field("preferred"))


def _log_one_plus_sum_exp(x: Tensor, keep: Tensor) -> Tensor:
    return pad(x.where(keep, -torch.inf), (0, 1)).logsumexp(1)


def _gather(own: Tensor) -> Tensor:
    """All workers' rows, so that the loss does not depend on how many workers there are."""
    workers = dist.get_world_size() if dist.is_initialized() else 1
    if workers == 1:
        return own
    parts = [torch.empty_like(own) for _ in range(workers)]
    dist.all_gather(parts, own.detach().contiguous())
    # Every worker computes the same loss, so the gradient that each of the others would send back
    # for these rows equals our own. Multiplying it saves that exchange.
    parts[dist.get_rank()] = own.detach() + workers * (own - own.detach())
    return torch.cat(parts)
