"""A GDN layer's view of Transformers' stock caches."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig
from transformers.cache_utils import LinearAttentionCacheLayerMixin, LinearAttentionLayer

from ..ops.layout import TokenLayout
from .layers import RecurrentLayer

_RINGS = 1


def fit_cache(
    cache: Cache, config: PreTrainedConfig, own_layer: Callable[[LinearAttentionLayer], LinearAttentionLayer]
) -> None:
    """Give a cache this model's layers, each GDN layer's by `own_layer`. Refuses one that cannot hold a state."""
    linear = config.converted_layers
    if linear and cache.offloading:
        raise ValueError("GDN layers do not support offloaded caches. Use the default or the static cache.")
    if type(cache) is DynamicCache and not cache.layers:
        cache.layers, cache.layer_class_to_replicate = DynamicCache(config=config).layers, None
    if not all(i < len(cache.layers) and isinstance(cache.layers[i], LinearAttentionCacheLayerMixin) for i in linear):
        raise ValueError(
            f"This {type(cache).__name__} has no room for the GDN layers' states. "
            "Use DynamicCache(config=model.config) or StaticCache(config=model.config, max_cache_len=...). "
            "peft's prefix tuning makes such a cache, and cannot be used: take prompt tuning or LoRA."
        )
    # `generate` and users make stock layers. The cache is changed in place, as callers keep hold of it.
    if not torch.compiler.is_compiling():
        for index in linear:
            cache.layers[index] = own_layer(cache.layers[index])


def note_call(cache: Cache | None, length: int, layout: TokenLayout) -> None:
    """Tell a cache that records its past what it is about to be given."""
    for layer in () if cache is None else cache.layers:
        if isinstance(layer, RecurrentLayer) and layer.record_past:
            layer.note_call(length, None if layout.real is None else layout.pads_back(layout.real))


class LayerMemory:
    """What one layer remembers between calls: a recurrent state, a rolling history and, with a window, its rings.

    Without a cache it starts empty and keeps nothing. Every call must append its tokens to the history, which is how
    the cache counts them and knows that the state is valid.
    """

    def __init__(self, cache: Cache | None, layer_idx: int) -> None:
        self.cache, self.layer_idx = cache, layer_idx
        state = None if cache is None else cache.get_recurrent_state(layer_idx)
        # The rings are a second recurrent state, so that the cache reorders and crops them with the first.
        self.rings: Tensor | None = None
        if cache is not None and state is not None:
            self.rings = cache.layers[layer_idx].recurrent_states.get(_RINGS)
        # The cache overwrites its tensor in place, and the backward pass needs the old value.
        self.state = state.clone() if state is not None and torch.is_grad_enabled() else state
        self.rollback: int = 0 if cache is None else cache.get_recurrent_states_to_keep(layer_idx)

    @property
    def recording(self) -> bool:
        """Whether the cache keeps the past, so that tokens can be taken back."""
        return self.cache is not None and self.cache.is_recording_past(self.layer_idx)

    @property
    def history(self) -> Tensor | None:
        """The cache's own tensor [B, C, size], or None before the first call."""
        return None if self.cache is None else self.cache.get_conv_state(self.layer_idx, 0)

    def count_token(self) -> None:
        """Stands for `append`, when a kernel has shifted one token into the history."""
        if self.cache is not None:
            self.cache.increase_count(self.layer_idx, 0)

    def recent(self, size: int, like: Tensor) -> Tensor:
        """The history's last `size` entries, as [B, size, C] like `like`, with zeros before the first."""
        if (history := self.history) is None:
            return like.new_zeros(like.shape[0], size, like.shape[2])
        return F.pad(history[..., -size:], (max(size - history.shape[-1], 0), 0)).mT.to(like.dtype)

    def append(self, size: int, new: Tensor) -> None:
        if self.cache is not None:
            self.cache.update_conv_state(new.mT, self.layer_idx, 0, conv_kernel_size=size)

    def extend(self, size: int, new: Tensor, layout: TokenLayout) -> Tensor:
        """Append `new` [B, T, C] to the history, and return it behind the `size` entries that came before."""
        stream = layout.join(self.recent(size, new), new)
        self.append(size, new)
        if self.cache is not None and layout.real is not None:
            # Pads must not push real tokens out of the history.
            histories = self.cache.layers[self.layer_idx].conv_states
            if self.recording:
                histories[0] = stream.mT
            else:
                histories[0].copy_(stream[:, -size:].mT)
        return stream

    def store(self, states: list[Tensor]) -> None:
        """The last is the final state, and those before it undo the call's last tokens one by one."""
        if self.cache is not None:
            self.cache.update_recurrent_state(states, self.layer_idx)

    def store_rings(self, rings: list[Tensor]) -> None:
        if self.cache is not None:
            self.cache.update_recurrent_state(rings, self.layer_idx, _RINGS)
