"""The bytes that a cache really holds."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
    elif hasattr(value, "__dict__"):
        yield from _tensors(vars(value))


def bytes_held(cache: Any) -> int:
    """The size of a cache of any class, counters aside."""
    return sum(tensor.nbytes for tensor in _tensors(cache) if tensor.ndim)


@torch.no_grad()
def cache_bytes(model: PreTrainedModel, ids: Tensor) -> int:
    """The size of the cache that the model returns for `ids` [T]."""
    output = model(input_ids=ids[None].to(model.device), use_cache=True, logits_to_keep=1)
    caches = [value for name, value in output.items() if "cache" in name or name in ("past_key_values", "state")]
    return bytes_held(caches)
