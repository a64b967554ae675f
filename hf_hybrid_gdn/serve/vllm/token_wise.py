"""Token-wise layers in vLLM. The teacher's attention module keeps its projections, and calls these for its softmax."""

import copy
import operator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from vllm.config import get_current_vllm_config

from ...model.layers.hooks import Keywords
from ...model.layers.token_wise import TokenWiseMixer
from ...model.layers.token_wise_call import may_use_kernels, plain_weights
from ...model.ops.attention.reference import Heads
from ...model.ops.layout import TokenLayout
from ...model.ops.streams import fork_point
from ...model.ops.token_wise.arguments import FlatTokens, Pages, Weights
from ...model.ops.token_wise.extra_entry import extra_entry
from ...model.ops.token_wise.paging import Lender, PageFormat
from ...model.ops.token_wise.pools import Pools, Tokens
from ...model.ops.token_wise.settings import Settings
from .batch import PADDED_STEPS, Batch, Call
from .caches import ClosedCache, OpenCache
from .operation import ConvertedLayer

_INTERFACE = "hybrid_gdn_vllm"


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **kwargs: Any) -> tuple[Tensor, None]:
    query, key, value = (states[0].transpose(0, 1).to(value.dtype).contiguous() for states in (query, key, value))
    # Zeros, since nothing is written for the tokens that only pad a CUDA graph's batch.
    output = torch.zeros_like(query)
    sinks = [] if kwargs.get("s_aux") is None else [kwargs["s_aux"]]
    torch.ops.vllm.hybrid_gdn_mix([query, key, value, *(kwargs["mixer_rope"] or ()), *sinks], output, module.attn.name)
    return output.flatten(1), None


AttentionInterface.register(_INTERFACE, _attend)


def _hand_over_rope(_: nn.Module, args: tuple[Tensor, ...], kwargs: Keywords) -> tuple[tuple, Keywords]:
    """A hook on the teacher's attention module, which passes the arguments that it does not know on to `_attend`."""
    return args, {**kwargs, "mixer_rope": kwargs.get("position_embeddings")}


class Softmax(NamedTuple):
    """What `Heads` says of the teacher's."""

    family: ModuleType
    scaling: float
    softcap: float | None


@dataclass
class SharedStep:
    """What a rank's layers share during one step. The first of them starts it anew.

    Attributes:
        rotations: By `Settings.reach`. All the converted layers that have RoPE have the same.
        ready: As `step` takes it.
    """

    rotations: dict[int, Tensor] = field(default_factory=dict)
    ready: torch.cuda.Event | None = None


class _Bound(NamedTuple):
    """What is the same for every step on the `pages` that vLLM has bound. `weights` is None without the kernels."""

    pages: Tensor
    pools: Pools
    settings: Settings
    weights: Weights | None


