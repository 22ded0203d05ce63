"""Makes torch answer as if it had a GPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any
from unittest.mock import Mock, patch  # noqa: TID251

import torch
from torch import Tensor, nn

from benchmarks.pretended.counting import Counting

GPU = torch.device("cuda", 0)
HOPPER, TURING = (9, 0), (7, 5)


@contextmanager
def pretending(capability: tuple[int, int] = HOPPER) -> Iterator[Counting]:
    counting, move = Counting(), nn.Module.to

    def to(module: nn.Module, target: Any) -> nn.Module:
        """Replaces `nn.Module.to`, which cannot give a parameter fake data."""
        if not (isinstance(target, torch.device) and target.type == "cuda"):
            return move(module, target)
        for tensor in chain(module.parameters(), module.buffers()):
            if not tensor.is_cuda:
                fake = counting.uploaded(tensor).requires_grad_(tensor.requires_grad)
                fake._is_param = isinstance(tensor, nn.Parameter)
                torch.utils.swap_tensors(tensor, fake)
        return module

    answers = {
        **dict.fromkeys(["is_available", "is_bf16_supported"], True),
        **dict.fromkeys(["_lazy_init", "manual_seed_all", "is_current_stream_capturing"]),
        **{"device_count": 1, "current_device": 0, "get_device_capability": capability},
        "get_arch_list": [],
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, Mock(return_value=answer)))
        stack.enter_context(patch.object(Tensor, "pin_memory", lambda tensor: tensor))
        stack.enter_context(patch.object(nn.Module, "to", to))
        stack.enter_context(patch("torch.nn.functional.scaled_dot_product_attention", _attention))
        stack.enter_context(patch("torch._subclasses.fake_tensor.init_gpu_context"))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield stack.enter_context(counting)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **_: Any
) -> Tensor:
    """Calls the kernel that a GPU uses for padded batches, which a CPU build would not choose."""
    if attn_mask is not None:
        attn_mask = attn_mask.to(q.dtype).expand(*q.shape[:3], k.shape[2])
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, attn_mask, True)[0]
