"""The library's own forward pass, which serves any architecture, and pads each text."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from adapters import AdapterSetup
from adapters.composition import Fuse
from adapters.methods.modeling import BertFusion
from torch import Tensor

from keblm_ray.model.batch import Batch, Integers
from keblm_ray.model.device import full_precision, to_device


def padded_forward(model: Any, batch: Batch, setup: str | Fuse | None, dropout: bool) -> Tensor:
    """The last hidden states at the batch's `rows`: [R, d]."""
    real = np.arange(batch.lengths.max()) < batch.lengths[:, None]

    def padded(values: Integers, filler: int) -> Tensor:
        slots = np.full(real.shape, filler)
        slots[real] = values
        return to_device(slots, model.device)

    ids = padded(batch.ids, model.config.pad_token_id or 0)
    inputs = {"input_ids": ids, "attention_mask": to_device(real, model.device)}
    # DistilBERT has no token types, though its tokenizer gives them.
    if batch.segments is not None and getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = padded(batch.segments, 0)
    with AdapterSetup(setup) if setup is not None else nullcontext():
        output = model.base_model.train(dropout)(**inputs)
    slots = to_device(np.flatnonzero(real)[batch.rows], model.device)
    return output.last_hidden_state.flatten(0, 1).index_select(0, slots)


@torch.no_grad()
def fusion_weights(model: Any, adapters: Sequence[str], batch: Batch) -> Tensor:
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
        padded_forward(model, batch, Fuse(*adapters), dropout=False)
    real = torch.arange(batch.lengths.max()) < torch.tensor(batch.lengths)[:, None]
    return full_precision(torch.stack(scores).cpu()[:, real]).softmax(-1)
