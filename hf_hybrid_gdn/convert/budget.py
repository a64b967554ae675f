"""Estimates of the memory that each stage of a conversion needs. The stages plan by them, and `plan` reports them."""

import numpy as np

from ..model import HybridGDNConfig
from .recipe import Recipe

# The share of a device that a plan may fill.
USABLE_MEMORY = 0.7
_LOGIT_BYTES = 2 * 2**30
# An fp32 weight, its gradient, Adam's two moments and a half-precision copy.
_TRAINED_BYTES = 18


def alignment_bytes(config: HybridGDNConfig, recipe: Recipe, length: int) -> int:
    """Training one layer on rows of `length` tokens, without the captured activations."""
    width = config.hidden_size
    return width * (300 * recipe.batch_size * length + 200 * width)


def polish_bytes(config: HybridGDNConfig, teacher_bytes: int, trained: int, tokens: int) -> dict[str, int]:
    """Training `trained` weights end to end on `tokens` at once, if activations are kept and if they are recomputed."""
    inner = max(config.hidden_size, config.num_attention_heads * config.head_dim)
    # Gemma 3n states a size for each layer.
    per_block = tokens * (160 * inner + 8 * int(np.max(config.intermediate_size)))
    fixed = teacher_bytes + _TRAINED_BYTES * trained + _LOGIT_BYTES
    return {
        "keep": fixed + per_block * (config.num_hidden_layers + 1),
        "recompute": fixed + 2 * per_block + 4 * tokens * config.hidden_size * config.num_hidden_layers,
    }


def least_bytes(config: HybridGDNConfig, teacher_bytes: int, trained: int, tokens: int) -> int:
    """What such training holds whatever its plan: the weights, the optimiser, and each block's input."""
    return teacher_bytes + _TRAINED_BYTES * trained + 2 * tokens * config.hidden_size * config.num_hidden_layers
