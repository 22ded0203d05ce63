"""Computes attention within each text of a batch that has no padding.

All kinds take queries [R, heads, size] with keys and values [T, heads, size], and return
[R, heads, size]. None drops attention weights: a CPU's fast kernel cannot, and a recipe should
train the same way everywhere.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from keblm_ray.model.batch import Batch, Integers, blocks_of, offsets_of
from keblm_ray.model.device import autocast_type, for_products, is_ampere_or_newer, to_device

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

GROUP_SPREAD = 16
"""The keys of a group are padded to a multiple of this, which fills a CPU's vector registers."""
SHARED_BLOCK = 32
"""Short texts share a block of at most this many tokens."""
MOST_TEXTS_IN_A_KERNEL = 65_535
TILE = 64
"""On a GPU, the memory-efficient kernel takes so many queries and keys at a time, and
FlashAttention twice as many. A short text costs as much as a whole tile."""
FLASH_TILE_COST = 3
"""On an H100, a tile of FlashAttention takes as long as so many of the other kernel's."""
FEWEST_TEXTS_TO_PACK = 1000
"""With fewer texts a GPU waits for its host, so packing them would only add work."""
MOST_FILLERS_FOR_A_TEXT = 1
"""Packing saves each text about the cost of four tokens, and fillers may use a quarter of that."""


class AttentionConfig(NamedTuple):
    """Says how a layer's attention uses positions. BERT's does not use them."""

    theta: float | None = None
    """Rotary position embeddings have this base."""
    window: int | None = None
    """With a sliding window, it sees only this many tokens on each side."""


class Window(NamedTuple):
    size: int
    query_positions: Integers
    key_positions: Integers


def attention_for_batch(
    batch: Batch, config: AttentionConfig, only_rows: bool, head_size: int, device: torch.device
) -> Attention:
    """Plans one batch's attention for all layers with that `config`.

    The queries are the batch's `rows` if `only_rows` is set, and otherwise all its tokens.
    """
    rows = batch.rows if only_rows else slice(None)
    queries, window = batch.rows_per_text if only_rows else batch.lengths, None
    if config.window is not None and batch.lengths.max() > config.window + 1:
        window = Window(config.window, batch.positions[rows], batch.positions)
    attention = plan_attention(queries, batch.lengths, head_size, device, window)
    if config.theta is None:
        return attention
    rotate_keys = RotaryEmbedding(batch.positions, config.theta, head_size, device)
    rotate_queries = rotate_keys
    if only_rows:
        rotate_queries = RotaryEmbedding(batch.positions[rows], config.theta, head_size, device)
    return lambda query, key, value: attention(rotate_queries(query), rotate_keys(key), value)


def plan_attention(
    queries: Integers,
    keys: Integers,
    head_size: int,
    device: torch.device,
    window: Window | None = None,
) -> Attention:
    """Returns the fastest kernel that suits. `queries` and `keys` are each text's counts."""
    dtype = autocast_type(device)
    if device.type != "cuda" or head_size % 8 or len(keys) > MOST_TEXTS_IN_A_KERNEL:
        return GroupedAttention(queries, keys, device, window)
    is_new, asks_all = is_ampere_or_newer(device), bool((queries == keys).all())
    if window and dtype and is_new and asks_all:  # It takes a query's position from its place.
        return FlashAttention(queries, keys, device, window.size)
    if window or (dtype == torch.bfloat16 and not is_new):
        return GroupedAttention(queries, keys, device, window)
    if asks_all and _fills_tiles(keys):
        return PackedAttention(keys, device)
    flash_cost = FLASH_TILE_COST * _tiles(queries, keys, 2 * TILE)
    if dtype and is_new and flash_cost < _tiles(queries, keys, TILE):
        return FlashAttention(queries, keys, device)
    return EfficientAttention(queries, keys, device)


def packed_for(batch: Batch, device: torch.device) -> tuple[Batch, Integers] | None:
    """Returns the batch `in_blocks` for `PackedAttention`, if that would be faster."""
    lengths = batch.lengths
    if device.type != "cuda" or len(lengths) < FEWEST_TEXTS_TO_PACK or lengths.max() > TILE:
        return None
    packed, places = batch.in_blocks(TILE)
    fillers = len(packed.ids) - len(batch.ids)
    return (packed, places) if fillers <= MOST_FILLERS_FOR_A_TEXT * len(lengths) else None