class TokenWiseLayer(ConvertedLayer):
    """Its closed blocks lie in the pages of `closed`, from the byte `start` on."""

    mixer: TokenWiseMixer

    def __init__(
        self,
        mixer: TokenWiseMixer,
        name: str,
        softmax: Softmax,
        own_format: PageFormat,
        place: tuple[ClosedCache, int],
        step: SharedStep,
        is_first: bool,
    ) -> None:
        super().__init__(mixer, name)
        self.open = OpenCache(f"{name}.open")
        self.softmax, self.format, self.place = softmax, own_format, place
        self.step, self.is_first = step, is_first
        self.bound: _Bound | None = None
        vllm_config = get_current_vllm_config()
        self.most_tokens = PADDED_STEPS * vllm_config.scheduler_config.max_num_batched_tokens
        self.most_context = vllm_config.model_config.max_model_len

    def working_bytes(self) -> int:
        """A prompt's decoded entries, and for each token three vectors of its update and a part of a state."""
        settings, itemsize = self.format.settings, self.format.dtype.itemsize
        decoded = 2 * sum(settings.counts) * settings.blocks_after(self.most_context)
        closing = self.most_tokens * len(settings.counts) * (3 + settings.head_dim / settings.block)
        return int(decoded + closing) * settings.head_dim * itemsize

    def _bind(self, heads: Heads, rope: tuple[Tensor, Tensor] | None) -> _Bound:
        # vLLM first binds a small cache, to measure its CUDA graphs with.
        if self.bound is None or self.bound.pages is not self.open.pages:
            closed, start = self.place
            settings = self.mixer.settings(self.format.settings.counts, heads, rope)
            weights = plain_weights(self.mixer, settings) if may_use_kernels(self.mixer, heads.value) else None
            pools = self.format.pools(self.open.pages, closed.pages[:, start:])
            self.bound = _Bound(self.open.pages, pools, settings, weights)
        return self.bound

    def _with_kernels(self, tokens: FlatTokens, bound: _Bound, batch: Batch, table: Tensor, output: Tensor) -> None:
        from ...model.ops.token_wise.kernels.prefill import prefill
        from ...model.ops.token_wise.kernels.step import step

        assert bound.weights is not None
        common, settings = (tokens, bound.weights, bound.pools), bound.settings

        def pages(call: Call) -> Pages:
            return Pages(table, call.rows, self.format.tokens, settings.blocks_after(call.context))

        if batch.decodes is not None:
            step(*common, batch.decodes.sequences, output, settings, pages(batch.decodes), self.step.ready)
        for call in batch.prefills:
            prefill(*common, call.sequences, call.spans[0].stop - call.spans[0].start, output, settings, pages(call))

    def _with_pytorch(self, tokens: Tokens, bound: _Bound, batch: Batch, table: Tensor, output: Tensor) -> None:
        for call in batch.calls:
            for row, slot, seen, length, start in torch.stack([call.rows, *call.sequences], 1).tolist():
                if length:
                    own = slice(start, start + length)
                    lender = Lender(bound.pools, slot, table[row], self.format.tokens, bound.settings)
                    output[own] = self.mixer.on_pages(tokens.map(operator.itemgetter(own)), lender, seen)

    def mix(self, inputs: list[Tensor], output: Tensor, metadata: dict) -> None:
        """`inputs` are the query, key and value, each [N, heads, D]; any RoPE's two tables [1, N, R]; and any sinks."""
        query, key, value, *others = inputs
        sink_logits = others.pop() if len(others) % 2 else None
        rope = (others[0], others[1]) if others else None
        by_head = [x.transpose(0, 1)[None] for x in (query, key, value)]
        heads = Heads(by_head[0], by_head[1], by_head[2], None, *self.softmax, sink_logits)
        bound = self._bind(heads, rope)
        if self.is_first:
            self.step.rotations, self.step.ready = {}, fork_point(output)
        if (reach := bound.settings.reach) not in self.step.rotations:
            self.step.rotations[reach] = self.mixer.rotations(heads, rope, bound.settings, TokenLayout())[0]

        rotations, batch, table = self.step.rotations[reach], metadata[self.open.name], metadata[self.place[0].name]
        if bound.weights is not None:
            flat = FlatTokens(query.contiguous(), key.contiguous(), value.contiguous(), rotations, sink_logits)
            if batch.pictures is None:
                self._with_kernels(flat, bound, batch, table, output)
                return
            # The kernels only look back.
            self._with_kernels(flat, bound, batch._replace(prefills=[]), table, output)
            batch = batch._replace(decodes=None)
        extra = extra_entry(heads, batch.pictures)
        tokens = Tokens(query[None], torch.stack([key, value], 2)[None], rotations[None], extra)
        self._with_pytorch(tokens.map(operator.itemgetter(0)), bound, batch, table, output)


def put_behind(attention: Any, layer: TokenWiseLayer) -> None:
    """Have the teacher's `attention` module call `layer`."""
    attention.attn = layer
    attention.config = copy.copy(attention.config)
    attention.config._attn_implementation = _INTERFACE
    attention.register_forward_pre_hook(_hand_over_rope, with_kwargs=True)
