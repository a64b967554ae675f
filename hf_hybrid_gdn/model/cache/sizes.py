"""What the teacher's own layers hold for one sequence in the default cache."""

import math

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig

from .layer_types import SLIDING, borrowing_layers


def key_value_shape(config: PreTrainedConfig, index: int) -> tuple[int, int]:
    """That layer's key-value heads and their size. In Gemma 4 they differ by the type of layer."""
    own = config.teacher_config.per_layer_config[index]
    heads = getattr(own, "num_key_value_heads", None) or config.num_key_value_heads
    return heads, getattr(own, "head_dim", None) or config.head_dim


def attention_bytes(config: PreTrainedConfig, index: int, length: int, dtype: torch.dtype) -> int:
    if index in borrowing_layers(config.teacher_config):
        return 0
    if config.layer_types[index] == SLIDING:  # the token in hand completes the window
        length = min(length, config.sliding_window - 1)
    return 2 * math.prod(key_value_shape(config, index)) * dtype.itemsize * length


def recurrent_module(block: nn.Module) -> nn.Module:
    """The part of one of the teacher's recurrent blocks that uses the cache."""
    return next(child for child in block.children() if hasattr(child, "layer_idx"))


@torch.no_grad()
def recurrent_tensors(block: nn.Module, config: PreTrainedConfig, dtype: torch.dtype) -> list[Tensor]:
    """On the meta device, what such a block holds for one sequence: its convolution's history, and any state."""
    layer = recurrent_module(block)
    tensors = dict((*layer.named_parameters(), *layer.named_buffers()))
    shapes = {name: torch.empty(tensor.shape, dtype=dtype, device="meta") for name, tensor in tensors.items()}
    cache, x = DynamicCache(config=config), torch.empty(1, 2, config.hidden_size, dtype=dtype, device="meta")
    torch.func.functional_call(layer, shapes, (), {"hidden_states": x, "cache": cache})
    held = cache.layers[layer.layer_idx]
    return [each[0] for each in (*held.conv_states.values(), *held.recurrent_states.values()) if each is not None]
