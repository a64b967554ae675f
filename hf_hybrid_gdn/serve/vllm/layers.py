"""What stands behind the teacher's attention modules, or in their place, in vLLM's decoder."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import direct_register_custom_op

from ...model.cache.memory import LayerMemory
from ...model.layers.mixer import Mixer
from ...model.layers.sliding import SlidingMixer
from ...model.layers.sliding_call import kernels, plain_arguments
from ...model.ops.attention.reference import Heads
from ...model.ops.backends import may_fuse
from ...model.ops.layout import TokenLayout
from ...model.ops.rotation import Rope
from ...model.ops.sliding import reference
from ...model.ops.streams import fork_point, run_from
from .batch import Batch
from .caches import LayerPools, StateCache
from .lending import lent_cache

MIX_OPERATION = "vllm::hybrid_gdn_mix"


@eager_break_during_capture
def _mix(inputs: list[Tensor], output: Tensor, layer_name: str) -> None:
    """Opaque to the compiler, since what it does depends on the step's sequences.

    It also hides which heads a layer keeps. The pieces between its calls are then all alike, and are compiled once.
    """
    context = get_forward_context()
    # vLLM measures the memory of a step before there is any cache.
    if context.attn_metadata is not None:
        context.no_compile_layers[layer_name].mix(inputs, output)


direct_register_custom_op(op_name=MIX_OPERATION.removeprefix("vllm::"), op_func=_mix, mutates_args=["output"])


def _register(layer: nn.Module, prefix: str) -> None:
    """Have `_mix` find the layer by this name."""
    get_current_vllm_config().compilation_config.static_forward_context[prefix] = layer


def _decodes(batch: Batch) -> Iterator[tuple[slice, slice]]:
    """The rows and the tokens of all the decodes together, if there are any."""
    if batch.decodes:
        yield slice(batch.decodes), slice(batch.decodes)


def _prefills(batch: Batch) -> Iterator[tuple[slice, slice]]:
    """The row and the tokens of each prefill."""
    for number, (start, end) in enumerate(zip(batch.bounds, batch.bounds[1:], strict=False)):
        if end > start:
            yield slice(batch.decodes + number, batch.decodes + number + 1), slice(start, end)


class _Stateful(nn.Module):
    """Runs a mixer on vLLM's pages. The mixer's weights stay in the block, under the checkpoint's names."""

    def __init__(self, mixer: Mixer, prefix: str, cache_names: list[str]) -> None:
        super().__init__()
        vars(self)["mixer"] = mixer
        self.prefix = prefix
        self.caches: Any = nn.ModuleList(StateCache(mixer.config, f"{prefix}.{name}") for name in cache_names)

    def _sequences(self) -> tuple[Batch, Tensor]:
        """The step's batch, and its sequences' blocks in each of the caches, [sequences, caches]."""
        batches = [get_forward_context().attn_metadata[cache.prefix] for cache in self.caches]
        return batches[0], torch.stack([batch.blocks for batch in batches], 1)


class PureLayer(_Stateful):
    """Stands at `self_attn`."""

    mixer: Mixer

    def __init__(self, mixer: Mixer, prefix: str) -> None:
        super().__init__(mixer, prefix, ["state"])
        _register(self, prefix)

    def forward(self, hidden_states: Tensor, **kwargs: object) -> tuple[Tensor, None]:
        output = torch.zeros_like(hidden_states[0])
        torch.ops.vllm.hybrid_gdn_mix([hidden_states[0]], output, self.prefix)
        return output[None], None

    def mix(self, inputs: list[Tensor], output: Tensor) -> None:
        (hidden_states,) = inputs
        batch, blocks = self._sequences()
        for rows, tokens in (*_decodes(batch), *_prefills(batch)):
            seen = batch.seen[rows]
            with lent_cache(self.mixer, self.caches, blocks[rows], seen) as cache:
                mixed = self.mixer(hidden_states[tokens].unflatten(0, (len(seen), -1)), cache=cache)
            output[tokens] = mixed.flatten(0, 1)


