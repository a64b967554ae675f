"""A token-wise layer's place in a Transformers cache."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

from ..ops.token_wise.pools import Pools, Tokens
from ..ops.token_wise.settings import Settings

# While the past is recorded, calls of a few tokens add up to at most this many that can be taken back.
_MOST_DRAFTED = 256


class Drafts(NamedTuple):
    """The latest tokens [B, T, ...], which may yet be taken back. `real` [B, T] is false at pads."""

    tokens: Tokens
    real: Tensor

    def map(self, change: Callable[[Tensor], Tensor]) -> "Drafts":
        return Drafts(self.tokens.map(change), change(self.real))

    def followed_by(self, later: "Drafts") -> "Drafts":
        entries = torch.cat([self.tokens.entries, later.tokens.entries], 1)
        rotations = torch.cat([self.tokens.rotations, later.tokens.rotations], 1)
        return Drafts(Tokens(None, entries, rotations), torch.cat([self.real, later.real], 1))


class TokenWiseCacheLayer(LinearAttentionLayer):
    """A closed block cannot be opened again, so tokens that may be rejected wait in `drafts` until they are not.

    Attributes:
        pools: Row b of the batch has slot b. None before the first call.
        seen: For each row, how many tokens of its present document the pools have taken.
        settings: What the pools were filled with.
        length: The count of positions so far, with pads and drafts.
        undoable: How many of them `crop` can take back.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.pools: Pools | None = None
        self.seen: list[int] = []
        self.settings: Settings | None = None
        self.drafts: Drafts | None = None
        self.length = 0
        self.undoable = 0

    def get_seq_length(self) -> int:
        return self.length

    def open(self, settings: Settings, like: Tensor) -> Pools:
        """The pools, for a call with the tokens `like` [B, ...]."""
        if self.pools is None:
            self.pools = Pools.empty(len(like), settings, like.dtype, like.device)
            self.seen, self.settings = [0] * len(like), settings
        if settings != self.settings:
            raise ValueError(
                "This cache was filled by another student, or with another `keep_tokens`, `cache_bits` or `window`. "
                "Read the text again."
            )
        if len(like) != len(self.seen):
            raise ValueError(f"This cache holds {len(self.seen)} rows, and the call has {len(like)}. Reset it first.")
        return self.pools

    @property
    def is_settled(self) -> bool:
        """Whether tokens go straight into the pools, with none that wait or may be taken back."""
        return not self.record_past and self.drafts is None

    def reserve(self, tokens: int) -> None:
        """Make room in open pools for rows of so many tokens."""
        if self.pools is not None and self.settings is not None:
            self.pools.make_room(self.settings.blocks_after(tokens))

    def count_tokens(self, length: int) -> None:
        """For kernels that give every row `length` more tokens."""
        self.note_call(length)
        self.seen = [count + length for count in self.seen]
        self.reserve(max(self.seen))

    def copy_from(self, other: "TokenWiseCacheLayer", length: int) -> None:
        """Take over a single row of `length` tokens, which `other` has counted with the pads behind them."""
        assert other.pools is not None and other.settings is not None
        blocks = other.settings.blocks_after(length)
        pools = other.pools
        closed = {name: getattr(pools, name)[:, :blocks] for name in ("codes", "scales", "phases")}
        self.pools = dataclasses.replace(pools, **closed).map(Tensor.clone)
        self.settings, self.seen, self.length = other.settings, [length], length

    def note_call(self, length: int) -> None:
        self.length += length
        kept = self.recurrent_states_to_keep if self.record_past else -1
        is_draft = length <= kept + 1
        self.undoable = min(self.undoable + length, kept + _MOST_DRAFTED) if is_draft else max(kept, 0)

    def crop(self, tokens_to_remove: int) -> None:
        count = -int(tokens_to_remove)
        if not 0 <= count <= self.undoable:
            raise ValueError(
                f"This cache can take back {self.undoable} tokens, not {count}: no more than the n of "
                "`activate_past_recording(recurrent_states_to_keep=n)`, given as `crop(-n)`. Read the text again."
            )
        if count and self.drafts is not None:
            self.drafts = self.drafts.map(lambda x: x[:, :-count])
        self.length -= count
        self.undoable = 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.pools is None:
            return
        rows = beam_idx.tolist()
        self.pools = self.pools.map(lambda x: x[rows])
        self.seen = [self.seen[row] for row in rows]
        if self.drafts is not None:
            self.drafts = self.drafts.map(lambda x: x[rows])

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        if self.pools is not None:
            self.reorder_cache(torch.arange(len(self.seen))[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self.seen)).repeat_interleave(repeats))


def token_wise_layers(cache: Cache) -> list[TokenWiseCacheLayer]:
    return [layer for layer in cache.layers if isinstance(layer, TokenWiseCacheLayer)]


def token_wise_layer(stock: LinearAttentionLayer) -> TokenWiseCacheLayer:
    """What takes the place of a layer that Transformers has made."""
    if isinstance(stock, TokenWiseCacheLayer):
        return stock
    if stock.get_seq_length():
        raise ValueError("This cache was filled by another model. Read the text again.")
    layer = TokenWiseCacheLayer()
    if stock.record_past:
        layer.activate_past_recording(stock.recurrent_states_to_keep)
    return layer
