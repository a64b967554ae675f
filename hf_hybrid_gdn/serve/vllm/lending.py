"""Lends the contents of vLLM's pages to a mixer's own modules, as a Transformers cache, and takes them back.

This serves wherever the in-place functions of `ops.sliding` do not: pure students, and prompts without kernels.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer

from ...model.layers.mixer import Mixer
from .caches import StateCache


def _rows(mask: Tensor, like: Tensor) -> Tensor:
    return mask.view(-1, *[1] * (like.ndim - 1))


def _filled_layer(history: Tensor, states: Sequence[Tensor]) -> LinearAttentionLayer:
    """Its own `update` methods would copy a counter to the device, which a CUDA graph cannot record."""
    layer = LinearAttentionLayer(number_of_states=len(states))
    layer.conv_states[0] = history
    layer.conv_kernel_size[0] = history.shape[-1]
    layer.is_conv_states_initialized[0] = layer.has_previous_state[0] = True
    for index, state in enumerate(states):
        layer.recurrent_states[index] = state
        layer.is_recurrent_states_initialized[index] = True
    return layer


@contextmanager
def lent_cache(mixer: Mixer, caches: Sequence[StateCache], blocks: Tensor, seen: Tensor) -> Iterator[Cache]:
    """For sequences that have had `seen` [B] tokens, and whose `caches` have the `blocks` [B, caches]."""
    is_real = blocks[:, 0] >= 0
    pages = blocks.clamp_min(0).unbind(1)
    stored = [
        torch.stack([cache.kv_cache[part][page] for cache, page in zip(caches, pages, strict=True)], 1)
        for part in range(2)
    ]
    # A new sequence's page still holds what its last user left.
    states, others = (part.where(_rows(is_real & (seen > 0), part), 0) for part in stored)
    layer = _filled_layer(*mixer.from_pages(states, others, seen))

    yield Cache(layers=[layer] * (mixer.layer_idx + 1))

    for part, (new, old) in enumerate(zip((states, others), stored, strict=True)):
        for cache, page, values in zip(caches, pages, new.where(_rows(is_real, new), old).unbind(1), strict=True):
            cache.kv_cache[part][page] = values
