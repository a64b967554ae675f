"""The GDN state, which changes once a block and is shared by a key-value head's query heads."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..chunks import decays, to_chunks
from ..gated_delta_rule.chunked import chunk_updates
from ..gated_delta_rule.reference import unit_length
from ..layout import take
from .attention import from_tiles, in_tiles

# The count of dropped tokens at which the state's logit has no term for it.
TYPICAL_COUNT = 1024
READ_EPSILON = 1e-4


class Writes(NamedTuple):
    """What a layer makes of tokens that leave the window, all in at least fp32.

    Attributes:
        score: [S, T, KV]. The highest of a block are kept.
        key, value: [S, T, KV, D], as the state takes them.
        log_decay, beta: [S, T, KV], the gates of the delta rule.
    """

    score: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor


def block_states(writes: Writes, first: Tensor, block: int) -> Tensor:
    """[S, 1 + blocks, KV, D, D]: the state `first` [S, KV, D, D], and that after each block of `writes`."""
    sequences, _, heads, size = writes.key.shape
    inputs = unit_length(writes.key), writes.value, writes.log_decay[..., None], writes.beta[..., None]
    key, value, log_decay, beta = (to_chunks(x, block) for x in inputs)
    _, _, carry, add = chunk_updates(key, value, beta, *decays(log_decay))

    # Each pass joins every block's update with that of as many blocks before it, so n blocks take log n passes.
    updates = torch.cat([carry, add], -1)
    stride = sequences * heads
    while stride < len(updates):
        carry, add = updates[stride:].split(size, -1)
        updates = torch.cat([updates[:stride], torch.baddbmm(F.pad(add, (size, 0)), carry, updates[:-stride])])
        stride *= 2
    carry, add = updates.unflatten(0, (-1, sequences, heads)).transpose(0, 1).split(size, -1)
    return torch.cat([first[:, None], carry @ first[:, None] + add], 1)


def read_states(query: Tensor, states: Tensor, which: Tensor, block: int) -> Tensor:
    """[S, T, H, D]: what `query` [S, T, H, D] reads from the state `which` [S, T] of `states` [S, n, KV, D, D]."""
    length, heads = query.shape[1], states.shape[2]
    tile = min(length, block)
    tiles = in_tiles(query, tile, heads)
    # The tokens of a tile lie in at most two blocks.
    earlier = which[:, ::tile]
    is_earlier = which == earlier.repeat_interleave(tile, 1)[:, :length]
    both = torch.cat([states, torch.cat([states[:, 1:], states[:, -1:]], 1)], -1)
    first, second = from_tiles(tiles @ take(both, earlier), tile, length).chunk(2, -1)
    return first.where(is_earlier[..., None, None], second)