def _tiles(queries: Integers, keys: Integers, size: int) -> int:
    return int(np.ceil(queries / size) @ np.ceil(keys / size))


def _fills_tiles(lengths: Integers) -> bool:
    """Returns whether a text ends at the end of each tile, and the last one does so too."""
    ends = np.cumsum(lengths)
    return bool(np.count_nonzero(ends % TILE == 0) * TILE == ends[-1])


class RotaryEmbedding:
    """Turns units i and i + size/2 of each head by the angle position · θ^(−2i/size)."""

    def __init__(self, positions: Integers, theta: float, size: int, device: torch.device) -> None:
        rates = 1 / theta ** (torch.arange(0, size, 2, device=device) / size)
        angles = to_device(positions, device, torch.float32)[:, None, None] * rates
        cos, sin = angles.cos(), angles.sin()  # [rows, 1, size/2]
        self.cos = for_products(torch.cat([cos, cos], 2))
        self.sin = for_products(torch.cat([-sin, sin], 2))

    def __call__(self, heads: Tensor) -> Tensor:  # [rows, heads, size]
        return heads * self.cos + heads.roll(heads.shape[2] // 2, 2) * self.sin


class FlashAttention:
    """Runs FlashAttention on the texts' offsets, in half precision on Ampere or newer GPUs.

    Its public form, `varlen_attn`, costs the host far more, and imports the compiler.
    """

    def __init__(
        self, queries: Integers, keys: Integers, device: torch.device, window: int | None = None
    ) -> None:
        self.offsets = _Offsets.of(queries, keys, device)
        self.window = {"window_size_left": window, "window_size_right": window}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        plain = {"dropout_p": 0.0, "is_causal": False, "return_debug_mask": False}
        output, *_ = torch.ops.aten._flash_attention_forward(
            query, key, value, *self.offsets, **plain, **self.window
        )
        return output


class EfficientAttention:
    """Runs torch's memory-efficient kernel on the texts' offsets, in any precision.

    Its public form takes nested tensors, which cost the host far more than this one call.
    """

    def __init__(self, queries: Integers, keys: Integers, device: torch.device) -> None:
        self.offsets = _Offsets.of(queries, keys, device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _efficient([tensor[None] for tensor in (query, key, value)], None, self.offsets)


class PackedAttention:
    """Runs the memory-efficient kernel on whole tiles, whose texts are masked from each other.

    The batch must be `in_blocks` of a tile, and every token must be a query.
    """

    def __init__(self, lengths: Integers, device: torch.device) -> None:
        texts = to_device(np.repeat(np.arange(len(lengths)), lengths), device).view(-1, 1, TILE, 1)
        self.bias = for_products(torch.where(texts == texts.mT, 0, -torch.inf))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        tiles = [tensor.unflatten(0, (-1, TILE)) for tensor in (query, key, value)]
        return _efficient(tiles, self.bias.expand(-1, query.shape[1], -1, -1), [None] * 4)


class _Offsets(NamedTuple):
    queries: Tensor
    keys: Tensor
    most_queries: int
    most_keys: int

    @classmethod
    def of(cls, queries: Integers, keys: Integers, device: torch.device) -> "_Offsets":
        starts = [to_device(offsets_of(counts), device, torch.int32) for counts in (queries, keys)]
        return cls(starts[0], starts[1], int(queries.max()), int(keys.max()))


def _efficient(inputs: Sequence[Tensor], bias: Tensor | None, offsets: Sequence[Any]) -> Tensor:
    """Takes queries, keys and values as [blocks, tokens, heads, size], and joins the blocks."""
    output, *_ = torch.ops.aten._efficient_attention_forward(
        *inputs,
        bias,
        *offsets,
        dropout_p=0.0,
        custom_mask_type=0,
        compute_log_sumexp=any(tensor.requires_grad for tensor in inputs),
    )
    return output.flatten(0, 1)


class GroupedAttention:
    """Pads for attention alone, in groups of blocks of about one length.

    A block is one text, or several short ones that are masked from each other. A CPU's kernel
    takes longer to start on a name than to compute it, so names are twice as fast together.
    """

    def __init__(
        self, queries: Integers, keys: Integers, device: torch.device, window: Window | None = None
    ) -> None:
        blocks = blocks_of(keys, SHARED_BLOCK)
        spread = (np.maximum(np.bincount(blocks, keys), SHARED_BLOCK) - 1) // GROUP_SPREAD
        groups = [np.flatnonzero(spread == value) for value in np.unique(spread)]
        self.queries = _Padding.of(queries, blocks, groups, device, multiple=1)
        self.keys = _Padding.of(keys, blocks, groups, device, multiple=GROUP_SPREAD)
        self.visible = []
        for group, asking, seen in zip(groups, self.queries.texts, self.keys.texts, strict=True):
            # An unused slot asks as the block's first row does, so that it sees something.
            asking = np.where(asking < 0, asking[:, :1], asking)
            is_shared = np.isin(blocks, group).sum() > len(group)
            visible = (asking if is_shared else asking[:, :1])[:, :, None] == seen[:, None]
            self.visible.append(to_device(visible[:, None], device, torch.bool))
        if window:
            places = (
                self.queries.pad(to_device(window.query_positions[:, None, None], device)),
                self.keys.pad(to_device(window.key_positions[:, None, None], device)),
            )
            self.visible = [
                real & (key.mT >= query - window.size) & (key.mT <= query + window.size)
                for real, query, key in zip(self.visible, *places, strict=True)
            ]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if query.is_cpu and query.requires_grad and autocast_type(query.device):
            # torch 2.13's backward pass on a CPU takes seven times as long in bf16 as in float32.
            with torch.autocast("cpu", enabled=False):
                return self(query.float(), key.float(), value.float()).to(query.dtype)
        padded = self.queries.pad(query), self.keys.pad(key), self.keys.pad(value)
        outputs = [
            scaled_dot_product_attention(q, k, v, attn_mask=visible)
            for q, k, v, visible in zip(*padded, self.visible, strict=True)
        ]
        return self.queries.unpad(outputs)


@dataclass(frozen=True)
class _Padding:
    """Maps between packed rows and the padded slots of all groups, laid end to end."""

    row_of_slot: Tensor
    slot_of_row: Tensor
    texts: list[Integers]
    """Each group has the text in each of its slots, or −1 for padding, as [blocks, width]."""

    @classmethod
    def of(
        cls,
        counts: Integers,
        blocks: Integers,
        groups: Sequence[Integers],
        device: torch.device,
        multiple: int,
    ) -> "_Padding":
        text_of_row = np.repeat(np.arange(len(counts)), counts)
        by_block = np.argsort(blocks[text_of_row], stable=True)
        sizes = np.bincount(blocks[text_of_row])
        starts, rows, texts = offsets_of(sizes), [], []
        for group in groups:
            places = np.arange(math.ceil(sizes[group].max() / multiple) * multiple)
            is_real = places < sizes[group, None]
            rows.append(by_block[starts[group, None] + places * is_real])
            texts.append(np.where(is_real, text_of_row[rows[-1]], -1))
        row_of_slot = np.concatenate(rows, axis=None)
        real_slots = np.flatnonzero(np.concatenate(texts, axis=None) >= 0)
        slot_of_row = np.empty_like(real_slots)
        slot_of_row[row_of_slot[real_slots]] = real_slots
        return cls(to_device(row_of_slot, device), to_device(slot_of_row, device), texts)

    def pad(self, rows: Tensor) -> list[Tensor]:
        """Turns [rows, heads, size] into [blocks, heads, width, size] for each group."""
        slots = rows.index_select(0, self.row_of_slot).split([texts.size for texts in self.texts])
        return [
            group.unflatten(0, texts.shape).transpose(1, 2)
            for group, texts in zip(slots, self.texts, strict=True)
        ]

    def unpad(self, groups: list[Tensor]) -> Tensor:
        slots = [group.transpose(1, 2).flatten(0, 1) for group in groups]
        return (torch.cat(slots) if len(slots) > 1 else slots[0]).index_select(0, self.slot_of_row)
