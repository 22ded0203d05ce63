"""A backbone's masked-LM head, as a module of its own."""

from collections import OrderedDict
from copy import deepcopy
from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel

HEAD_MODULES = {
    "albert": ("predictions",),
    "bert": ("cls",),
    "deberta-v2": ("cls",),
    "distilbert": ("vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"),
    "electra": ("generator_predictions", "generator_lm_head"),
    "roberta": ("lm_head",),
    "xlm-roberta": ("lm_head",),
}
"""The supported architectures, and the modules that turn their hidden states into logits."""


def copy_masked_lm_head(model: "PreTrainedModel", trainable: bool) -> nn.Module:
    """A head whose decoder is still the model's own frozen matrix.

    Its parameters have the names that they have in `model`, so a saved head loads into a stock
    masked-LM model.
    """
    names = HEAD_MODULES[model.config.model_type]
    head = nn.Sequential(OrderedDict((name, getattr(model, name)) for name in names))
    decoder = model.get_output_embeddings().weight
    head = deepcopy(head, memo={id(decoder): decoder})
    for parameter in head.parameters():
        parameter.requires_grad_(trainable and parameter is not decoder)
    return head
