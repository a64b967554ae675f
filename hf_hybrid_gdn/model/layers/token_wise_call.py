"""Hands a token-wise layer's weights, tokens and cache to its compiled kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import logging

from ..cache.token_wise import TokenWiseCacheLayer
from ..ops.backends import may_fuse
from ..ops.layout import TokenLayout
from ..ops.streams import fork_point
from ..ops.token_wise.arguments import FlatTokens, Net, ReadWeights, Sequences, Weights, WriteWeights
from ..ops.token_wise.pools import Pools, Spans, Tokens
from ..ops.token_wise.settings import Settings
from .hooks import is_unmodified
from .mixer import Mixer
from .modules import Decay, GateBias, HeadMap
from .token_gates import HeadNet, HeadStatistics, StateBias, StateValue

logger = logging.get_logger("transformers.hybrid_gdn")

_READ_BY_KERNELS = {
    "statistics": HeadStatistics,
    "write_bias": GateBias,
    "decay_bias": Decay,
    "state_bias": StateBias,
    "state_value": StateValue,
    **dict.fromkeys(("token_score", "key_gates", "query_gates"), HeadNet),
    **dict.fromkeys(("q_map", "k_map", "v_map"), HeadMap),
}
_NO_LIMIT = 2**22


@functools.cache
def cpu_step() -> Callable[..., Tensor] | None:
    """None where Numba cannot run. A student's remote code does not demand it."""
    try:
        from ..ops.token_wise.cpu_step import take_step
    # It is missing, or has nowhere to keep what it compiles.
    except (ImportError, RuntimeError) as error:
        logger.warning(f"Numba cannot run here ({error}), so decoding on the CPU uses its slower PyTorch form.")
        return None
    return take_step


def counted_blocks(mixer: Mixer, block: int) -> int:
    """The count of closed blocks at which the state's logit stops growing. At 0 the state has no weight."""
    config = mixer.config
    if config.window_only:
        return 0
    # A state does harm if it is trusted ever more beyond the rows that it was trained on.
    return _NO_LIMIT if config.far_limit is None else -(-config.far_limit // block)


def has_plain_weights(mixer: Mixer) -> bool:
    """Whether `plain_weights` say all that the layer's modules do."""
    parts: dict[str, Any] = mixer._modules
    is_as_built = all(is_unmodified(parts[name], kind) for name, kind in _READ_BY_KERNELS.items())
    return is_as_built and not mixer.config.orthogonal_share


def suits_kernels(config: PreTrainedConfig, like: Tensor, largest_head: int) -> bool:
    """Whether a student's heads do, with activations `like` these. Codes are read in words of 16 bits."""
    return may_fuse(config, like, largest_head) and config.head_dim % 4 == 0 and not config.orthogonal_share


def may_use_kernels(mixer: Mixer, like: Tensor) -> bool:
    suits = suits_kernels(mixer.config, like, mixer.largest_fused_head)
    return suits and not torch.is_grad_enabled() and has_plain_weights(mixer)


def plain_weights(mixer: Mixer, settings: Settings) -> Weights:
    def own(part: str, *names: str) -> list[Tensor]:
        return [getattr(mixer._modules[part], name).contiguous() for name in names]

    def net(part: str) -> Net:
        return Net(*own(part, *Net._fields))

    entry_statistics = own("statistics", "entry_mean", "entry_deviation")
    write = WriteWeights._make(
        [
            *entry_statistics,
            net("token_score"),
            net("key_gates"),
            *own("write_bias", "bias"),
            *own("decay_bias", "A_log", "dt_bias"),
            *own("k_map", "weight"),
            *own("v_map", "weight"),
        ]
    )
    read = ReadWeights._make(
        [
            *own("statistics", "query_mean", "query_deviation"),
            net("query_gates"),
            *own("q_map", "weight"),
            *own("state_bias", "bias", "growth", "by_share"),
            *own("state_value", "constant", "gain"),
            *entry_statistics,
        ]
    )
    centre, unit = own("statistics", "code_centre", "code_unit")
    return Weights(write, read, centre, unit, counted_blocks(mixer, settings.block))


def fused_documents(
    weights: Weights,
    tokens: Tokens,
    starts: Tensor,
    pools: Pools,
    spans: Spans,
    settings: Settings,
    output: Tensor | None,
) -> None:
    """Take the documents that begin at `starts` among `tokens` [N, ...], and fill their rows of `output`."""
    from ..ops.token_wise.kernels.prefill import prefill

    query = None if tokens.query is None else tokens.query.contiguous()
    key, value = (x.contiguous() for x in tokens.entries.unbind(2))
    flat = FlatTokens(query, key, value, tokens.rotations.contiguous())
    sequences = Sequences(*(x.to(key.device) for x in (*spans, starts)))
    pools.make_room(settings.blocks_after(int((spans.seen + spans.lengths).max())))
    prefill(flat, weights, pools, sequences, int(spans.lengths.max()), output, settings)


def _rows_as_sequences(seen: list[int], length: int, layout: TokenLayout, device: torch.device) -> Sequences:
    slots = torch.arange(len(seen), device=device)
    if layout.seen is not None:
        counts = layout.seen
    elif len(set(seen)) == 1:  # a CUDA graph cannot record a copy from the host
        counts = torch.full_like(slots, seen[0])
    else:
        counts = torch.tensor(seen).to(device, non_blocking=True)
    lengths = torch.full_like(slots, length) if layout.real_length is None else layout.real_length
    return Sequences(slots, counts, lengths, slots * length)


def fused_rows(
    weights: Weights, tokens: FlatTokens, layout: TokenLayout, layer: TokenWiseCacheLayer, settings: Settings
) -> Tensor:
    """The output [N, H, D] for rows that all go on in the open cache `layer`. Nothing here waits for the device."""
    from ..ops.token_wise.kernels.prefill import prefill
    from ..ops.token_wise.kernels.step import step

    assert tokens.query is not None and layer.pools is not None
    seen, device = layer.seen, tokens.key.device
    length = len(tokens.key) // len(seen)
    sequences = layout.shared((Sequences, device, *seen), lambda: _rows_as_sequences(seen, length, layout, device))
    layer.count_tokens(length)
    # A pad's output is hidden by a weight of zero, which would not hide a NaN.
    output = torch.empty_like(tokens.query) if layout.real_length is None else torch.zeros_like(tokens.query)
    if length == 1:
        ready = layout.shared(("ready", sequences), lambda: fork_point(output))
        step(tokens, weights, layer.pools, sequences, output, settings, ready=ready)
    else:
        prefill(tokens, weights, layer.pools, sequences, length, output, settings)
    return output
