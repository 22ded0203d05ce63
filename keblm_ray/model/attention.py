"""Attention within each text of a batch that has no padding.

All kinds take queries [R, heads, size] with keys and values [T, heads, size], and return
[R, heads, size]. None drops attention weights: `varlen_attn` cannot, and a recipe should train
the same way everywhere.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from keblm_ray.model.batch import Integers, offsets_of
from keblm_ray.model.device import autocast_type, is_ampere_or_newer, to_device

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

GROUP_SPREAD = 8
"""The texts of a group differ by fewer tokens than this."""
MOST_TEXTS_IN_A_KERNEL = 65_535


def plan_attention(
    queries: Integers, keys: Integers, head_size: int, device: torch.device
) -> Attention:
    """Lay out attention once for all layers. `queries` and `keys` are each text's counts."""
    dtype = autocast_type(device)
    if device.type != "cuda" or head_size % 8 != 0 or len(keys) > MOST_TEXTS_IN_A_KERNEL:
        return GroupedAttention(queries, keys, device)
    if dtype and is_ampere_or_newer(device):
        return VarlenAttention(queries, keys, device)
    kind = GroupedAttention if dtype == torch.bfloat16 else EfficientAttention
    return kind(queries, keys, device)


class VarlenAttention:
    """FlashAttention on offsets, for half precision on Ampere or newer GPUs."""

    def __init__(self, queries: Integers, keys: Integers, device: torch.device) -> None:
        self.query_offsets = to_device(offsets_of(queries), device, torch.int32)
        self.key_offsets = to_device(offsets_of(keys), device, torch.int32)
        self.most_queries, self.most_keys = int(queries.max()), int(keys.max())

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn  # Only now: it imports the compiler.

        offsets = self.query_offsets, self.key_offsets
        output = varlen_attn(query, key, value, *offsets, self.most_queries, self.most_keys)
        assert isinstance(output, Tensor)
        return output


class EfficientAttention(VarlenAttention):
    """The same for float32, and for fp16 on older GPUs, by torch's memory-efficient kernel.

    Its public form takes nested tensors, which cost the host far more than this one call.
    """

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output, *_ = torch.ops.aten._efficient_attention_forward(
            *(each[None] for each in (query, key, value)),
            bias=None,
            cu_seqlens_q=self.query_offsets,
            cu_seqlens_k=self.key_offsets,
            max_seqlen_q=self.most_queries,
            max_seqlen_k=self.most_keys,
            dropout_p=0.0,
            custom_mask_type=0,
            compute_log_sumexp=any(each.requires_grad for each in (query, key, value)),
        )
        return output.squeeze(0)


class GroupedAttention:
    """Pads for attention alone, in groups of texts of about one length."""

    def __init__(self, queries: Integers, keys: Integers, device: torch.device) -> None:
        bucket = (keys - 1) // GROUP_SPREAD
        groups = [np.flatnonzero(bucket == value) for value in np.unique(bucket)]
        self.queries = _Padding.of(queries, groups, device)
        self.keys = _Padding.of(keys, groups, device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        padded = self.queries.pad(query), self.keys.pad(key), self.keys.pad(value)
        outputs = [
            scaled_dot_product_attention(q, k, v, attn_mask=real[:, None, None, :])
            for q, k, v, real in zip(*padded, self.keys.real, strict=True)
        ]
        return self.queries.unpad(outputs)


@dataclass(frozen=True)
class _Padding:
    """The map between packed rows and the slots of all groups, laid end to end."""

    row_of_slot: Tensor
    slot_of_row: Tensor
    real: list[Tensor]
    """For each group, [texts, longest]: which slots hold a row of their own."""

    @classmethod
    def of(cls, counts: Integers, groups: Sequence[Integers], device: torch.device) -> "_Padding":
        starts = offsets_of(counts)
        rows, real = [], []
        for texts in groups:
            places = np.arange(counts[texts].max())
            real.append(places < counts[texts, None])
            rows.append((starts[texts, None] + places * real[-1]).ravel())
        row_of_slot = np.concatenate(rows)
        real_slots = np.flatnonzero(np.concatenate([mask.ravel() for mask in real]))
        slot_of_row = np.empty_like(real_slots)
        slot_of_row[row_of_slot[real_slots]] = real_slots
        masks = [to_device(mask, device, torch.bool) for mask in real]
        return cls(to_device(row_of_slot, device), to_device(slot_of_row, device), masks)

    def pad(self, rows: Tensor) -> list[Tensor]:
        """[rows, heads, size] to [texts, heads, longest, size] for each group."""
        slots = rows.index_select(0, self.row_of_slot).split([mask.numel() for mask in self.real])
        return [
            group.unflatten(0, mask.shape).transpose(1, 2)
            for group, mask in zip(slots, self.real, strict=True)
        ]

    def unpad(self, groups: list[Tensor]) -> Tensor:
        slots = torch.cat([group.transpose(1, 2).flatten(0, 1) for group in groups])
        return slots.index_select(0, self.slot_of_row)
