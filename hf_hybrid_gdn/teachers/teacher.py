"""`Teacher`: a teacher's computation, a block at a time, in its family's own code."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..model import HybridGDNConfig
from ..model.cache.layer_types import SLIDING
from ..model.checkpoint.memory_only import inherited_weights
from ..model.layers.hooks import Keywords
from ..model.modeling_hybrid_gdn import scale_logits
from ..model.ops.attention.reference import Heads
from ..model.ops.rotation import Rope
from ..model.wrapper.blocks import MixerCall
from ..utils.capacity import device_memory, working_dtype
from .streaming import block_homes, placed_but_for, streamable_parameters
from .wrapping import Module, assemble, full_attention_layers, hybrid_config, placed

_POSITIONS = ("position_embeddings", "position_ids")


@dataclass(frozen=True)
class Block:
    """One of the teacher's blocks on the device, for rows that start at position 0 and have no pads.

    Attributes:
        slides: Whether its attention sees only a window.
        arguments: What the decoder passes to it beside the hidden states, for rows of a given length.
    """

    index: int
    module: Any
    slides: bool
    arguments: Callable[[int], Keywords]

    def positions(self, length: int) -> Keywords:
        """The arguments that tell an attention module, or a GDN layer in its place, where the tokens are."""
        return {name: self.arguments(length).get(name) for name in _POSITIONS}

    def at(self, positions: Tensor, rotation: Rope) -> "Block":
        """The same block for rows at `positions` [T]. `rotation` is its entry in `Teacher.rotations`."""
        moved: Keywords = {"position_ids": positions[None]}
        if rotation is not None:
            moved["position_embeddings"] = rotation[0][:, positions], rotation[1][:, positions]
        return dataclasses.replace(self, arguments=lambda length: self.arguments(length) | moved)

    def __call__(self, hidden_states: Tensor, mixer: Callable[..., Tensor] | None = None) -> Tensor:
        """The block's output. `mixer` stands in for its attention, and is called as a GDN layer is."""
        return self._run(hidden_states, mixer, self.arguments(hidden_states.shape[1]))

    def _run(self, hidden_states: Tensor, mixer: Callable[..., Tensor] | None, arguments: Keywords) -> Tensor:
        if mixer is None:
            return self.module(hidden_states, **arguments)
        changed = copy.copy(self.module)
        changed._modules = self.module._modules | {"self_attn": MixerCall()}
        return changed(hidden_states, mixer=mixer, **arguments)

    def attention(self, x: Tensor, **kwargs: object) -> Tensor:
        """Its attention's output on the input `x`."""
        return self.module.self_attn(x, **kwargs)[0]

    def observe(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Its attention's input, its attention's output, and its own output."""
        seen: list[Tensor] = []

        def note(_: nn.Module, args: tuple[Tensor, ...], kwargs: Keywords, output: tuple[Tensor, object]) -> None:
            seen.extend([args[0] if args else kwargs["hidden_states"], output[0]])

        with self.module.self_attn.register_forward_hook(note, with_kwargs=True):
            output = self(hidden_states)
        return seen[0], seen[1], output

    def attend_with(self, x: Tensor, attend: Callable[[Heads], Tensor], rotated: bool = True) -> Tensor:
        """Its attention's output on the input `x`, with `attend` in place of the softmax."""
        positions = self.positions(x.shape[1])
        if not rotated:
            positions["position_ids"] = x.new_zeros(1, x.shape[1], dtype=torch.long)
            # The angles of position 0 turn nothing.
            if (rope := positions["position_embeddings"]) is not None:
                positions["position_embeddings"] = torch.ones_like(rope[0]), torch.zeros_like(rope[1])
        return self.attention(x, attention_mask=None, attend=attend, **positions)

    def tap(self, x: Tensor, rotated: bool = True) -> Heads:
        """The queries, keys and values that its attention makes of the input `x`, with or without RoPE."""
        tapped: list[Heads] = []

        def note(heads: Heads) -> Tensor:
            tapped.append(heads)
            return heads.query.transpose(1, 2).contiguous()

        self.attend_with(x, note, rotated)
        if len(tapped) != 1:
            raise ValueError(f"Layer {self.index} attends {len(tapped)} times, and a GDN layer can replace only one.")
        return tapped[0]


class Recorder(nn.Module):
    """Stands for a block: it notes what the decoder passes, and changes nothing."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        # A decoder may ask a block for its type.
        vars(self).update({name: value for name, value in vars(block).items() if not name.startswith("_")})
        self.argument_names = list(inspect.signature(block.forward).parameters)[1:]

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.hidden_states = hidden_states
        self.kwargs = dict(zip(self.argument_names, args, strict=False)) | kwargs
        return hidden_states


def without_tables(decoder: PreTrainedModel) -> dict[int, nn.Module]:
    """For `placed`: what spares a decoder that is given embeddings a copy of its tables of tokens."""
    tables = [decoder.get_input_embeddings(), *filter(None, [getattr(decoder, "embed_tokens_per_layer", None)])]
    return {id(table): nn.Identity() for table in tables}


class Head(nn.Module):
    """The last block's output -> logits."""

    def __init__(self, norm: nn.Module, lm_head: nn.Module, config: HybridGDNConfig) -> None:
        super().__init__()
        self.norm, self.lm_head, self.config = norm, lm_head, config

    def forward(self, hidden_states: Tensor) -> Tensor:
        return scale_logits(self.lm_head(self.norm(hidden_states)), self.config)


class Teacher:
    """A teacher, moved to the device a part at a time. The caller's model is only read.

    Attributes:
        model: The teacher in our wrapper with nothing converted. It shares the caller's tensors, where they are.
        config: That model's configuration.
        source_config: The checkpoint's own configuration.
        weights: The tensors that the student inherits. With `vision`, its `vision_language_config`, those are all.
        convertible: The layers that a conversion chooses among.
        dtype: The precision of the parts on the device. By default bf16 where that is fast, and otherwise fp32.
        stores: Other GPUs on which blocks may wait, with the bytes that each may hold.
        homes: Once it is `on_device`, where those blocks wait that did not fit.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        device: torch.device,
        dtype: torch.dtype | None = None,
        vision: Keywords | None = None,
    ) -> None:
        self.source_config = copy.deepcopy(model.config)
        # A fine-tuned head may have parted from the embedding that the configuration still ties it to.
        tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        self.source_config.get_text_config().tie_word_embeddings = tied
        self.config = hybrid_config(self.source_config, vision_language_config=vision)
        self.weights = inherited_weights(model, self.config)
        self.model = assemble(self.config, self.weights, {})
        self.model.generation_config = model.generation_config
        self.convertible = full_attention_layers(self.config)

        self.device = device
        self.dtype = dtype or working_dtype(device)
        self.stores: Mapping[torch.device, int] = {}
        self.homes: Mapping[int, torch.device] | None = None
        self._recordings: dict[int, list[Recorder]] = {}

    @property
    def widths(self) -> tuple[int, int]:
        """The channels of a block's input, and of its attention's."""
        return self.config.hidden_size, self.config.hidden_size

    @property
    def bytes(self) -> int:
        """The size of the whole teacher on the device."""
        return self.dtype.itemsize * sum(parameter.numel() for parameter in self.model.parameters())

    def place(self, module: Module) -> Module:
        return placed(module, self.device, self.dtype)

    def on_device(self, working_bytes: float = 0) -> "Teacher":
        """The same teacher, ready to run whole. Blocks that would not leave `working_bytes` free are streamed."""
        sizes = [self.dtype.itemsize * streamable_parameters(block) for block in self.model.model.layers]
        resident = copy.copy(self)
        resident.homes = block_homes(sizes, self.bytes + working_bytes - device_memory(self.device), self.stores)
        resident.model = placed_but_for(resident.homes, self.model, self.device, self.dtype)
        return resident

    def _record(self, rows: int, length: int, **kwargs: Tensor) -> list[Recorder]:
        """What each block is given when the decoder runs on embeddings of all ones."""
        decoder = self.model.model
        recorders = [Recorder(block) for block in decoder.layers]
        stand_ins = {id(decoder.layers): nn.ModuleList(recorders), **without_tables(decoder)}
        ones = torch.ones(1, 1, self.config.hidden_size, device=self.device, dtype=self.dtype)
        shell = placed(decoder, self.device, self.dtype, replacing=stand_ins)
        with torch.no_grad():
            shell(inputs_embeds=ones.expand(rows, length, -1), use_cache=False, **kwargs)
        return recorders

    def _recorded(self, length: int) -> list[Recorder]:
        if length not in self._recordings:
            self._recordings[length] = self._record(1, length)
        return self._recordings[length]

    def rotations(self, length: int) -> list[Rope]:
        """Each block's RoPE for the first `length` positions, [1, length, D] twice. None for one that is given none."""
        # A row for each position, since the mask of one long row could take gigabytes.
        recorders = self._record(length, 1, position_ids=torch.arange(length, device=self.device)[:, None])
        ropes = [recorder.kwargs.get("position_embeddings") for recorder in recorders]
        return [None if rope is None else (rope[0].transpose(0, 1), rope[1].transpose(0, 1)) for rope in ropes]

    def embed(self, ids: Tensor) -> Tensor:
        """The first block's input."""
        embedding = self.model.get_input_embeddings()
        # Granite's decoder, for one, multiplies the embeddings.
        factor = self._recorded(1)[0].hidden_states
        return embedding(ids.to(embedding.weight.device)).to(self.device, self.dtype) * factor

    def attention(self, index: int) -> nn.Module:
        """That layer's module, where it is."""
        return self.model.model.layers[index].self_attn

    def block(self, index: int) -> Block:
        slides = self.config.layer_types[index] == SLIDING
        module = self.model.model.layers[index]
        if self.homes is None:
            module = self.place(module)
        return Block(index, module, slides, lambda length: self._recorded(length)[index].kwargs)

    def blocks(self) -> list[Block]:
        return [self.block(index) for index in range(self.config.num_hidden_layers)]

    def head(self) -> Head:
        norms = [part for part in self.model.model.children() if "Norm" in type(part).__name__]
        return self.place(Head(norms[-1] if norms else nn.Identity(), self.model.lm_head, self.config))
