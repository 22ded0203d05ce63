"""Exact nearest neighbours by dot product, among more vectors than need fit in memory."""

from collections.abc import Iterable

import torch
from torch import Tensor

SCORES_AT_ONCE = 2**24


def nearest(queries: Tensor, blocks: Iterable[Tensor], count: int) -> list[list[tuple[int, float]]]:
    """For each of `queries` [Q, d], its best rows in all `blocks`, with their scores."""
    scores = queries.new_empty(len(queries), 0)  # [Q, up to count], the best so far.
    rows, start = scores.long(), 0
    with torch.autocast(queries.device.type, enabled=False):
        for block in blocks:
            block = block.to(queries.device)
            parts = queries.split(SCORES_AT_ONCE // len(block) + 1)
            best = [(part @ block.T).topk(min(count, len(block))) for part in parts]
            scores = torch.cat([scores, torch.cat([each.values for each in best])], 1)
            rows = torch.cat([rows, torch.cat([each.indices for each in best]) + start], 1)
            scores, order = scores.sort(descending=True, stable=True)
            scores, rows = scores[:, :count], rows.gather(1, order[:, :count])
            start += len(block)
    by_query = zip(rows.tolist(), scores.tolist(), strict=True)
    return [list(zip(*own, strict=True)) for own in by_query]
