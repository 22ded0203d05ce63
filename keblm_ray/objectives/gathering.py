"""All workers' rows, for a loss that compares a whole batch, however many workers there are."""

import torch
import torch.distributed as dist
from torch import Tensor


def gather(own: Tensor) -> Tensor:
    workers = dist.get_world_size() if dist.is_initialized() else 1
    if workers == 1:
        return own
    parts = [torch.empty_like(own) for _ in range(workers)]
    dist.all_gather(parts, own.detach().contiguous())
    # Every worker computes the same loss, so the gradient that each of the others would send back
    # for these rows equals our own. Multiplying it saves that exchange.
    parts[dist.get_rank()] = own.detach() + workers * (own - own.detach())
    return torch.cat(parts)
