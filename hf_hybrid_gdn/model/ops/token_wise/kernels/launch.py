"""The sizes that the kernels are compiled for, and the tables that they read."""

import functools
import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from ...backends import on_device
from ..arguments import Pages, Weights
from ..pools import Pools
from ..rounding import PHASES, mixing_matrix, phase_table
from ..settings import Settings

# For Hopper, the assembler that comes with Triton 3.6 and 3.7 miscompiles products of 64 rows with narrower tiles:
# https://github.com/triton-lang/triton/issues/11366
_NARROWEST = 64


class Hardware(NamedTuple):
    """A device's count of cores, the bytes of shared memory that one program can have, and whether it is NVIDIA's."""

    cores: int
    shared_memory: int
    has_ptx: bool


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":  # Triton's interpreter
        return Hardware(4, 2**18, has_ptx=False)
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Hardware(properties["multiprocessor_count"], properties["max_shared_mem"], not torch.version.hip)


class Shape(NamedTuple):
    """A kernel's constants. The counts are not among them, so all the layers share one compilation.

    Attributes:
        size, heads, groups: D, KV, and H / KV.
        block, lag, span, sinks, bits, reach, scaling: As in `Settings`.
        softcap: 0 for none.
        ring, states: The places in a window's ring, and the states that each head holds.
        page_bytes, page_tokens, table_width: Of `Pages`, or 0.
        counted_blocks: As in `Weights`.
        channels: `size`, rounded up for a tile.
        rows: The tokens in a tile of the state's work. A block is written to the state in chunks of so many.
        width: The channels that a product with a D x D matrix takes at once.
        queries, keys: The sides of a tile of a prompt's scores.
        stages: How many tiles a loop over keys holds at once.
        codes, code_stages: The same two for a step's loop over codes.
        group_rows, columns: `groups`, rounded up for the rows of a product, and for its columns.
        has_ptx: Whether NVIDIA's assembly language can be used.
    """

    size: int
    heads: int
    groups: int
    block: int
    lag: int
    span: int
    sinks: int
    bits: int
    reach: int
    scaling: float
    softcap: float
    counted_blocks: int
    ring: int
    states: int
    page_bytes: int
    page_tokens: int
    table_width: int
    channels: int
    rows: int
    width: int
    queries: int
    keys: int
    stages: int
    codes: int
    code_stages: int
    group_rows: int
    columns: int
    has_ptx: bool


def _tiles(channels: int, shared_memory: int) -> dict[str, int]:
    """The largest that fit. Shared memory is measured in rows of `channels` numbers in half precision."""
    room = shared_memory // (2 * channels)
    if room >= 800:
        return {"rows": 64, "width": 64, "queries": 128, "keys": 64, "stages": 3}
    if room >= 380:
        return {"rows": 64, "width": 64, "queries": 64, "keys": 64, "stages": 2}
    if room >= 190:
        return {"rows": 32, "width": 32, "queries": 32, "keys": 32, "stages": 2}
    return {"rows": 16, "width": 16, "queries": 16, "keys": 16, "stages": 1}


@functools.lru_cache(maxsize=1024)
def _shape(settings: Settings, groups: int, counted_blocks: int, device: Hardware, **storage: int) -> Shape:
    channels = triton.next_power_of_2(max(settings.head_dim, _NARROWEST))
    return Shape(
        size=settings.head_dim,
        heads=len(settings.counts),
        groups=groups,
        block=settings.block,
        lag=settings.lag,
        span=settings.span,
        sinks=settings.sinks,
        bits=settings.bits,
        reach=settings.reach,
        scaling=settings.scaling,
        softcap=settings.softcap or 0.0,
        counted_blocks=counted_blocks,
        **storage,
        channels=channels,
        **_tiles(channels, device.shared_memory),
        codes=32,
        code_stages=2,
        group_rows=triton.next_power_of_2(max(groups, 16)),
        columns=triton.next_power_of_2(max(groups, 8)),
        has_ptx=device.has_ptx,
    )


def shape_of(weights: Weights, pools: Pools, pages: Pages | None, settings: Settings) -> Shape:
    heads, window = len(settings.counts), pools.window
    return _shape(
        settings,
        len(weights.read.bias) // heads,
        weights.counted_blocks,
        hardware(window.device),
        ring=window.shape[1] - settings.sinks,
        states=pools.states.shape[1] // heads,
        page_bytes=0 if pages is None else window.stride(0) * window.itemsize,
        page_tokens=0 if pages is None else pages.tokens,
        table_width=0 if pages is None else pages.table.stride(0),
    )


def capacity_of(pools: Pools, pages: Pages | None) -> int:
    """The most closed blocks that a sequence can have."""
    return pools.codes.shape[1] if pages is None else pages.blocks


class Memory(NamedTuple):
    """A layer's `Pools`, and what it takes to read their codes.

    Attributes:
        table, table_rows: Those of `Pages`, or None.
        firsts: [KV + 1]: where each head's entries start in a block, and then E.
        centre, unit: The fields of `Codec`.
        mixing: [channels, channels], with its columns in the order in which the codes lie in memory.
            Its precision is that of every product with the new weights.
        circle: [phases, 2], the cosine and sine of each.
    """

    window: Tensor
    rotations: Tensor
    states: Tensor
    codes: Tensor
    scales: Tensor
    phases: Tensor
    table: Tensor | None
    table_rows: Tensor | None
    firsts: Tensor
    centre: Tensor
    unit: Tensor
    mixing: Tensor
    circle: Tensor


@functools.cache
def _tables(size: int, channels: int, bits: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    matrix = mixing_matrix(size, torch.device("cpu"), torch.float32)
    if bits == 4:  # a byte has one channel from each half
        matrix = torch.stack(matrix.chunk(2, 1), -1).flatten(1)
    circle = phase_table(torch.arange(PHASES, device="cpu"), torch.float32).T.contiguous()
    return F.pad(matrix, (0, channels - size, 0, channels - size)).to(device, dtype), circle.to(device)


def memory_of(weights: Weights, pools: Pools, pages: Pages | None, settings: Settings, shape: Shape) -> Memory:
    window = pools.window
    firsts = on_device((0, *itertools.accumulate(settings.counts)), window.device, torch.int32)
    # The new weights work on standardised numbers, which fp16 holds more finely than bf16.
    dtype = torch.float16 if window.dtype.itemsize == 2 else torch.float32
    tables = _tables(shape.size, shape.channels, shape.bits, window.device, dtype)
    stored = window, pools.rotations, pools.states, pools.codes, pools.scales, pools.phases
    table, rows = (None, None) if pages is None else (pages.table, pages.rows)
    return Memory(*stored, table, rows, firsts, weights.code_centre, weights.code_unit, *tables)
