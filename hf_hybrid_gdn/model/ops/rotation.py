"""A family's RoPE, undone in one form that kernels can apply whatever the family.

Every RoPE turns pairs of channels, so undoing it is `own[d] * x[d] + other[d] * x[partner of d]`. Families differ in
how far apart the partners are and in how many channels turn. Trying the family's own function finds both.
"""

import functools
from types import ModuleType
from typing import TypeAlias

import torch
from torch import Tensor

Rope: TypeAlias = tuple[Tensor, Tensor] | None


def turn_back(family: ModuleType, states: Tensor, rope: tuple[Tensor, Tensor], may_stretch: bool = True) -> Tensor:
    """`states` [B, H, T, D] as they were before RoPE, turned back by the function that turned them.

    YaRN and LongRoPE stretch as they turn. For a kind that does not, `may_stretch=False` saves a few kernels.
    """
    cos, sin = rope
    if may_stretch:
        stretch = cos.square() + sin.square()
        cos, sin = cos / stretch, sin / stretch
    return family.apply_rotary_pos_emb(states, states[:, :0], cos, -sin)[0]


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


def unrotation(
    family: ModuleType, rope: tuple[Tensor, Tensor], head_dim: int, reach: int, may_stretch: bool = True
) -> Tensor:
    """[B or 1, T, 2, D]: each token's factors `own` and `other`."""
    cos = rope[0]
    leads = leads_pair(head_dim, reach, cos.device)
    probes = torch.stack([leads, ~leads]).to(cos.dtype)[:, None].expand(len(cos), 2, cos.shape[1], head_dim)
    turned = turn_back(family, probes, rope, may_stretch).transpose(1, 2)
    return torch.where(leads, turned, turned.flip(2)).contiguous()
