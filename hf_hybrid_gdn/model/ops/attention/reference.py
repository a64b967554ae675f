"""A teacher's queries, keys and values, and their scores."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..rotation import Rope, turn_back

MASKED = -1e30


@dataclass(frozen=True)
class Heads:
    """What an attention module is about to attend with.

    Attributes:
        query: [B, H, T, D], after the family's norms and RoPE.
        key, value: [B, KV, T, D], likewise.
        softmax: The module's usual attention, with its mask, on any whole groups of query, key and value heads.
            None where an engine attends for the kept heads.
        family: The file that defines the module.
        scaling: The factor on the scores.
        softcap: The bound on the scores, if the family has one.
        sink_logits: [H], if the family's softmax has an entry with a learned logit and no value.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    softmax: Callable[[Tensor, Tensor, Tensor], Tensor] | None
    family: ModuleType
    scaling: float
    softcap: float | None = None
    sink_logits: Tensor | None = None


def soft_capped(scores: Tensor, cap: float | None) -> Tensor:
    return scores if cap is None else (scores / cap).tanh() * cap


def attention_scores(heads: Heads, queries: slice | Tensor) -> Tensor:
    """The causal scores [B, H, Q, K] of some queries, in fp32. For a run of them, K ends where the run does."""
    positions = torch.arange(heads.query.shape[2], device=heads.query.device)
    keys = slice(queries.stop if isinstance(queries, slice) else None)
    groups = heads.query.shape[1] // heads.key.shape[1]
    key = heads.key[:, :, keys].float().repeat_interleave(groups, 1)
    scores = soft_capped(heads.query[:, :, queries].float() * heads.scaling @ key.mT, heads.softcap)
    return scores.masked_fill(positions[queries, None] < positions[keys], -torch.inf)


def attention_weights(heads: Heads, queries: slice | Tensor) -> Tensor:
    """The softmax of `attention_scores`. With learned sinks it sums to less than 1."""
    scores = attention_scores(heads, queries)
    if heads.sink_logits is None:
        return scores.softmax(-1)
    total = scores.logsumexp(-1, keepdim=True).logaddexp(heads.sink_logits[:, None, None].float())
    return (scores - total).exp()


def undo_rope(heads: Heads, rope: Rope) -> Heads:
    """The heads as they were before RoPE."""
    assert rope is not None
    # As one tensor, which halves the kernels.
    both = turn_back(heads.family, torch.cat([heads.query, heads.key], 1), rope)
    query, key = both.split([heads.query.shape[1], heads.key.shape[1]], 1)
    return dataclasses.replace(heads, query=query, key=key)


def without_cudnn_attention() -> AbstractContextManager[None]:
    """cuDNN's attention plans anew for every length, which costs more than a decoding step does."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
