"""Triton kernels for the kept heads' attention of a single token over its cache."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

_KEYS_AT_ONCE = 64
# A core holds this many programs at once. The keys are split until they are all in use, and no further.
_PROGRAMS_A_CORE = 3
_MOST_SPLITS = 128
_FEWEST_BLOCKS = 2


@triton.jit(do_not_specialize=["length", "span", "mask_stride"])
def _attend_to_span(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Mask: tl.tensor, Sums: tl.tensor, Masses: tl.tensor,
    q_stride: tl.tensor, row_stride: tl.tensor, head_stride: tl.tensor, mask_stride: tl.tensor,
    length: tl.tensor, span: tl.tensor, scale: tl.tensor,
    GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """All the query heads that share one key head, over one span of its keys."""
    row, head, split = tl.program_id(0).to(tl.int64), tl.program_id(2).to(tl.int64), tl.program_id(1)
    # The count of heads differs from layer to layer, and as a constant would cost a compilation each.
    program = row * tl.num_programs(2) + head
    # A matrix product needs at least 16 rows and columns.
    g, i = tl.arange(0, triton.next_power_of_2(max(GROUP, 16))), tl.arange(0, triton.next_power_of_2(max(SIZE, 16)))
    used = (g < GROUP)[:, None] & (i < SIZE)[None, :]
    q = tl.load(Q + row * q_stride + (head * GROUP + g[:, None]) * SIZE + i[None, :], used, 0.0)

    peak, mass, total = (
        tl.full(g.shape, -1e30, tl.float32),
        tl.zeros(g.shape, tl.float32),
        tl.zeros(q.shape, tl.float32),
    )
    for start in range(split * span, tl.minimum((split + 1) * span, length), BLOCK):
        position = start + tl.arange(0, BLOCK)
        visible = position < length
        if Mask is not None:
            visible &= tl.load(Mask + row * mask_stride + position, visible, 0) != 0
        cells = row * row_stride + head * head_stride + position[:, None] * SIZE + i[None, :]
        wanted = visible[:, None] & (i < SIZE)[None, :]
        scores = tl.dot(q, tl.trans(tl.load(K + cells, wanted, 0.0))) * scale
        scores = tl.where(visible[None, :], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = total * fade[:, None] + tl.dot(weights.to(q.dtype), tl.load(V + cells, wanted, 0.0))
        peak, mass = higher, mass * fade + tl.sum(weights, 1)

    slots = (program * GROUP + g) * tl.num_programs(1) + split
    mass = tl.maximum(mass, 1e-30)
    tl.store(Sums + slots[:, None] * SIZE + i[None, :], total / mass[:, None], used)
    tl.store(Masses + slots, peak + tl.log(mass), g < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge_spans(
    Sums: tl.tensor, Masses: tl.tensor, Output: tl.tensor, splits: tl.tensor, SIZE: tl.constexpr, MOST: tl.constexpr
) -> None:
    program, split, i = tl.program_id(0).to(tl.int64), tl.arange(0, MOST), tl.arange(0, triton.next_power_of_2(SIZE))
    slots = program * splits + split
    log_mass = tl.load(Masses + slots, split < splits, float("-inf"))
    shares = tl.exp(log_mass - tl.max(log_mass))
    sums = tl.load(Sums + slots[:, None] * SIZE + i[None, :], (split < splits)[:, None] & (i < SIZE)[None, :], 0.0)
    tl.store(Output + program * SIZE + i, tl.sum(sums * shares[:, None], 0) / tl.sum(shares), i < SIZE)


@functools.cache
def _programs(device: torch.device) -> int:
    cores = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 16
    return _PROGRAMS_A_CORE * cores


def attend(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Softmax attention [B, 1, H * D] of `q` [B, H, 1, D] over `keys` and `values` [B, KV, S, D].

    Each key is read once, however many heads share it, and not at all where `mask` [B or 1, 1, 1, S] is false.
    """
    (batch, heads, _, size), (_, kv_heads, length, _) = q.shape, keys.shape
    if keys.stride() != values.stride() or keys.stride()[2:] != (size, 1):
        keys, values = keys.contiguous(), values.contiguous()
    q = q if q[0].is_contiguous() else q.contiguous()
    mask = None if mask is None else mask.contiguous().expand(batch, 1, 1, -1)
    splits = min(max(_programs(q.device) // (batch * kv_heads), 1), _MOST_SPLITS)
    span = max(-(-length // (splits * _KEYS_AT_ONCE)), _FEWEST_BLOCKS) * _KEYS_AT_ONCE
    splits = -(-length // span)
    sums, masses = (q.new_empty(batch * heads, splits, n, dtype=torch.float32) for n in (size, 1))
    output = q.new_empty(batch, 1, heads * size)
    strides = q.stride(0), *keys.stride()[:2], 0 if mask is None else mask.stride(0)
    shape = heads // kv_heads, size, _KEYS_AT_ONCE
    with torch.cuda.device_of(q):
        _attend_to_span[batch, splits, kv_heads](
            q, keys, values, mask, sums, masses, *strides, length, span, scale, *shape, num_stages=3
        )
        _merge_spans[(batch * heads,)](sums, masses, output, splits, size, _MOST_SPLITS)
    return output