class ConvertedHeads(_Stateful):
    """A layer's heads that have a window and a memory."""

    mixer: SlidingMixer

    def __init__(self, mixer: Mixer, prefix: str, family: ModuleType, scaling: float, softcap: float | None) -> None:
        super().__init__(mixer, prefix, [f"head_{head}" for head in cast(SlidingMixer, mixer).converted])
        self.family = family
        self.scaling = scaling
        self.softcap = softcap
        self._pools: tuple[int, LayerPools] | None = None

    def _layer_pools(self) -> LayerPools:
        # vLLM first binds a small cache, to measure its CUDA graphs with.
        address = self.caches[0].kv_cache[0].data_ptr()
        if self._pools is None or self._pools[0] != address:
            self._pools = address, LayerPools(self.caches)
        return self._pools[1]

    def _heads(self, *by_token: Tensor) -> Heads:
        """From a query, a key and a value, each [B, T, heads, D]."""
        query, key, value = (states.transpose(1, 2) for states in by_token)
        return Heads(query, key, value, None, self.family, self.scaling, self.softcap)

    def mix(self, inputs: list[Tensor], output: Tensor) -> None:
        """Fill these heads of `output`. The arguments are those of `SplitAttention.mix`."""
        batch, blocks = self._sequences()
        x, query, key, value, *tables = inputs
        rope = (tables[0], tables[1]) if tables else None
        fuses = may_fuse(self.mixer.config, x)
        arguments = plain_arguments(self.mixer, x, self._heads(query, key, value), rope, batch.layout)
        # The reference step waits for the device, which a CUDA graph cannot record.
        if arguments is None or (x.is_cuda and not fuses):
            self._through_modules(inputs, output, batch, blocks, [*_decodes(batch), *_prefills(batch)])
            return

        tokens, weights, settings = arguments
        pools = self._layer_pools()
        for rows, _ in _decodes(batch):
            step = kernels().step if fuses else reference.step
            step(tokens.select(rows), weights, pools.at(blocks[rows]), batch.seen[rows], output[rows], settings)
        if not fuses:
            self._through_modules(inputs, output, batch, blocks, list(_prefills(batch)))
        elif batch.spans is not None:
            longest = max(span.stop - span.start for _, span in _prefills(batch))
            kernels().prefill(
                tokens, weights, pools.at(blocks[batch.decodes :]), batch.spans, longest, output, settings
            )

    def _through_modules(
        self, inputs: list[Tensor], output: Tensor, batch: Batch, blocks: Tensor, calls: list[tuple[slice, slice]]
    ) -> None:
        mixer = self.mixer
        for rows, tokens in calls:
            seen = batch.seen[rows]
            x, query, key, value, *rope = (each[0, tokens].unflatten(0, (len(seen), -1)) for each in inputs)
            with lent_cache(mixer, self.caches, blocks[rows], seen) as cache:
                memory = LayerMemory(cache, mixer.layer_idx)
                mixed = mixer.remember(x, self._heads(query, key, value), tuple(rope) or None, TokenLayout(), memory)
            by_group = output[tokens].unflatten(1, (-1, mixer.groups))
            for head, values in zip(mixer.converted, mixed.flatten(0, 1).split(mixer.groups, 1), strict=True):
                by_group[:, head] = values


class SplitAttention(nn.Module):
    """Gives each run of key-value heads in `kept` to its own vLLM attention, and the rest to `converted`."""

    def __init__(self, kept: dict[range, nn.Module], converted: ConvertedHeads | None, prefix: str) -> None:
        super().__init__()
        self.runs = [(run.start, run.stop) for run in kept]
        self.kept = nn.ModuleList(kept.values())
        self.converted = converted
        self.prefix = prefix
        _register(self, prefix)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, x: Tensor, rope: Rope) -> Tensor:
        """[1, heads, N, D] -> [N, heads * D]."""
        query, key, value = (states.transpose(1, 2) for states in (query, key, value))
        # Zeros, since nothing is written for the tokens that only pad a CUDA graph's batch.
        output = query.new_zeros(query.shape[1:])
        torch.ops.vllm.hybrid_gdn_mix([x, query, key, value, *(rope or ())], output, self.prefix)
        return output.flatten(1)

    def mix(self, inputs: list[Tensor], output: Tensor) -> None:
        """`inputs` are x [1, N, hidden], the query, key and value [1, N, heads, D], and RoPE's tables [1, N, R].

        `output` is [N, heads, D].
        """
        query, key, value = inputs[1:4]
        fork = fork_point(output) if self.kept else None
        if self.converted is not None:
            self.converted.mix(inputs, output)
        run_from(fork, output.device, lambda: self._attend_with_kept(query, key, value, output))

    def _attend_with_kept(self, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> Tensor:
        groups = query.shape[2] // key.shape[2]
        for attention, (start, stop) in zip(self.kept, self.runs, strict=True):
            query_heads = slice(start * groups, stop * groups)
            own = query[0, :, query_heads], key[0, :, start:stop], value[0, :, start:stop]
            attended = attention(*(states.flatten(1) for states in own))
            output[:, query_heads] = attended.unflatten(1, (-1, query.shape[3]))
        return output
