"""The KL from the teacher to a student that is still in parts. Selection and the polish take gradients of it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..model.cuda_graphs.steps import has_experts
from ..model.layers.mixer import Mixer
from ..model.ops.attention.reference import Heads
from ..model.ops.rotation import Rope
from ..teachers.teacher import Block, Teacher
from ..training.divergence import mean_kl
from ..training.stepping import autocast
from ..utils.capacity import device_memory
from .budget import USABLE_MEMORY, end_to_end_bytes

StandIn: TypeAlias = Callable[..., Tensor]


def behind_attention(block: Block, memory: Callable[..., Tensor]) -> StandIn:
    """The block's own attention module, with `memory` in place of its softmax."""

    def attention(
        x: Tensor, position_embeddings: Rope = None, attention_mask: Tensor | None = None, **kwargs: object
    ) -> Tensor:
        def attend(heads: Heads) -> Tensor:
            with autocast(x):
                return memory(heads, x, position_embeddings)

        kwargs |= {"position_embeddings": position_embeddings, "attention_mask": attention_mask, "attend": attend}
        return block.attention(x, **kwargs)

    return attention


def _under_autocast(mixer: StandIn, x: Tensor, **kwargs: object) -> Tensor:
    with autocast(x):
        return mixer(x, **kwargs)


def stand_in(block: Block, mixer: Mixer) -> StandIn:
    """What replaces the block's attention, given a GDN layer of any kind with fp32 weights."""
    return functools.partial(_under_autocast, mixer) if mixer.replaces_attention else behind_attention(block, mixer)


class EndToEnd:
    """The whole teacher on the device. With `recompute`, only each block's input is kept for the backward pass.

    Blocks that would not leave `working_bytes` free are streamed.

    Attributes:
        recordable: Whether a pass can be recorded as a CUDA graph.
    """

    def __init__(self, teacher: Teacher, recompute: bool, working_bytes: float = 0) -> None:
        self.teacher = teacher.on_device(working_bytes)
        self.blocks = self.teacher.blocks()
        self.head = self.teacher.head()
        self.recompute = recompute
        self.recordable = not (has_experts(teacher.model) or teacher.config.recurrent_layers or self.teacher.homes)

    @classmethod
    def fitting(cls, teacher: Teacher, trained: int, tokens: int) -> "EndToEnd":
        """The fastest that has room to train `trained` weights on `tokens` at once."""
        needs = end_to_end_bytes(teacher.config, trained, tokens)
        if teacher.bytes + needs["keep"] < USABLE_MEMORY * device_memory(teacher.device):
            return cls(teacher, recompute=False)
        return cls(teacher, recompute=True, working_bytes=needs["recompute"] / USABLE_MEMORY)

    @property
    def memory_plan(self) -> str:
        if self.teacher.homes:
            return "stream"
        return "recompute" if self.recompute else "keep"

    def run(self, blocks: Sequence[Block], hidden_states: Tensor, stand_ins: Mapping[int, StandIn]) -> Tensor:
        """The output of `blocks`, one after another, with the attention of some replaced."""
        for block in blocks:
            mixer = stand_ins.get(block.index)
            if self.recompute and stand_ins:
                # A streamed matrix leaves the device only once its layer's call has run to the end.
                early_stop = not self.teacher.homes
                hidden_states = checkpoint(
                    block, hidden_states, mixer, use_reentrant=False, preserve_rng_state=False, early_stop=early_stop
                )
            else:
                hidden_states = block(hidden_states, mixer)
        return hidden_states

    def kl(self, ids: Tensor, stand_ins: Mapping[int, StandIn]) -> Tensor:
        """Per token of `ids` [B, T], with the attention of some blocks replaced."""
        first = min(stand_ins)
        shared = self.run(self.blocks[:first], self.teacher.embed(ids), {})
        target = self.run(self.blocks[first:], shared, {})
        return mean_kl(self.head, self.run(self.blocks[first:], shared, stand_ins), target)
