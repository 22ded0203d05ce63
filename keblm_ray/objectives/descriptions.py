"""Descriptions: masked language modelling on what a knowledge base says about each concept."""

from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field
from torch import nn

from keblm_ray.config.training import Count, Length
from keblm_ray.model.backbone import Backbone
from keblm_ray.model.heads import copy_masked_lm_head
from keblm_ray.objectives.base import Examples, Partition
from keblm_ray.objectives.concepts import pair_keys
from keblm_ray.objectives.generation import generate
from keblm_ray.objectives.masked_lm import MaskedLM
from keblm_ray.sources.tally import Tally


class Descriptions(MaskedLM):
    table = "descriptions"
    metric = "description_loss"
    loss_keys = frozenset({"mask_share"})

    objective: Literal["descriptions"] = "descriptions"
    """Masked LM on definitions."""
    batch_size: Count = 64
    max_length: Length = 128
    per_concept: Annotated[Count, Field(le=10_000)] | None = None
    """Generate descriptions from triples until each concept has this many. A source then needs
    only `triples`."""

    @property
    def accepts(self) -> tuple[str, ...]:
        return ("descriptions", "triples") if self.per_concept else ("descriptions",)

    @property
    def reads(self) -> tuple[str, ...]:
        return (*self.accepts, "names") if self.per_concept else self.accepts

    @property
    def bytes_per_concept(self) -> int:
        return 150 * (self.per_concept or 0)

    def examples(self, partition: Partition) -> Examples:
        rows, tally = partition.tables["descriptions"], Tally()
        names = partition.concepts.find(rows["concept_id"])["name"]
        # Without the name in the text, the adapter could not tie the two together.
        texts = pc.binary_join_element_wise(names, rows["text"], ": ", null_handling="skip")
        examples = pa.table({"concept_id": rows["concept_id"], "text": texts})
        if self.per_concept:
            generated = self._generated(partition, self.per_concept, tally)
            examples = pa.concat_tables([examples, generated.select(examples.column_names)])
        held = self.hold_out(examples["concept_id"], partition, "concepts")
        return Examples(examples.filter(~held), examples.filter(held), tally)

    def _generated(self, partition: Partition, per_concept: int, tally: Tally) -> pa.Table:
        """From no triple and no synonym that another adapter could be scored on."""
        triples, concepts = partition.tables["triples"], partition.concepts
        heads, tails = (concepts.find(triples[end])["name"] for end in ("head_id", "tail_id"))
        columns = triples["head_id"], triples["relation"], tails, pair_keys(heads, tails)
        facts = pa.table(list(columns), ["concept_id", "relation", "tail", "pair"])
        facts = tally.keep(
            facts, facts["pair"].is_valid(), "a triple's concept has no name", suspicious=True
        )
        is_held = self.held_out.may_choose(facts["pair"])
        facts = tally.keep(facts, ~is_held, "a triple that relations may hold out")

        names = partition.tables["names"]
        is_preferred = pc.equal(names["name"], concepts.find(names["concept_id"])["name"])
        is_held = self.held_out.may_choose(names["concept_id"]) & ~is_preferred.to_numpy()
        names = tally.keep(names, ~is_held, "a name that synonyms may hold out")

        ids = facts["concept_id"].unique()
        written = pc.index_in(partition.tables["descriptions"]["concept_id"], ids).drop_null()
        wanted = per_concept - np.bincount(written.to_numpy(), minlength=len(ids))
        return generate(ids, concepts.find(ids)["types"], wanted, names, facts)

    def head(self, model: nn.Module, backbone: Backbone) -> nn.Module:
        """The backbone's own, frozen, so that what is learned goes into the adapter."""
        return copy_masked_lm_head(model, backbone, trainable=not backbone.has_head)
