"""Triples as a model that trains whole reads them: `[CLS] concept [relation] concept [SEP]`."""

from collections.abc import Iterator
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from keblm_ray.errors import InputError
from keblm_ray.model.batch import Batch
from keblm_ray.model.tokenizer import Tokenizer, fit
from keblm_ray.objectives.concepts import Concepts
from keblm_ray.objectives.triples import Triples
from keblm_ray.sources.tables import Tables

MAX_RELATIONS = 10_000
"""UMLS has about a thousand."""


class RelationTokens(Triples):
    relation: Literal["token"] = "token"
    """Sets its examples apart from those of a `triples` adapter, which lack the list of tokens."""

    def lookup(self, concepts: Concepts, train: Iterator[pa.Table], held_out: pa.Table) -> Tables:
        """Adds `relations`, in the order of their tokens."""
        relations: set[str] = set()

        def noted(triples: pa.Table) -> pa.Table:
            relations.update(pc.unique(triples["relation"]).to_pylist())
            if len(relations) > MAX_RELATIONS:
                raise InputError(
                    f"joint.knowledge: it has over {MAX_RELATIONS:,} different relations, and each "
                    "would be a new token. A `triples` adapter reads relations as words."
                )
            return triples

        tables = super().lookup(concepts, map(noted, train), noted(held_out))
        return tables | {"relations": pa.table({"relation": sorted(relations)})}

    def new_tokens(self, lookup: Tables) -> dict[str, str]:
        """Each relation's token. The prefix keeps a relation called MASK from being that token."""
        return {each: f"[relation: {each}]" for each in lookup["relations"]["relation"].to_pylist()}

    def tokenize(self, triples: pa.Table, lookup: Tables, tokenizer: Tokenizer) -> Batch:
        """The token goes in by its id. The tokenizer never reads it, so no text can spell it."""
        tokens = self.new_tokens(lookup)
        id_of = dict(zip(tokens, tokenizer.ids_once_added(tuple(tokens.values())), strict=True))
        names = (lookup["nodes"]["name"].take(triples[end]) for end in ("head", "tail"))
        heads, tails = (tokenizer.pieces(each.to_pylist()) for each in names)
        room, texts = tokenizer.free_tokens(self.max_length, parts=1) - 1, []
        for head, relation, tail in zip(heads, triples["relation"].to_pylist(), tails, strict=True):
            kept = fit(len(head), len(tail), room)
            texts.append([[*head[: kept[0]], id_of[relation], *tail[: kept[1]]]])
        return tokenizer.frame(texts)
