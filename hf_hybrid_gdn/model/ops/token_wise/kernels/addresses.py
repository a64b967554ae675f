"""Where a sequence's window, state and closed blocks lie: in its slot of dense pools, or in an engine's pages.

An `index` counts tokens from the start of their document.
"""

import triton
import triton.language as tl


@triton.jit
def in_slot(pool: tl.tensor, slot: tl.tensor, SIZE: tl.constexpr, shape: tl.constexpr) -> tl.tensor:
    """The start of a slot, or of a page. Dense slots have `SIZE` elements."""
    if shape.page_bytes:
        return pool + slot * (shape.page_bytes * 8 // pool.dtype.element_ty.primitive_bitwidth)
    else:
        return pool + slot * SIZE


@triton.jit
def window_places(index: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    return tl.where(index < shape.sinks, index, shape.sinks + index % shape.ring)


@triton.jit
def window_rows(memory: tl.tuple, slot: tl.tensor, places: tl.tensor, head: tl.tensor, shape: tl.constexpr) -> tuple:
    """Pointers to the keys, which their values follow, and to the rotations."""
    entry: tl.constexpr = 2 * shape.size
    table: tl.constexpr = shape.size // 2 * 2
    window = in_slot(memory.window, slot, (shape.sinks + shape.ring) * shape.heads * entry, shape)
    rotations = in_slot(memory.rotations, slot, (shape.sinks + shape.ring) * table, shape)
    return window + (places * shape.heads + head) * entry, rotations + places * table


@triton.jit
def find_state(memory: tl.tuple, slot: tl.tensor, head: tl.tensor, closed: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """The state after `closed` blocks. Before the first, a page holds what its last user left."""
    area: tl.constexpr = shape.size * shape.size
    states = in_slot(memory.states, slot, shape.states * shape.heads * area, shape)
    return states + (closed % shape.states * shape.heads + head) * area


@triton.jit
def find_home(
    number: tl.tensor, slot: tl.tensor, capacity: tl.tensor, memory: tl.tuple, shape: tl.constexpr
) -> tl.tensor:
    """For the call's sequence `number`: a pointer to its row of the table or, in dense pools, its first block."""
    if shape.page_bytes:
        return memory.table + tl.load(memory.table_rows + number) * shape.table_width
    else:
        return slot * capacity


@triton.jit
def find_blocks(home: tl.tensor, blocks: tl.tensor, wanted: tl.tensor, shape: tl.constexpr) -> tuple:
    """For `find_stored`: the pages of closed `blocks`, and their places there. `wanted` may be None.

    `home` is from `find_home`.
    """
    if shape.page_bytes:
        closing_token = (blocks + shape.lag + 1) * shape.block
        cells = home + closing_token // shape.page_tokens
        pages = tl.load(cells) if wanted is None else tl.load(cells, wanted, 0)
        return pages.to(tl.int64), closing_token % shape.page_tokens // shape.block
    else:
        return home, blocks


@triton.jit
def find_stored(
    pool: tl.tensor, found: tl.tuple, rows: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, shape: tl.constexpr
) -> tl.tensor:
    """Pointers to one `row` of each block from `find_blocks`. A block has `rows` of `WIDTH` elements in `pool`."""
    pages, places = found
    start = in_slot(pool, pages if shape.page_bytes else pages * rows, WIDTH, shape)
    return start + (places * rows + row).to(tl.int64) * WIDTH
