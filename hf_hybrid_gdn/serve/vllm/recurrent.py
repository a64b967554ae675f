"""A pure GDN layer in vLLM. Its pages are lent to the layer's own modules as a Transformers cache, and taken back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer

from ...model.layers.gated_delta_net import GatedDeltaNet
from ...model.ops.token_wise.arguments import Sequences
from .caches import OpenCache
from .operation import ConvertedLayer


def _rows(mask: Tensor, like: Tensor) -> Tensor:
    return mask.view(-1, *[1] * (like.ndim - 1))


def _filled_layer(state: Tensor, history: Tensor) -> LinearAttentionLayer:
    """Its own `update` methods would copy a counter to the device, which a CUDA graph cannot record."""
    layer = LinearAttentionLayer()
    layer.conv_states[0], layer.recurrent_states[0] = history, state
    layer.conv_kernel_size[0] = history.shape[-1]
    layer.is_conv_states_initialized[0] = layer.is_recurrent_states_initialized[0] = layer.has_previous_state[0] = True
    return layer


class PureLayer(ConvertedLayer):
    """Stands at `self_attn`."""

    mixer: GatedDeltaNet

    def __init__(self, mixer: GatedDeltaNet, name: str) -> None:
        super().__init__(mixer, name)
        self.open = OpenCache(f"{name}.open")

    def forward(self, hidden_states: Tensor, **kwargs: object) -> tuple[Tensor, None]:
        output = torch.zeros_like(hidden_states[0])
        torch.ops.vllm.hybrid_gdn_mix([hidden_states[0]], output, self.name)
        return output[None], None

    def _pools(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The states and the histories."""
        mixer, pages = self.mixer, self.open.pages
        state_bytes = 4 * mixer.heads * mixer.head_dim**2
        states = pages[:, :state_bytes].view(torch.float32).unflatten(1, (mixer.heads, mixer.head_dim, -1))
        return states, pages[:, state_bytes:].view(dtype).unflatten(1, mixer.history_shape(mixer.config))

    @contextmanager
    def _lent_cache(self, sequences: Sequences, dtype: torch.dtype) -> Iterator[Cache]:
        pools, is_real = self._pools(dtype), sequences.lengths > 0
        # A sequence that only pads the batch puts back what it finds, in the block that vLLM gives to no request.
        slots = sequences.slots * is_real
        stored = [pool[slots] for pool in pools]
        # A new sequence's page still holds what its last user left.
        lent = [part.where(_rows(sequences.seen > 0, part), 0) for part in stored]

        yield Cache(layers=[_filled_layer(*lent)] * (self.mixer.layer_idx + 1))

        for pool, new, old in zip(pools, lent, stored, strict=True):
            pool[slots] = new.where(_rows(is_real, new), old)

    def mix(self, inputs: list[Tensor], output: Tensor, metadata: dict) -> None:
        (hidden_states,), batch = inputs, metadata[self.open.name]
        if batch.decodes is not None:
            count = len(batch.decodes.rows)
            with self._lent_cache(batch.decodes.sequences, output.dtype) as cache:
                output[:count] = self.mixer(hidden_states[:count, None], cache=cache)[:, 0]
        for call in batch.prefills:
            for number, tokens in enumerate(call.spans):
                with self._lent_cache(Sequences(*(x[number, None] for x in call.sequences)), output.dtype) as cache:
                    output[tokens] = self.mixer(hidden_states[None, tokens], cache=cache)[0]
