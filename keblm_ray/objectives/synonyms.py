"""Teaches that the names of one concept have close vectors."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import nn

from keblm_ray.config.training import Count, Length, Share
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.batch import Batch, Forward, Integers, offsets_of, places_in
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.base import Concepts, Examples, Objective, Partition
from keblm_ray.objectives.losses import Loss, MultiSimilarity, MultiSimilarityLoss, unit_vectors
from keblm_ray.objectives.texts import PAIRS, PairObjective, interleave, normalize_names
from keblm_ray.sources.tables import Tables, Tally, distinct_rows, drop_duplicates
from keblm_ray.store.hashing import hashes, row_hashes

STOP_WORDS = frozenset({"of", "the", "s"})
CONCEPTS_IN_A_GROUP = 8
"""A common word is shared out over many groups of hard negatives, or it would fill batches."""
ROW_BITS = 2**24 - 1
"""These bits of a sort key tell the rows of one group apart."""
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class SynonymObjective(Objective):
    """Pairs the names of each concept, and is scored on finding those of held-out concepts."""

    table = "names"
    metric = "synonym_top1"

    pairs_per_concept: Count
    """The most pairs of one concept's names."""
    candidates: Count
    """The most preferred names that a held-out synonym is searched among."""

    @abstractmethod
    def normalize(self, names: pa.ChunkedArray) -> pa.ChunkedArray:
        """Spells the names as the model reads them."""

    @abstractmethod
    def distinct_names(self, names: pa.Table, tally: Tally) -> pa.Table:
        """Leaves out the names that teach nothing beside another name of their concept."""

    @abstractmethod
    def vector_batch(self, texts: list[str], labels: Integers, tokenizer: Tokenizer) -> Batch:
        """Makes a batch whose rows give each text's vector, and have its label."""

    @property
    def bytes_per_concept(self) -> int:
        return 6 * self.pairs_per_concept  # UMLS has few concepts with that many pairs.

    def examples(self, partition: Partition) -> Examples:
        rows, tally = partition.tables["names"], Tally()
        names = pa.table({"concept_id": rows["concept_id"], "name": self.normalize(rows["name"])})
        names = self.distinct_names(names, tally)
        names = names.sort_by([("concept_id", "ascending"), ("name", "ascending")])
        counts = pc.value_counts(names["concept_id"]).field("counts").to_numpy()
        names = tally.keep(names, np.repeat(counts > 1, counts), "the concept's only name")
        held = self.hold_out(names["concept_id"], partition, "concepts")
        queries = self._queries(names.filter(held), partition.concepts)
        return Examples(self._pairs(names.filter(~held)), queries, tally)

    def lookup(self, concepts: Concepts, train: Iterator[pa.Table], held_out: pa.Table) -> Tables:
        """Lists the `candidates`: the right answers, and other preferred names up to the limit."""
        names = pc.unique(self.normalize(concepts.ids["name"]))
        is_answer = pc.is_in(names, held_out["preferred"]).to_numpy(zero_copy_only=False)
        order = np.lexsort((hashes(names), ~is_answer))[: max(self.candidates, is_answer.sum())]
        return {"candidates": pa.table({"name": names.take(order)})}

    def encode_held_out(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer
    ) -> list[Batch]:
        """Lists the candidates, labelled -1, and then the queries, with their answers' indices."""
        candidates = lookup["candidates"]["name"]
        answers = pc.index_in(examples["preferred"], candidates).to_numpy()
        texts = candidates.to_pylist() + examples["name"].to_pylist()
        labels = np.concatenate([np.full(len(candidates), -1), answers])
        parts = self.held_out_slices(pa.table({"name": texts, "label": labels}), 1)
        return [
            self.vector_batch(part["name"].to_pylist(), part["label"].to_numpy(), tokenizer)
            for part in parts
        ]

    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        """Returns the share of queries whose nearest candidate is their answer."""
        vectors, labels = unit_vectors(forward, batches, self.modules)
        candidates, queries = vectors[labels < 0], vectors[labels >= 0]
        with torch.autocast(vectors.device.type, enabled=False):
            nearest = torch.cat([(block @ candidates.T).argmax(1) for block in queries.split(256)])
        return (nearest == labels[labels >= 0]).double().mean().item()

    def _pairs(self, names: pa.Table) -> pa.Table:
        """Pairs the names of each concept. `names` is sorted by concept."""
        concepts = pc.value_counts(names["concept_id"])
        seeds, counts = hashes(concepts.field("values")), concepts.field("counts").to_numpy()
        first, second = sample_pairs(counts, self.pairs_per_concept, seeds)
        pairs = names.take(first).rename_columns(["concept_id", "first"])
        return pairs.append_column("second", names["name"].take(second))

    def _queries(self, names: pa.Table, concepts: Concepts) -> pa.Table:
        """Returns the names that are not preferred, each with the one that it should find."""
        preferred = concepts.find(names["concept_id"])["name"]
        names = names.append_column("preferred", self.normalize(preferred))
        return names.filter(pc.field("name") != pc.field("preferred"))


