"""Watching the fusion choose among the adapters."""

from contextlib import ExitStack

import torch
from adapters.composition import Fuse
from adapters.methods.modeling import BertFusion
from torch import Tensor
from transformers import PreTrainedModel

from keblm_ray.model.batch import Batch
from keblm_ray.model.device import full_precision
from keblm_ray.model.encoder import PaddedEncoder


def fusion_weights(model: PreTrainedModel, fusion: Fuse, batch: Batch) -> Tensor:
    """[layers, T, adapters]: the p of `fusion.py`, for all of the batch's tokens, on the host.

    The scores are read where the library hands them to dropout. Its own record of the weights has
    one entry for each module, so it loses all but the last of ALBERT's shared depths.
    """
    scores: list[Tensor] = []
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, BertFusion):
                hook = module.dropout.register_forward_hook(lambda _, __, own: scores.append(own))
                hooks.enter_context(hook)
        PaddedEncoder(model).inference(fusion)(batch)
    real = torch.arange(batch.lengths.max()) < torch.tensor(batch.lengths)[:, None]
    return full_precision(torch.stack(scores).cpu()[:, real]).softmax(-1)
