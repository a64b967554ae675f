"""Turns a call's padding and packing into what each type of layer needs."""

from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig
from transformers.masking_utils import (
    create_causal_mask,
    create_sliding_window_causal_mask,
    packed_sequence_mask_function,
)
from transformers.utils import is_tracing
from transformers.utils.generic import is_flash_attention_requested

from ..cache.layer_types import FULL, HYBRID, LINEAR, SLIDING
from ..ops.backends import may_flash
from ..ops.layout import TokenLayout, document_offsets, find_document_starts

CONTINUES = "continues"
REAL_LENGTH = "real_length"
SEEN = "seen"
# The padding mask, as a hybrid teacher's own recurrent layers take it.
PADDING = "padding"
# A mask for each type of layer, and perhaps the entries above.
Masks: TypeAlias = dict[str, Any]
_BUILDERS = {FULL: create_causal_mask, SLIDING: create_sliding_window_causal_mask}


def _real_tokens(mask: Tensor | None, positions: Tensor) -> Tensor | None:
    """[B, T], false at this call's pads; None if it has none."""
    if mask is None:
        return None
    if mask.ndim != 2:
        raise ValueError(
            "GDN layers cannot follow a 4D attention mask. Pass a 2D padding mask, and mark packed documents "
            "with `position_ids` that restart."
        )
    mask = mask.to(positions.device, torch.bool)
    real = mask if mask.shape[1] == len(positions) else mask[:, positions]
    return real if is_tracing(real) or not real.all() else None


def _continues_without_pads(config: PreTrainedConfig, embeds: Tensor, mask: Tensor | None, cache: Cache | None) -> bool:
    """Whether several tokens follow those in a growing cache, with no pads anywhere."""
    if cache is None or embeds.shape[1] == 1 or type(cache) is not DynamicCache or not may_flash(config, embeds):
        return False
    return bool(cache.get_seq_length() > 0) and (mask is None or (mask.ndim == 2 and bool(mask.all())))


def positions_after_pads(mask: Tensor | Masks | None, embeds: Tensor, cache: Cache | None) -> Tensor | None:
    """The usual position ids, shifted so that each row's first real token has 0. None if `mask` does not say."""
    seen = 0 if cache is None else int(cache.get_seq_length())
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.shape[1] < seen + embeds.shape[1]:
        return None
    leading_pads = (mask.to(embeds.device).cumsum(1) == 0).sum(1, keepdim=True)
    return (torch.arange(seen, seen + embeds.shape[1], device=embeds.device) - leading_pads).clamp_min(0)


def _text_positions(position_ids: Tensor | None) -> Tensor | None:
    """Qwen-VL gives three axes, along which a picture's positions repeat, and perhaps the plain count before them."""
    if position_ids is None or position_ids.ndim == 2:
        return position_ids
    return position_ids[0] if len(position_ids) == 4 else None


def prepare_masks(
    config: PreTrainedConfig,
    embeds: Tensor,
    attention_mask: Tensor | Masks | None,
    position_ids: Tensor | None,
    cu_seq_lens: Tensor | None,
    cache: Cache | None,
) -> tuple[Masks, TokenLayout, Tensor]:
    """The attention masks by layer type, the GDN layers' layout, and the position ids.

    `cache` is the caller's, not one made for this call: Transformers ignores packing once it sees a cache.
    """
    layer_types = set(config.layer_types)
    if HYBRID in layer_types:
        layer_types |= {FULL, LINEAR}
    positions = torch.arange(embeds.shape[1], device=embeds.device)
    if cache is not None:
        seen = cache.get_seq_length()
        # A count on the host is added as a plain number: a CUDA graph cannot record its copy.
        positions = positions + (seen.to(embeds.device) if isinstance(seen, Tensor) and not seen.is_cpu else seen)
    # With a static cache `generate` has built the masks already.
    padding = attention_mask.get(LINEAR) if isinstance(attention_mask, dict) else attention_mask
    custom = LINEAR not in layer_types and padding is not None and padding.ndim != 2
    real = None if custom else _real_tokens(padding, positions)

    starts = None
    if not custom and not isinstance(attention_mask, dict) and (cache is None or not is_tracing(embeds)):
        starts = find_document_starts(embeds.shape[:2], _text_positions(position_ids), cu_seq_lens, real)
    if starts is not None and cache is not None and (cache.is_compileable or positions[0] > 0):
        raise ValueError("Packed documents cannot continue a filled or static cache. Call the model without `cache`.")
    if starts is not None and config.recurrent_layers:
        raise ValueError("The teacher's own recurrent layers would mix packed documents. Give each its own row.")
    offsets = None if starts is None else document_offsets(starts)
    if position_ids is None:
        position_ids = positions[None] if offsets is None else offsets

    if isinstance(attention_mask, dict) and (REAL_LENGTH in attention_mask or SEEN in attention_mask):
        layout = TokenLayout(real_length=attention_mask.get(REAL_LENGTH), seen=attention_mask.get(SEEN))
        return attention_mask, layout, position_ids
    if isinstance(attention_mask, dict):
        return attention_mask | {PADDING: real}, TokenLayout.of(real, starts), position_ids
    arguments: dict[str, object] = {"attention_mask": attention_mask, "cache": cache}
    if starts is not None and real is None:
        arguments = {"attention_mask": None, "cache": None, "position_ids": offsets}
    elif starts is not None:
        arguments["and_mask_function"] = packed_sequence_mask_function(starts.cumsum(1))
    masks: Masks = {PADDING: real}
    if _continues_without_pads(config, embeds, attention_mask, cache):
        # A mask would have a row for each new token and a column for each cached one, and would rule flash out.
        masks |= {FULL: None, CONTINUES: True}
    for kind, build in _BUILDERS.items():
        if kind in layer_types and kind not in masks:
            masks[kind] = build(config, embeds, **arguments)
    return masks, TokenLayout.of(real, starts), position_ids


def flash_boundaries(config: PreTrainedConfig, layout: TokenLayout) -> dict[str, Tensor | int]:
    """The document boundaries as flash attention takes them. Left to itself, it finds them only in a batch of one."""
    if layout.real is not None or not is_flash_attention_requested(config) or (bounds := layout.boundaries) is None:
        return {}
    longest = int(bounds.diff().max())
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
