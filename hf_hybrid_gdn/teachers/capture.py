"""Records what each of the teacher's attention layers reads and writes, one block at a time."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..model.layers.hooks import Keywords
from .teacher import Block, Teacher

MOST_ON_DEVICE = 2**30
_SAMPLE_TOKENS = 4096


@dataclass
class Capture:
    """One attention layer on the calibration text. The first `held_out` rows are never trained on.

    `inputs` and `outputs` are in host memory if they are `spilled`, and otherwise on `device`, with the block.
    """

    block: Block
    device: torch.device
    inputs: Tensor
    outputs: Tensor
    held_out: int
    spilled: bool = False

    @property
    def index(self) -> int:
        return self.block.index

    @property
    def positions(self) -> Keywords:
        """What a GDN layer needs to be told beside these inputs."""
        return self.block.positions(self.inputs.shape[1])

    def sample(self) -> Tensor:
        """Training inputs in fp32: whole rows, enough for statistics."""
        rows = self.inputs[self.held_out : self.held_out + max(_SAMPLE_TOKENS // self.inputs.shape[1], 1)]
        return rows.to(self.device).float()


def is_large(teacher: Teacher, ids: Tensor) -> bool:
    """Whether the activations of `ids` are too large to stay on an accelerator."""
    return ids.numel() * teacher.widths[0] * teacher.dtype.itemsize > MOST_ON_DEVICE


def rows_per_pass(device: torch.device, length: int) -> int:
    """How many rows to put through a layer at once, without gradients."""
    return max((32768 if device.type == "cuda" else 1024) // length, 1)


@torch.no_grad()
def capture_layers(
    teacher: Teacher, ids: Tensor, held_out: int, wanted: Collection[int], at_once: int | None = None
) -> Iterator[Capture]:
    """Run the teacher on `ids` [n, T], and yield each wanted layer as the activations reach it.

    With `at_once`, only that many of the latest captures are valid: the memory of earlier ones is used again.
    """
    rows = rows_per_pass(teacher.device, ids.shape[1])
    spilled = is_large(teacher, ids)
    home = "cpu" if spilled else teacher.device
    block_width, attention_width = teacher.widths
    hidden_states = torch.empty(*ids.shape, block_width, dtype=teacher.dtype, device=home)
    for stored, part in zip(hidden_states.split(rows), ids.split(rows), strict=True):
        stored.copy_(teacher.embed(part))
    widths = attention_width, teacher.config.hidden_size
    spaces: Iterator[list[Tensor]]
    spaces = ([hidden_states.new_empty(*ids.shape, width) for width in widths] for _ in itertools.count())
    if at_once is not None:
        spaces = itertools.cycle(itertools.islice(spaces, at_once))

    for index in range(max(wanted, default=-1) + 1):
        block = teacher.block(index)
        space = next(spaces) if index in wanted else None
        for start in range(0, len(hidden_states), rows):
            batch = slice(start, start + rows)
            if space is None:
                hidden_states[batch] = block(hidden_states[batch].to(teacher.device, copy=True))
            else:
                observed = block.observe(hidden_states[batch].to(teacher.device, copy=True))
                space[0][batch], space[1][batch], hidden_states[batch] = observed
                del observed
        if space is not None:
            yield Capture(block, teacher.device, space[0], space[1], held_out, spilled)
