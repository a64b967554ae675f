"""Teachers whose blocks take more than the last block's output: Gemma 3n and 4.

Their blocks also read an embedding of the token that is their own, and keys and values that an earlier block has left.
Gemma 3n has several hidden states besides. All of it travels as further channels of one tensor [B, T, width], so that
the stages treat these teachers as any other.
"""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..model.cache.layer_types import borrowing_layers
from ..model.layers.hooks import Keywords
from .teacher import Block, Head, Recorder, Teacher, without_tables
from .wrapping import placed

_SHARED, _PER_LAYER = "shared_kv_states", "per_layer_input"


@dataclass(frozen=True)
class Channels:
    """What lies where in that tensor: the hidden states, each layer's embedding, and the shared keys and values.

    Attributes:
        stacked: How many hidden states there are, or nothing if they are not stacked.
        per_layer: The count of layers, and the size of each one's embedding.
        shared: The heads and the head size of each entry that is lent to later layers.
    """

    hidden_size: int
    stacked: tuple[int, ...]
    per_layer: tuple[int, int]
    shared: Mapping[object, tuple[int, int]]

    @property
    def widths(self) -> list[int]:
        shared = sum(2 * heads * size for heads, size in self.shared.values())
        return [math.prod(self.stacked) * self.hidden_size, math.prod(self.per_layer), shared]

    def pack_hidden(self, hidden_states: Tensor) -> Tensor:
        return hidden_states.movedim(0, -2).flatten(-2) if self.stacked else hidden_states

    def unpack_hidden(self, packed: Tensor) -> Tensor:
        return packed.unflatten(-1, (*self.stacked, -1)).movedim(-2, 0) if self.stacked else packed

    def pack_shared(self, states: Mapping[object, tuple[Tensor, Tensor]]) -> list[Tensor]:
        return [part.transpose(1, 2).flatten(2) for name in self.shared for part in states[name]]

    def unpack_shared(self, packed: Tensor) -> dict[object, tuple[Tensor, ...]]:
        parts = packed.split([2 * heads * size for heads, size in self.shared.values()], -1) if self.shared else ()
        return {
            name: part.unflatten(-1, (2, *shape)).transpose(1, 3).unbind(2)
            for (name, shape), part in zip(self.shared.items(), parts, strict=True)
        }


