"""A backbone with both of its pretraining heads, and with new tokens."""

import torch
from torch import nn
from transformers import AutoModelForPreTraining, PreTrainedModel

from keblm_ray.model.backbone import Backbone
from keblm_ray.model.loading import load_as

HEADS = {
    "albert": ("predictions", "albert.pooler", "sop_classifier"),
    "bert": ("cls.predictions", "bert.pooler.dense", "cls.seq_relationship"),
}
"""The masked-LM head, the pooler's matrix and the classifier of sentence pairs."""


def load_whole(backbone: Backbone, new_tokens: dict[str, str]) -> PreTrainedModel:
    """All of it trains. `new_tokens` are by what they mean, in words.

    A new token starts as the mean of its words' embeddings, and as the least likely prediction.
    """
    model, tokenizer = load_as(AutoModelForPreTraining, backbone), backbone.tokenizer
    ids = tokenizer.ids_once_added(tuple(new_tokens.values()))
    least_likely = model.get_output_embeddings().bias.min().item()
    if max(ids, default=0) >= backbone.shape.vocabulary:
        model.resize_token_embeddings(max(ids) + 1, mean_resizing=False)
    embeddings, bias = model.get_input_embeddings().weight, model.get_output_embeddings().bias
    with torch.no_grad():
        for id, words in zip(ids, tokenizer.pieces(list(new_tokens)), strict=True):
            if id >= tokenizer.size:  # The backbone may come from an earlier joint run.
                embeddings[id] = embeddings[words or [tokenizer.mask_id]].mean(0)
                bias[id] = least_likely
    return model


def own_heads(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The model's own modules, as functions of hidden states: [R, d] to logits."""
    words, pooler, classifier = map(model.get_submodule, HEADS[model.config.model_type])
    return {"words": words, "pairs": nn.Sequential(pooler, nn.Tanh(), classifier)}
