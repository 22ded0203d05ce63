"""Synonyms, by the contrastive method: two names of one concept are a pair."""

from dataclasses import replace
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import PositiveFloat
from torch import nn

from keblm_ray.config.training import Count
from keblm_ray.model.batch import Batch, Forward, Integers
from keblm_ray.objectives.base import Examples, Partition
from keblm_ray.objectives.contrastive import PAIRS, Contrastive, spelt, vectors_of
from keblm_ray.objectives.lookalikes import lookalike_keys
from keblm_ray.objectives.names import OnNames, top1
from keblm_ray.sources.tables import first_of_each
from keblm_ray.sources.tally import Tally

SMALL_WORDS = frozenset({"of", "the", "s"})


class SynonymPairs(Contrastive, OnNames):
    neighbours = 4

    objective: Literal["synonyms"] = "synonyms"
    """Two names of one concept are a pair."""
    pairs_per_concept: Count = 6
    candidates: Count = 10_000
    scale: PositiveFloat = 14

    def spell(self, names: pa.ChunkedArray) -> pa.ChunkedArray:
        return spelt(names)

    def distinct_names(self, names: pa.Table, tally: Tally) -> pa.Table:
        """MeSH lists "kidney cyst", "kidney cysts" and "cyst, kidney". The shortest stays."""
        words = pa.array(map(_words, names["name"].to_pylist()), pa.string())
        names = names.append_column("words", words)
        names = names.append_column("length", pc.utf8_length(names["name"]))
        in_order = names.sort_by([("length", "ascending"), ("name", "ascending")])
        kept = first_of_each(in_order, ["concept_id", "words"])
        tally.drop("differs from another name only in spelling or order", len(names) - len(kept))
        return kept.select(["concept_id", "name"])

    def examples(self, partition: Partition) -> Examples:
        made = super().examples(partition)
        concept = spelt(partition.concepts.find(made.train["concept_id"])["name"])
        columns = [made.train["first"], made.train["second"], concept, concept]
        return replace(made, train=pa.table(columns, schema=PAIRS))

    def order_keys(self, train: pa.Table, partition: Partition) -> Integers:
        return lookalike_keys(train, partition.concepts.ids["name"])

    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        return top1(*vectors_of(forward, batches))


def _words(name: str) -> str:
    """The same for names that differ only in the order of their words, or in a plural's s."""
    words = (word for word in name.split() if word not in SMALL_WORDS)
    return " ".join(sorted(word.removesuffix("s") if len(word) > 3 else word for word in words))