@dataclass(frozen=True)
class SideInputBlock(Block):
    """Its attention's input, too, has the shared keys and values behind it."""

    channels: Channels

    def __call__(self, hidden_states: Tensor, mixer: Callable[..., Tensor] | None = None) -> Tensor:
        channels = self.channels
        hidden, per_layer, shared = hidden_states.split(channels.widths, -1)
        side: Keywords = {_SHARED: channels.unpack_shared(shared)}
        if per_layer.shape[-1]:
            side[_PER_LAYER] = per_layer.unflatten(-1, channels.per_layer)[:, :, self.index]
        output = self._run(channels.unpack_hidden(hidden), mixer, self.arguments(hidden.shape[1]) | side)
        return torch.cat([channels.pack_hidden(output), per_layer, *channels.pack_shared(side[_SHARED])], -1)

    def attention(self, x: Tensor, **kwargs: object) -> Tensor:
        if _SHARED not in kwargs:
            kwargs[_SHARED] = self.channels.unpack_shared(x[..., self.channels.hidden_size :])
        return super().attention(x[..., : self.channels.hidden_size], **kwargs)

    def observe(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, attended, output = super().observe(hidden_states)
        return torch.cat([x, hidden_states.split(self.channels.widths, -1)[-1]], -1), attended, output


class _Emitter(nn.Module):
    """Stands for every block: it returns the `hidden_states` that it has been given beforehand."""

    hidden_states: Tensor

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        return self.hidden_states


def _with_blocks(decoder: Any, blocks: list[nn.Module]) -> nn.Module:
    shell = copy.copy(decoder.adopted)
    shell._modules = shell._modules | {"layers": nn.ModuleList(blocks)}
    return shell


def _blank_inputs(channels: Channels, like: Tensor) -> dict[str, Tensor]:
    """For a decoder that is given embeddings `like` [B, T, C], and so cannot look each layer's own up."""
    if not channels.per_layer[1]:
        return {}
    return {"per_layer_inputs": like.new_zeros(()).expand(*like.shape[:2], *channels.per_layer)}


class _Exit(nn.Module):
    """What the decoder does after its last block. Gemma 3n first merges its hidden states."""

    def __init__(self, shell: Any, channels: Channels) -> None:
        super().__init__()
        self.shell, self.channels = shell, channels

    def forward(self, packed: Tensor) -> Tensor:
        rows = packed[..., : self.channels.widths[0]].flatten(0, -2)[:, None]
        self.shell.layers[0].hidden_states = self.channels.unpack_hidden(rows)
        blank = rows.new_ones(len(rows), 1, self.channels.hidden_size)
        output = self.shell(inputs_embeds=blank, use_cache=False, **_blank_inputs(self.channels, blank))
        del self.shell.layers[0].hidden_states
        return output.last_hidden_state.view(*packed.shape[:-1], self.channels.hidden_size)


class SideInputTeacher(Teacher):
    def __init__(self, model: PreTrainedModel, device: torch.device, dtype: torch.dtype | None = None) -> None:
        super().__init__(model, device, dtype)
        self.channels = self._find_channels()

    @torch.no_grad()
    def _find_channels(self) -> Channels:
        """From what the last block is given for one token."""
        decoder, given = self.model.model, []
        with decoder.layers[-1].register_forward_pre_hook(lambda _, *call: given.extend(call), with_kwargs=True):
            decoder(torch.zeros(1, 1, dtype=torch.long, device=self.model.device), use_cache=False)
        (hidden_states, *_), kwargs = given
        lent = kwargs[_SHARED] if borrowing_layers(self.config.teacher_config) else {}
        return Channels(
            hidden_size=self.config.hidden_size,
            stacked=hidden_states.shape[:-3],
            per_layer=(len(decoder.layers), getattr(self.config.teacher_config, "hidden_size_per_layer_input", 0)),
            shared={name: key.shape[1::2] for name, (key, _) in lent.items()},
        )

    @property
    def widths(self) -> tuple[int, int]:
        return sum(self.channels.widths), self.config.hidden_size + self.channels.widths[-1]

    def _record(self, rows: int, length: int, **kwargs: Tensor) -> list[Recorder]:
        like = torch.empty(rows, length, 0, device=self.device, dtype=self.dtype)
        return super()._record(rows, length, **kwargs, **_blank_inputs(self.channels, like))

    def embed(self, ids: Tensor) -> Tensor:
        decoder = self.model.model
        recorders = [Recorder(block) for block in decoder.layers]
        # With a row for each token, the decoder builds no large mask.
        _with_blocks(decoder, list(recorders))(input_ids=ids.reshape(-1, 1).to(self.model.device), use_cache=False)
        parts = [self.channels.pack_hidden(recorders[0].hidden_states)]
        if self.channels.per_layer[1]:
            parts += [recorder.kwargs[_PER_LAYER] for recorder in recorders]
        packed = torch.cat(parts, -1).view(*ids.shape, -1).to(self.device, self.dtype)
        return nn.functional.pad(packed, (0, self.channels.widths[-1]))

    def block(self, index: int) -> Block:
        return SideInputBlock(**vars(super().block(index)), channels=self.channels)

    def head(self) -> Head:
        decoder = self.model.model
        shell = _with_blocks(decoder, [_Emitter()] * len(decoder.layers))
        shell = placed(shell, self.device, self.dtype, replacing=without_tables(decoder))
        return Head(_Exit(shell, self.channels), self.place(self.model.lm_head), self.config)


def open_teacher(
    model: PreTrainedModel, device: torch.device, dtype: torch.dtype | None = None, vision: Keywords | None = None
) -> Teacher:
    if hasattr(model.config.get_text_config(), "kv_sharing_modes"):
        return SideInputTeacher(model, device, dtype)
    return Teacher(model, device, dtype, vision)
