"""Runs a layer's window and memory through `ops.sliding` or its kernels, in place on a Transformers cache."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..cache.memory import LayerMemory
from ..ops.attention.reference import Heads
from ..ops.backends import may_fuse
from ..ops.layout import TokenLayout
from ..ops.rotation import Rope, pair_reach, unrotation
from ..ops.sliding.reference import Pools, Settings, Spans, Tokens, Weights, step
from .sliding import SlidingMixer

Arguments = tuple[Tokens, Weights, Settings]


class Operations(NamedTuple):
    step: Callable[..., None]
    prefill: Callable[..., None]


@functools.cache
def kernels() -> Operations:
    """The functions of `ops.sliding` in Triton."""
    from ..ops.sliding.prefill_kernels import prefill
    from ..ops.sliding.step_kernel import step

    return Operations(step, prefill)


class _Mode(NamedTuple):
    """What the configuration says about a call. It is slow to read, so the layers share one reading."""

    is_plain: bool
    is_automatic: bool
    fuses: bool
    far_limit: int | None


def _mode(mixer: SlidingMixer, x: Tensor, layout: TokenLayout) -> _Mode:
    def read() -> _Mode:
        config = mixer.config
        is_plain = not (config.window_only or config.orthogonal_share)
        return _Mode(is_plain, config.recurrence_backend == "auto", may_fuse(config, x), config.far_limit)

    return layout.shared((_Mode, x.device, x.dtype), read)


def _by_token(states: Tensor, layout: TokenLayout) -> Tensor:
    """[B, heads, T, D] -> [B * T, heads, D], with the pads first and each token's heads adjacent."""
    batch, heads, length, size = states.shape
    if length == 1:
        rows = states.squeeze(2)
    elif layout.order is None:
        rows = states.transpose(1, 2).reshape(batch * length, heads, size)
    else:
        rows = layout.pads_first(states.transpose(1, 2).flatten(2)).view(batch * length, heads, size)
    return rows if rows.stride()[1:] == (size, 1) else rows.contiguous()


def _unrotation(mixer: SlidingMixer, heads: Heads, rope: Rope, reach: int, layout: TokenLayout) -> Tensor:
    assert rope is not None
    factors = unrotation(heads.family, rope, mixer.head_dim, reach, mixer.rope_may_stretch)
    return _by_token(factors.expand(len(heads.query), -1, -1, -1).transpose(1, 2), layout).contiguous()


def plain_arguments(mixer: SlidingMixer, x: Tensor, heads: Heads, rope: Rope, layout: TokenLayout) -> Arguments | None:
    """The layer and its input `x` [B, T, hidden] as plain tensors, or None if that would leave something out."""
    mode = _mode(mixer, x, layout)
    if not mode.is_plain or not heads.query.dtype == heads.key.dtype == heads.value.dtype:
        return None
    weights = mixer.plain_weights(x.device)
    if weights is None:
        return None

    reach = factors = None
    if mixer.has_rope:
        assert rope is not None
        reach = pair_reach(heads.family, mixer.head_dim, rope[0].shape[-1])
        if reach is None:
            return None
        factors = layout.shared(rope[0], lambda: _unrotation(mixer, heads, rope, reach, layout))
    query, key, value = (_by_token(states, layout) for states in (heads.query, heads.key, heads.value))
    tokens = Tokens(query, key, value, *mixer.plain_gates(layout.pads_first(x)), factors)
    settings = Settings(
        mixer.head_dim,
        mixer.groups,
        *mixer.ring,
        reach,
        heads.scaling,
        heads.softcap,
        mixer.read_epsilon,
        mode.far_limit,
    )
    return tokens, weights, settings


def _bounds(x: Tensor, layout: TokenLayout) -> tuple[Tensor, Tensor, Tensor]:
    """Where each row's tokens start and end in the flattened batch, and how many they are."""
    batch, length, _ = x.shape
    ends = torch.arange(length, (batch + 1) * length, length, device=x.device)
    if layout.real_length is not None:
        return ends - length, ends - length + layout.real_length, layout.real_length
    counts = torch.full_like(ends, length) if layout.real is None else layout.real.sum(1)
    return ends - counts, ends, counts


def in_place_pass(
    mixer: SlidingMixer, x: Tensor, heads: Heads, rope: Rope, layout: TokenLayout, memory: LayerMemory
) -> Tensor | None:
    """[B, T, all of `heads`, D], with the mixer's own heads filled in. None where its modules must do the work."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type):
        return None
    if memory.recording or layout.starts is not None:
        return None
    batch, length, _ = x.shape
    seen = memory.history
    is_step = length == 1 and seen is not None and layout.real is None
    mode = _mode(mixer, x, layout)
    fuses = mode.fuses
    # Without kernels a single token still gains from moving nothing.
    if not (fuses or (is_step and mode.is_automatic)):
        return None
    arguments = plain_arguments(mixer, x, heads, rope, layout)
    if arguments is None:
        return None

    tokens, weights, settings = arguments
    if seen is None:
        memory.start(mixer.empty_states(tokens.value, batch), mixer.empty_rings(tokens.value, batch))
    states, rings = memory.state, memory.rings
    assert states is not None and rings is not None
    pools = Pools(rings.flatten(0, 1), states.view(-1, mixer.groups, mixer.head_dim, mixer.head_dim))
    # A pad's output is hidden by a weight of zero, which would not hide a NaN.
    has_pads = layout.real is not None or layout.real_length is not None
    output = (tokens.value.new_zeros if has_pads else tokens.value.new_empty)(tokens.query.shape)
    mixer.last_backend = "fla" if fuses else "reference"
    if is_step:
        assert seen is not None
        advance = kernels().step if fuses else step
        advance(tokens, weights, pools, seen.view(batch), output, settings)
        seen.add_(1)
        memory.count_token()
        return output.unsqueeze(1)

    starts, ends, counts = layout.shared((_bounds, x.device), lambda: _bounds(x, layout))
    if seen is None:
        seen, totals = layout.shared(("no tokens", x.device), lambda: torch.zeros_like(counts)), counts
    else:
        seen, totals = seen.view(batch), seen.view(batch) + counts
    kernels().prefill(tokens, weights, pools, Spans(starts, ends, seen), length, output, settings)
    memory.append(1, totals.view(batch, 1, 1).expand(-1, length, -1))
    return layout.pads_back(output.unflatten(0, (batch, length)))
