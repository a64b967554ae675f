"""Pure GDN layers, and a hybrid teacher's own recurrent ones, in vLLM.

Their pages are lent to the layer's own module as a Transformers cache, and taken back.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer
from vllm.config import get_current_vllm_config

from ...model.cache.sizes import recurrent_module
from ...model.layers.gated_delta_net import GatedDeltaNet
from ...model.ops.token_wise.arguments import Sequences
from ...model.ops.token_wise.paging import aligned_bytes, page_views
from .caches import OpenCache, recurrent_parts
from .operation import ConvertedLayer
from .token_wise import TokenWiseLayer


def _rows(mask: Tensor, like: Tensor) -> Tensor:
    return mask.view(-1, *[1] * (like.ndim - 1))


def _filled_layer(history: Tensor, state: Tensor | None = None) -> LinearAttentionLayer:
    """Its own `update` methods would copy a counter to the device, which a CUDA graph cannot record."""
    layer = LinearAttentionLayer()
    layer.conv_states[0], layer.recurrent_states[0] = history, state
    layer.conv_kernel_size[0] = history.shape[-1]
    layer.is_conv_states_initialized[0] = layer.has_previous_state[0] = True
    layer.is_recurrent_states_initialized[0] = state is not None
    return layer


class RecurrentLayer(ConvertedLayer):
    """What `mixer` holds lies in the pages of an open cache, from a byte on: that is its `place`."""

    mixer: Any

    def __init__(self, mixer: nn.Module, name: str, place: tuple[OpenCache, int]) -> None:
        super().__init__(mixer, name)
        self.place, self.parts = place, recurrent_parts(get_current_vllm_config())
        self.run_mixer = mixer.forward

    def mixed(self, hidden_states: Tensor, *args: object, **kwargs: object) -> Tensor:
        output = torch.zeros_like(hidden_states[0])
        torch.ops.vllm.hybrid_gdn_mix([hidden_states[0]], output, self.name)
        return output[None]

    @contextmanager
    def _lent_cache(self, sequences: Sequences) -> Iterator[Cache]:
        (cache, start), is_real = self.place, sequences.lengths > 0
        pools = list(page_views(cache.pages[:, start:], self.parts))
        # A sequence that only pads the batch puts back what it finds, in the block that vLLM gives to no request.
        slots = sequences.slots * is_real
        stored = [pool[slots] for pool in pools]
        # A new sequence's page still holds what its last user left.
        lent = [part.where(_rows(sequences.seen > 0, part), 0) for part in stored]

        yield Cache(layers=[_filled_layer(*lent)] * (self.mixer.layer_idx + 1))

        for pool, new, old in zip(pools, lent, stored, strict=True):
            pool[slots] = new.where(_rows(is_real, new), old)

    def mix(self, inputs: list[Tensor], output: Tensor, metadata: dict) -> None:
        (hidden_states,), batch = inputs, metadata[self.place[0].name]
        if batch.decodes is not None:
            count = len(batch.decodes.rows)
            with self._lent_cache(batch.decodes.sequences) as cache:
                output[:count] = self.run_mixer(hidden_states[:count, None], cache=cache)[:, 0]
        for call in batch.prefills:
            for number, tokens in enumerate(call.spans):
                with self._lent_cache(Sequences(*(x[number, None] for x in call.sequences))) as cache:
                    output[tokens] = self.run_mixer(hidden_states[None, tokens], cache=cache)[0]


class PureLayer(RecurrentLayer):
    """Stands at `self_attn`."""

    def __init__(self, mixer: GatedDeltaNet, name: str) -> None:
        cache = OpenCache(f"{name}.open")
        super().__init__(mixer, name, (cache, 0))
        self.open = cache

    def forward(self, hidden_states: Tensor, **kwargs: object) -> tuple[Tensor, None]:
        return self.mixed(hidden_states), None


def house_recurrent_layers(blocks: Mapping[str, nn.Module], hosts: Sequence[TokenWiseLayer]) -> None:
    """Deal the teacher's recurrent `blocks`, by name, to the open pages of `hosts`, as `open_bytes` has counted on."""
    size = aligned_bytes(recurrent_parts(get_current_vllm_config()))
    for number, (name, block) in enumerate(blocks.items()):
        module, (earlier, turn) = recurrent_module(block), divmod(number, len(hosts))
        place = hosts[turn].open, hosts[turn].format.open_bytes + earlier * size
        module.forward = RecurrentLayer(module, name, place).mixed