class SynonymsInfoNCE(PairObjective, SynonymObjective):
    """Trains on pairs of names by InfoNCE, with hard negatives in each batch.

    On BERT-tiny it linked better than multi-similarity. The other kinds of knowledge keep
    random negatives, because their job is to place a concept among its kin.
    """

    neighbours = 4
    sentence_encoder_scale = 14.0

    objective: Literal["synonyms"] = "synonyms"
    """Two names of one concept are a pair."""
    pairs_per_concept: Count = 6
    candidates: Count = 10_000
    noise: Share = 0.35

    def normalize(self, names: pa.ChunkedArray) -> pa.ChunkedArray:
        return normalize_names(names)

    def distinct_names(self, names: pa.Table, tally: Tally) -> pa.Table:
        # MeSH lists "kidney cyst", "kidney cysts" and "cyst, kidney". The shortest stays.
        words = pa.array(map(_bag_of_words, names["name"].to_pylist()), pa.string())
        names = names.append_column("words", words)
        names = names.append_column("length", pc.utf8_length(names["name"]))
        in_order = names.sort_by([("length", "ascending"), ("name", "ascending")])
        kept = drop_duplicates(in_order, ["concept_id", "words"])
        tally.drop("differs from another name only in spelling or order", len(names) - len(kept))
        return kept.select(["concept_id", "name"])

    def examples(self, partition: Partition) -> Examples:
        made = super().examples(partition)
        concept = normalize_names(partition.concepts.find(made.train["concept_id"])["name"])
        columns = [made.train["first"], made.train["second"], concept, concept]
        return replace(made, train=pa.table(columns, schema=PAIRS))

    def order_keys(self, train: pa.Table, partition: Partition) -> Integers:
        return hard_negative_keys(train, partition.concepts.ids["name"])

    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        return SynonymObjective.score(self, forward, head, batches)  # Not the held-out loss.


class SynonymsMultiSimilarity(MultiSimilarity, SynonymObjective):
    """Trains on pairs of names by the multi-similarity loss on first tokens, as SapBERT does."""

    loss_keys = frozenset(MultiSimilarity.model_fields)

    objective: Literal["synonyms"] = "synonyms"
    """The names of one concept are to have close vectors."""
    batch_size: Count = 256
    """The number of pairs of names in a step."""
    max_length: Length = 25
    pairs_per_concept: Count = 50
    candidates: Count = 50_000

    @property
    def loss(self) -> Loss:
        return MultiSimilarityLoss(self)

    @property
    def vector_pooling(self) -> Pooling:
        return "first"

    def normalize(self, names: pa.ChunkedArray) -> pa.ChunkedArray:
        return pc.utf8_lower(names)

    def distinct_names(self, names: pa.Table, tally: Tally) -> pa.Table:
        return distinct_rows(names, tally, "differs from another name only in case")

    def texts(self, examples: pa.Table, lookup: Tables) -> list[str]:
        return interleave(examples, "first", "second")

    def encode(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Batch:
        concepts = np.repeat(hashes(examples["concept_id"]), 2)
        return self.vector_batch(self.texts(examples, lookup), concepts, tokenizer)

    def vector_batch(self, texts: list[str], labels: Integers, tokenizer: Tokenizer) -> Batch:
        return tokenizer(texts, self.max_length).first_tokens(labels)


def sample_pairs(counts: Integers, limit: int, seeds: Integers) -> tuple[Integers, Integers]:
    """Returns the rows of all pairs within each run of `counts` rows, or of `limit` random ones.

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


def hard_negative_keys(pairs: pa.Table, all_names: pa.ChunkedArray) -> Integers:
    """Returns sort keys that put pairs which share a word together, and so into one batch.

    Any model tells "renal cyst" from a random name, and learns more from "renal failure". A pair
    draws one word of its second text, among those that several of `all_names` have. Its key
    follows from that pair and `all_names` alone.
    """
    keys, split = row_hashes(pairs), pc.utf8_split_whitespace(pairs["second"].combine_chunks())
    words, pair_of = pc.list_flatten(split), pc.list_parent_indices(split).to_numpy()
    uses = _frequencies(words, all_names)
    is_shared = uses > 1
    words, pair_of, uses = hashes(words)[is_shared], pair_of[is_shared], uses[is_shared]

    order = np.lexsort((_mix_hashes(words, keys[pair_of]), pair_of))
    grouped, first = np.unique(pair_of[order], return_index=True)
    drawn = order[first]
    groups = -(-uses[drawn] // CONCEPTS_IN_A_GROUP)
    group = _mix_hashes(words[drawn], keys[grouped] % groups)
    keys[grouped] = group & ~ROW_BITS | keys[grouped] & ROW_BITS
    return keys


def _frequencies(words: pa.Array, names: pa.ChunkedArray) -> Integers:
    counts = pc.value_counts(pc.list_flatten(pc.split_pattern_regex(pc.utf8_lower(names), r"\W+")))
    rows = pc.index_in(words, counts.field("values"))
    return counts.field("counts").take(rows).fill_null(0).to_numpy()


def _mix_hashes(hash: Integers, other: Integers) -> Integers:
    """Returns a hash of both, which is never negative."""
    return ((hash ^ other).astype(np.uint64) * _MIXER >> np.uint64(1)).astype(np.int64)


def _bag_of_words(name: str) -> str:
    """Returns the same for names that differ only in word order, or in a plural's s."""
    words = (word for word in name.split() if word not in STOP_WORDS)
    return " ".join(sorted(word.removesuffix("s") if len(word) > 3 else word for word in words))
