"""What both methods do with a concept's names: pair them, and search for the held-out ones."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from keblm_ray.config.training import Count
from keblm_ray.model.batch import Batch, Integers, offsets_of, places_in
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.base import Examples, Objective, Partition
from keblm_ray.objectives.concepts import Concepts
from keblm_ray.sources.tables import Tables
from keblm_ray.sources.tally import Tally
from keblm_ray.store import hashes


class OnNames(Objective):
    table = "names"
    metric = "synonym_top1"

    pairs_per_concept: Count
    """The most pairs of one concept's names."""
    candidates: Count
    """The most preferred names that a held-out synonym is searched among."""

    @abstractmethod
    def spell(self, names: pa.ChunkedArray) -> pa.ChunkedArray:
        """As the model reads them."""

    @abstractmethod
    def distinct_names(self, names: pa.Table, tally: Tally) -> pa.Table:
        """Without those that teach nothing beside another name of their concept."""

    @abstractmethod
    def vector_batch(self, texts: list[str], labels: Integers, tokenizer: Tokenizer) -> Batch: ...

    @property
    def bytes_per_concept(self) -> int:
        return 6 * self.pairs_per_concept  # UMLS has few concepts with that many pairs.

    def examples(self, partition: Partition) -> Examples:
        rows, tally = partition.tables["names"], Tally()
        names = pa.table({"concept_id": rows["concept_id"], "name": self.spell(rows["name"])})
        names = self.distinct_names(names, tally)
        names = names.sort_by([("concept_id", "ascending"), ("name", "ascending")])
        counts = pc.value_counts(names["concept_id"]).field("counts").to_numpy()
        names = tally.keep(names, np.repeat(counts > 1, counts), "the concept's only name")
        held = self.hold_out(names["concept_id"], partition, "concepts")
        queries = self._queries(names.filter(held), partition.concepts)
        return Examples(self._pairs(names.filter(~held)), queries, tally)

    def lookup(self, concepts: Concepts, train: Iterator[pa.Table], held_out: pa.Table) -> Tables:
        """The right answers, and other preferred names up to the cap."""
        names = pc.unique(self.spell(concepts.ids["name"]))
        is_answer = pc.is_in(names, held_out["preferred"]).to_numpy(zero_copy_only=False)
        order = np.lexsort((hashes(names), ~is_answer))[: max(self.candidates, is_answer.sum())]
        return {"candidates": pa.table({"name": names.take(order)})}

    def encode_held_out(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer
    ) -> list[Batch]:
        """Candidates, labelled -1, and then queries, labelled with their answer's index."""
        candidates = lookup["candidates"]["name"]
        answers = pc.index_in(examples["preferred"], candidates).to_numpy()
        texts = candidates.to_pylist() + examples["name"].to_pylist()
        labels = np.concatenate([np.full(len(candidates), -1), answers])
        parts = self.held_out_slices(pa.table({"name": texts, "label": labels}), texts_each=1)
        return [
            self.vector_batch(part["name"].to_pylist(), part["label"].to_numpy(), tokenizer)
            for part in parts
        ]

    def _pairs(self, names: pa.Table) -> pa.Table:
        """`names` is sorted by concept."""
        concepts = pc.value_counts(names["concept_id"])
        seeds, counts = hashes(concepts.field("values")), concepts.field("counts").to_numpy()
        first, second = sample_pairs(counts, self.pairs_per_concept, seeds)
        pairs = names.take(first).rename_columns(["concept_id", "first"])
        return pairs.append_column("second", names["name"].take(second))

    def _queries(self, names: pa.Table, concepts: Concepts) -> pa.Table:
        """The held-out concepts' other names, each with the preferred name that it should find."""
        preferred = concepts.find(names["concept_id"])["name"]
        names = names.append_column("preferred", self.spell(preferred))
        return names.filter(pc.field("name") != pc.field("preferred"))


def top1(vectors: Tensor, labels: Tensor) -> float:
    """Of the texts of `encode_held_out`. The vectors have unit length."""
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
