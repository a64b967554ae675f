"""What the teacher's own layers hold for one sequence in the default cache."""

import torch
from torch import nn
from transformers import DynamicCache, PreTrainedConfig

from .layer_types import SLIDING, borrowing_layers


def attention_bytes(config: PreTrainedConfig, index: int, length: int, dtype: torch.dtype) -> int:
    if index in borrowing_layers(config.teacher_config):
        return 0
    if config.layer_types[index] == SLIDING:  # the token in hand completes the window
        length = min(length, config.sliding_window - 1)
    own = config.teacher_config.per_layer_config[index]
    heads = getattr(own, "num_key_value_heads", None) or config.num_key_value_heads
    head_dim = getattr(own, "head_dim", None) or config.head_dim
    return 2 * heads * head_dim * dtype.itemsize * length


@torch.no_grad()
def recurrent_bytes(block: nn.Module, config: PreTrainedConfig, dtype: torch.dtype) -> int:
    """What a recurrent block of the teacher's holds for one sequence, found by a pass on the meta device."""
    layer = next(child for child in block.children() if hasattr(child, "layer_idx"))
    tensors = dict((*layer.named_parameters(), *layer.named_buffers()))
    shapes = {name: torch.empty(tensor.shape, dtype=dtype, device="meta") for name, tensor in tensors.items()}
    cache, x = DynamicCache(config=config), torch.empty(1, 2, config.hidden_size, dtype=dtype, device="meta")
    torch.func.functional_call(layer, shapes, (), {"hidden_states": x, "cache": cache})
    held = cache.layers[layer.layer_idx]
    return sum(
        each.nbytes for each in (*held.conv_states.values(), *held.recurrent_states.values()) if each is not None
    )
