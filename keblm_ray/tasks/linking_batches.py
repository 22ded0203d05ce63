"""What a linker is fine-tuned on: each mention, with right and wrong names from the dictionary."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.random import Generator

from keblm_ray.linking.index import Index
from keblm_ray.linking.linker import Method, held_by, unit_vectors
from keblm_ray.model.batch import Batch
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.sources.tables import first_of_each
from keblm_ray.tasks.linking_corpus import Mentions


class TrainingMention(NamedTuple):
    text: str
    right: list[int]
    """The places of its concept's names."""


@dataclass(frozen=True)
class TrainingSet:
    mentions: list[TrainingMention]
    """Each distinct one once: a third of a corpus's, and the rare ones count as much."""
    names: list[str]
    concepts: list[int]
    """Of each name."""

    @classmethod
    def of(cls, corpus: Mentions) -> Self:
        dictionary = corpus.dictionaries["train"]
        rows = first_of_each(dictionary.names, ["text", "concept"])
        names, concepts = rows["text"].to_pylist(), rows["concept"].to_pylist()
        places = defaultdict(list)
        for place, concept in enumerate(concepts):
            places[concept].append(place)
        labelled = (part for each in corpus.splits["train"] for part in each.labelled_parts())
        mentions = []
        for text, ids in dict.fromkeys((dictionary.normalize(text), ids) for text, ids in labelled):
            if right := sorted(at for row in dictionary.concepts_with(ids) for at in places[row]):
                mentions.append(TrainingMention(text, right))
        return cls(mentions, names, concepts)

    def __len__(self) -> int:
        return len(self.mentions)

    def hard_negatives(self, encoder: Encoder, method: Method, count: int) -> list[list[int]]:
        """For each mention, the nearest names of other concepts, by cosine alone."""
        embed = partial(held_by, encoder, method)
        each_alone = Index(pa.array(self.names), np.arange(len(self.names)), embed, ngram_weight=0)
        texts = [mention.text for mention in self.mentions]
        depth = count + max(len(mention.right) for mention in self.mentions)
        found = each_alone.search(texts, unit_vectors(encoder, method, texts), depth)
        negatives = []
        for mention, hits in zip(self.mentions, found, strict=True):
            # A name that two concepts share cannot be pushed away from either.
            own = {mention.text, *(self.names[place] for place in mention.right)}
            negatives.append([hit.row for hit in hits if self.names[hit.row] not in own][:count])
        return negatives

    def batch(
        self,
        group: Sequence[tuple[TrainingMention, list[int]]],
        positives: int,
        tokenizer: Tokenizer,
        max_length: int,
        rng: Generator,
    ) -> Batch:
        """From mentions, each with its hard negatives. A token's label is its text's concept."""
        concept_of: dict[str, int] = {}
        for mention, wrong in group:
            right = rng.permutation(mention.right)[:positives]
            for text in (mention.text, *(self.names[place] for place in right)):
                concept_of[text] = self.concepts[mention.right[0]]
            for place in wrong:
                concept_of.setdefault(self.names[place], self.concepts[place])
        batch = tokenizer(list(concept_of), max_length)
        return replace(batch, labels=np.repeat(list(concept_of.values()), batch.lengths))
