"""Estimates of the memory that each stage of a conversion needs. The stages plan by them, and `plan` reports them."""

import numpy as np

from ..model import HybridGDNConfig
from ..teachers.sampling import row_cache_bytes
from .recipe import Recipe

# The share of a device that a plan may fill, where there is a slower plan that needs less.
USABLE_MEMORY = 0.7
_LOGIT_BYTES = 2 * 2**30
# An fp32 weight, its gradient, Adam's two moments and a half-precision copy.
_TRAINED_BYTES = 18


def alignment_bytes(config: HybridGDNConfig, recipe: Recipe, length: int) -> int:
    """Training one layer on rows of `length` tokens, without the captured activations."""
    width = config.hidden_size
    return width * (300 * recipe.batch_size * length + 200 * width)


def sampling_bytes(config: HybridGDNConfig, recipe: Recipe, itemsize: int) -> int:
    """Beside the teacher's weights, to write one row at a time."""
    length = min(recipe.sequence_length, config.max_position_embeddings)
    return _LOGIT_BYTES // 2 + row_cache_bytes(config, length, itemsize)


def end_to_end_bytes(config: HybridGDNConfig, trained: int, tokens: int) -> dict[str, int]:
    """Beside the teacher's weights, to train `trained` weights on `tokens` at once, for each plan for activations."""
    inner = max(config.hidden_size, config.num_attention_heads * config.head_dim)
    pure_mixer = 160 * inner
    # Its window, gates and state are held for each key-value head, so ungrouped heads need far more.
    token_wise_mixer = 120 * inner + 160 * config.num_key_value_heads * config.head_dim
    # Gemma 3n states a size for each layer.
    mlp = 8 * int(np.max(config.intermediate_size))
    per_block = tokens * (max(pure_mixer, token_wise_mixer) + mlp)
    block_inputs = 2 * tokens * config.hidden_size * config.num_hidden_layers
    fixed = _TRAINED_BYTES * trained + _LOGIT_BYTES
    return {
        "keep": fixed + per_block * (config.num_hidden_layers + 1),
        "recompute": fixed + per_block + block_inputs,
    }
