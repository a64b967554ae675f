"""A family's RoPE, undone in one form that kernels can apply whatever the family.

Every RoPE turns pairs of channels, so undoing it is `own[d] * x[d] + other[d] * x[partner of d]`. Families differ in
how far apart the partners are and in how many channels turn. Trying the family's own function finds both.
"""

import functools
import inspect
from types import ModuleType
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from .precision import upcast

Rope: TypeAlias = tuple[Tensor, Tensor] | None


@functools.cache
def _takes_one_tensor(family: ModuleType) -> bool:
    """Most families' function turns the queries and the keys together. Gemma 3n's and 4's takes one at a time."""
    return list(inspect.signature(family.apply_rotary_pos_emb).parameters)[1] == "cos"


def _apply_rope(family: ModuleType, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if _takes_one_tensor(family):
        return family.apply_rotary_pos_emb(states, cos, sin)
    return family.apply_rotary_pos_emb(states, states[:, :0], cos, sin)[0]


@functools.cache
def _takes_whole_heads(family: ModuleType, head_dim: int, rope_width: int) -> bool:
    """Some families cut the part that turns off a head before they call their function."""
    head, angles = torch.ones(1, 1, 1, head_dim, device="cpu"), torch.ones(1, 1, rope_width, device="cpu")
    try:
        _apply_rope(family, head, angles, angles)
    except RuntimeError:
        return False
    return True


def _turned(family: ModuleType, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`states` [B, H, T, D], by the family's own function."""
    head_dim, width = states.shape[-1], cos.shape[-1]
    if width == head_dim or _takes_whole_heads(family, head_dim, width):
        return _apply_rope(family, states, cos, sin)
    return torch.cat([_turned(family, states[..., :width], cos, sin), states[..., width:]], -1)


def turn_back(family: ModuleType, states: Tensor, rope: tuple[Tensor, Tensor]) -> Tensor:
    """`states` [B, H, T, D] as they were before RoPE, turned back by the function that turned them."""
    cos, sin = rope
    # YaRN and LongRoPE stretch as they turn.
    stretch = cos.square() + sin.square()
    return _turned(family, states, cos / stretch, -sin / stretch)


def leads_pair(head_dim: int, reach: int, device: torch.device | str) -> Tensor:
    """[D], true for the channels whose partner is `reach` later, and false where it is `reach` earlier."""
    return torch.arange(head_dim, device=device) // reach % 2 == 0


@functools.cache
def partners(head_dim: int, reach: int, device: torch.device | str) -> Tensor:
    """[D], each channel's partner. One that would lie beyond the head belongs to a channel that does not turn."""
    steps = torch.where(leads_pair(head_dim, reach, device), reach, -reach)
    return (torch.arange(head_dim, device=device) + steps).clamp_max(head_dim - 1)


@functools.cache
def pair_reach(family: ModuleType, head_dim: int, rope_width: int) -> int | None:
    """How far apart the channels of a pair are, or None if the family does not pair them at one distance."""
    channels = torch.eye(head_dim, device="cpu")
    angles = torch.ones(1, 1, rope_width, device="cpu")
    turned = turn_back(family, channels[None, :, None], (angles, angles))[0, :, 0]
    mixed = (turned != 0) & (channels == 0)
    reach = int(mixed[0].int().argmax())
    if reach == 0 or (mixed & (channels[partners(head_dim, reach, "cpu")] == 0)).any():
        return None
    return reach


def rotation_table(family: ModuleType, rope: tuple[Tensor, Tensor], head_dim: int, reach: int) -> Tensor:
    """[B or 1, T, 2, D // 2]: the cosine and the sine by which the family's RoPE turns each pair of each token."""
    cos, sin = rope
    probe = leads_pair(head_dim, reach, cos.device).to(cos.dtype).expand(len(cos), 1, cos.shape[1], head_dim)
    turned = _turned(family, probe, cos, sin)[:, 0]
    table = _in_pairs(turned, reach).transpose(-3, -2).flatten(-2)
    return F.pad(table, (0, head_dim // 2 - table.shape[-1]))


def _in_pairs(x: Tensor, reach: int) -> Tensor:
    """[..., D] -> [..., runs, 2, reach]. Channels beyond the last whole run do not turn, and are left out."""
    return x[..., : x.shape[-1] // (2 * reach) * 2 * reach].unflatten(-1, (-1, 2, reach))


def rotated(x: Tensor, table: Tensor, reach: int) -> Tensor:
    """`x` [..., heads, D] turned by `table` [..., 2, D // 2], in at least fp32. A `reach` of 0 turns nothing."""
    x = upcast(x)
    if not reach:
        return x
    first, second = _in_pairs(x, reach).unbind(-2)
    runs = first.shape[-2]
    cos, sin = table[..., None, :, : runs * reach].unflatten(-1, (runs, reach)).unbind(-3)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], -2).flatten(-3)
    if turned.shape[-1] == x.shape[-1]:
        return turned
    return torch.cat([turned, x[..., turned.shape[-1] :].expand(*turned.shape[:-1], -1)], -1)


def unrotated(x: Tensor, table: Tensor, reach: int) -> Tensor:
    """The reverse of `rotated`, also for a RoPE that stretches as it turns."""
    cos, sin = upcast(table).unbind(-2)
    stretch = (cos.square() + sin.square()).clamp_min(1e-12)
    return rotated(x, torch.stack([cos, -sin], -2) / stretch[..., None, :], reach)
