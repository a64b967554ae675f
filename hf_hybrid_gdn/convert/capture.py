"""Records what each of the teacher's attention layers reads and writes, one block at a time."""

import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..model.modeling_hybrid_gdn import HybridGDNDecoderLayer
from .teacher import Teacher

_MOST_ON_DEVICE = 2**30


@dataclass
class Capture:
    """One attention layer on the calibration text. The first `held_out` rows are never trained on.

    `inputs` and `outputs` are in host memory if they are `spilled`.
    """

    index: int
    block: HybridGDNDecoderLayer
    span: int | None
    rope: tuple[Tensor, Tensor]
    inputs: Tensor
    outputs: Tensor
    held_out: int
    spilled: bool = False

    @property
    def device(self) -> torch.device:
        return self.rope[0].device

    def sample(self, tokens: int) -> Tensor:
        """Training inputs in fp32: whole rows, about `tokens` in all."""
        rows = self.inputs[self.held_out : self.held_out + max(tokens // self.inputs.shape[1], 1)]
        return rows.to(self.device).float()


def is_large(teacher: Teacher, ids: Tensor) -> bool:
    """Whether the activations of `ids` are too large to stay on an accelerator."""
    return ids.numel() * teacher.config.hidden_size * teacher.dtype.itemsize > _MOST_ON_DEVICE


def rows_per_pass(device: torch.device, length: int) -> int:
    """How many rows to put through a layer at once, without gradients."""
    return max((32768 if device.type == "cuda" else 1024) // length, 1)


@torch.no_grad()
def capture_layers(
    teacher: Teacher, ids: Tensor, held_out: int, wanted: Container[int], at_once: int | None = None
) -> Iterator[Capture]:
    """Run the teacher on `ids` [n, T], and yield each wanted layer as the activations reach it.

    With `at_once`, only that many of the latest captures are valid: the memory of earlier ones is used again.
    """
    rows, rope = rows_per_pass(teacher.device, ids.shape[1]), teacher.rope(ids.shape[1])
    spilled = is_large(teacher, ids)
    home = "cpu" if spilled else teacher.device
    hidden = torch.empty(*ids.shape, teacher.config.hidden_size, dtype=teacher.dtype, device=home)
    for stored, part in zip(hidden.split(rows), ids.split(rows), strict=True):
        stored.copy_(teacher.embed(part))
    spaces: Iterator[Tensor] = (hidden.new_empty(2, *hidden.shape) for _ in itertools.count())
    if at_once is not None:
        spaces = itertools.cycle(itertools.islice(spaces, at_once))

    last = max((i for i in range(teacher.config.num_hidden_layers) if i in wanted), default=-1)
    for index in range(last + 1):
        block, space = teacher.block(index), next(spaces) if index in wanted else None
        for start in range(0, len(hidden), rows):
            h = hidden[start : start + rows].to(teacher.device)
            x = block.input_layernorm(h)
            y = teacher.attend(block, x, rope)
            if space is not None:
                space[0, start : start + rows], space[1, start : start + rows] = x, y
            if index < last:
                hidden[start : start + rows] = block.feed_forward(h + y)
        del h, x, y
        if space is not None:
            yield Capture(index, block, teacher.span(block), rope, space[0], space[1], held_out, spilled)
