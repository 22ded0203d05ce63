"""Descriptions, by the contrastive method: a definition and its concept's name are a pair."""

import re
from typing import Literal

import pyarrow as pa
import torch
from torch import nn

from keblm_ray.linking.mentions import plain
from keblm_ray.model.batch import Batch, Forward
from keblm_ray.objectives.base import Examples, Partition
from keblm_ray.objectives.contrastive import PAIRS, Contrastive, info_nce, vectors_of


class DescriptionPairs(Contrastive):
    table = "descriptions"
    metric = "description_loss"

    objective: Literal["descriptions"] = "descriptions"
    """A description's first sentence and its concept's name are a pair. Where a source has no
    names, the description's two halves are."""

    def examples(self, partition: Partition) -> Examples:
        rows = partition.tables["descriptions"]
        names = partition.concepts.find(rows["concept_id"])["name"].to_pylist()
        pairs = map(_pair, rows["text"].to_pylist(), names)
        table = pa.Table.from_pylist([dict(zip(PAIRS.names, x, strict=True)) for x in pairs], PAIRS)
        held = self.hold_out(rows["concept_id"], partition, "concepts")
        return Examples(table.filter(~held), table.filter(held))

    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        """Each held-out batch is compared within itself."""
        total, texts = 0.0, 0
        for batch in batches:
            vectors, concepts = vectors_of(forward, [batch])
            with torch.autocast(vectors.device.type, enabled=False):
                total += len(vectors) * info_nce(vectors, concepts, self.scale).item()
            texts += len(vectors)
        return total / texts


def _pair(text: str, name: str | None) -> tuple[str, str, str, str]:
    if name:
        sentence = re.split(r"(?<=[a-z]{3})\. ", text, maxsplit=1)[0]
        return plain(sentence), plain(name), plain(name), plain(name)
    words = plain(text).split()
    first, second = " ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])
    return first, second, second, second
