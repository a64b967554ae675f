"""Runs a teacher on a device that cannot hold it: some blocks wait elsewhere, and lend a matrix while it is in use.

All the arithmetic stays on the one device, so the results do not depend on where the blocks wait.
"""

from collections.abc import Mapping, Sequence

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from transformers import PreTrainedModel

from .wrapping import placed

_HOST = torch.device("cpu")


def _matrix_holders(block: nn.Module) -> list[nn.Module]:
    """Linear layers and stacks of experts. Others stay, since a Mamba layer reads their weights without a call."""
    return [
        module
        for module in block.modules()
        if isinstance(module, nn.Linear) or type(module).__name__.endswith("Experts")
    ]


def streamable_parameters(block: nn.Module) -> int:
    return sum(weight.numel() for holder in _matrix_holders(block) for weight in holder.parameters(recurse=False))


def block_homes(sizes: Sequence[int], excess: float, stores: Mapping[torch.device, int]) -> dict[int, torch.device]:
    """Where the last of the blocks with these `sizes` wait, so as to free `excess` bytes.

    `stores` are other GPUs, with the bytes that each may hold. What they have no room for waits on the host.
    """
    homes, free = {}, dict(stores)
    for index in reversed(range(len(sizes))):
        if excess <= 0:
            break
        homes[index] = next((store for store in free if free[store] >= sizes[index]), _HOST)
        if homes[index] in free:
            free[homes[index]] -= sizes[index]
        excess -= sizes[index]
    return homes


def placed_but_for(
    homes: Mapping[int, torch.device], model: PreTrainedModel, device: torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    """As `placed`, except that the matrices of the blocks in `homes` are streamed from there."""
    waiting = {
        id(weight): nn.Parameter(weight.detach().to(home, dtype), requires_grad=False)
        for index, home in homes.items()
        for holder in _matrix_holders(model.model.layers[index])
        for weight in holder.parameters(recurse=False)
    }
    resident = placed(model, device, dtype, replacing=waiting)
    for index in homes:
        for holder in _matrix_holders(resident.model.layers[index]):
            weights = {name: weight.data for name, weight in holder.named_parameters(recurse=False)}
            add_hook_to_module(holder, AlignDevicesHook(device, offload=True, weights_map=weights))
    return resident
