"""Transformers' cache layers for recurrent states, with the operations that its attention layers have too."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionAndFullAttentionLayer, LinearAttentionLayer


class RecurrentLayer(LinearAttentionLayer):
    """Its rows can be repeated and selected, and it refuses to take back tokens that it has no earlier state for.

    Attributes:
        undoable: How many of the latest tokens `crop` can take back.
    """

    undoable = 0
    recurrent_states_history: dict[int, list[Tensor]]

    def get_seq_length(self) -> int | Tensor:
        """The stock layer hands out its own counter, which later calls would change in the caller's hands."""
        length = super().get_seq_length()
        if not isinstance(length, Tensor):
            return length
        # Reading a GPU's counter would make the host wait, and cannot be recorded.
        return int(length) if length.is_cpu and not torch.compiler.is_compiling() else length.clone()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)
        for earlier in getattr(self, "recurrent_states_history", {}).values():
            earlier[:] = [state.index_select(0, beam_idx.to(state.device)) for state in earlier]

    def batch_select_indices(self, indices: Any) -> None:
        if (history := self.conv_states[0]) is not None:
            self.reorder_cache(torch.arange(len(history), device=history.device)[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if (history := self.conv_states[0]) is not None:
            self.reorder_cache(torch.arange(len(history), device=history.device).repeat_interleave(repeats))

    def activate_past_recording(self, *args: object, **kwargs: object) -> None:
        super().activate_past_recording(*args, **kwargs)
        self.undoable = 0

    def note_call(self, length: int, real: Tensor | None) -> None:
        """While the past is recorded: `length` tokens have come, with pads where `real` [B, T] is false."""
        # Transformers 5.25, which vLLM asks for, starts all of a layer's states with the same list.
        self.recurrent_states_history = {slot: list(states) for slot, states in self.recurrent_states_history.items()}
        kept = self.recurrent_states_to_keep
        self.undoable = self.undoable + length if length <= kept + 1 else kept
        # A layer moves a call's pads to its front, so its earlier states are in order only after the last pad.
        if real is not None and not real.all():
            self.undoable = min(self.undoable, int(real.all(0).flip(0).cumprod(0).sum()))

    def crop(self, tokens_to_remove: int) -> None:
        if self.record_past and -tokens_to_remove > self.undoable:
            raise ValueError(
                f"This cache can take back {self.undoable} tokens, not {-tokens_to_remove}: none before a pad, and no "
                "more than the n of `activate_past_recording(recurrent_states_to_keep=n)`. Read the text again."
            )
        # Transformers 5.25 crops a convolution's history in every slot, and the rings' slot has none.
        unused = [slot for slot, history in self.conv_states.items() if history is None]
        for slot in unused:
            self.conv_states[slot], self.conv_kernel_size[slot] = torch.empty(0), 0
        super().crop(tokens_to_remove)
        for slot in unused:
            self.conv_states[slot], self.conv_kernel_size[slot] = None, None
        self.undoable = 0


class HybridLayer(RecurrentLayer, LinearAttentionAndFullAttentionLayer):
    """The same, with the kept heads' keys and values."""


_COMPLETED = {LinearAttentionLayer: RecurrentLayer, LinearAttentionAndFullAttentionLayer: HybridLayer}


def recurrent_layer(stock: LinearAttentionLayer) -> LinearAttentionLayer:
    """A layer that Transformers has made, with the operations above."""
    if type(stock) in _COMPLETED:
        stock.__class__ = _COMPLETED[type(stock)]
        # A caller may hold the empty cache's counter.
        stock.cumulative_length_linear = stock.cumulative_length_linear.clone()
    return stock
