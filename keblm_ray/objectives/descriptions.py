"""Descriptions: masked language modelling on what a knowledge base says about each concept."""

from typing import TYPE_CHECKING, Literal

import pyarrow as pa
import pyarrow.compute as pc
from torch import nn

from keblm_ray.model.backbone import Backbone
from keblm_ray.model.heads import copy_masked_lm_head
from keblm_ray.objectives.base import Examples
from keblm_ray.objectives.masked_lm import MaskedLM
from keblm_ray.objectives.training import Count, Length

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Descriptions(MaskedLM):
    table = "descriptions"
    metric = "description_loss"

    objective: Literal["descriptions"] = "descriptions"
    batch_size: Count = 64
    max_length: Length = 128

    def examples(self, rows: pa.Table, concepts: pa.Table) -> Examples:
        ids = rows["concept_id"]
        names = concepts["name"].take(pc.index_in(ids, concepts["concept_id"]))
        # Without the name in the text, the adapter could not tie the two together.
        texts = pc.binary_join_element_wise(names, rows["text"], ": ", null_handling="skip")
        examples = pa.table({"concept_id": ids, "text": texts})
        held = self.held_out.choose(ids, among=concepts["concept_id"])
        return Examples(examples.filter(~held), examples.filter(held))

    def head(self, model: "PreTrainedModel", backbone: Backbone) -> nn.Module:
        """The backbone's own, frozen, so that what is learned goes into the adapter."""
        return copy_masked_lm_head(model, trainable=not backbone.has_head)
