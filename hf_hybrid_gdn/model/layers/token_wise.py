"""Attention in which each head keeps a share of its old tokens in few bits, and writes the rest to a GDN state."""

import functools
import operator
from typing import Self

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from ..cache.token_wise import Drafts, TokenWiseCacheLayer, token_wise_layer
from ..ops.attention.reference import Heads
from ..ops.layout import TokenLayout, take
from ..ops.rotation import Rope, pair_reach, rotation_table
from ..ops.token_wise.arguments import FlatTokens
from ..ops.token_wise.cpu_prompt import attend_by_blocks
from ..ops.token_wise.extra_entry import extra_entry
from ..ops.token_wise.paging import Lender
from ..ops.token_wise.pools import Pools, Spans, Tokens, slot_bytes
from ..ops.token_wise.reference import attend, remember
from ..ops.token_wise.settings import Settings
from .token_wise_call import cpu_step, fused_documents, fused_rows, has_plain_weights, may_use_kernels, plain_weights
from .token_wise_weights import TokenWiseWeights

# A long sequence is taken in pieces with about this many near scores. On a CPU they then stay in its caches.
_SCORES_AT_ONCE = {"cuda": 2**27, "cpu": 2**21}
# Where no scores are written out.
_TOKENS_AT_ONCE_ON_CPU = 2048


class TokenWiseMixer(TokenWiseWeights):
    """Stands for the softmax of the teacher's own attention module, and holds none of the teacher's weights.

    `ops.token_wise` has the arithmetic. Here is the way from a batch to its documents, and to the quickest form of it.
    """

    replaces_attention = False
    reads_teacher_heads = True
    skips_trailing_pads = True
    prefers_static_cache = True
    is_traceable = False
    largest_fused_head = 256
    tunes_kernels = False
    rounds_rotated_keys = True
    cache_layer = staticmethod(token_wise_layer)

    @classmethod
    def for_attention(cls, config: PreTrainedConfig, layer_idx: int, attention: nn.Module) -> Self:
        return cls(config, layer_idx)

    @staticmethod
    def exact_tokens(config: PreTrainedConfig) -> int:
        return Settings(config.head_dim, config.window, config.window_sinks, 16, ()).span

    def is_recordable(self, like: Tensor) -> bool:
        return may_use_kernels(self, like)

    def counts(self, layout: TokenLayout) -> tuple[int, ...]:
        """Read from the configuration on every call, so a loaded student can be given another budget."""
        return layout.shared("counts", self.config.kept_counts)[self.layer_idx]

    def settings(self, counts: tuple[int, ...], heads: Heads | None = None, rope: Rope = None) -> Settings:
        config = self.config
        settings = Settings(self.head_dim, config.window, config.window_sinks, config.cache_bits, counts)
        if heads is None:
            return settings
        reach = None
        if rope is not None and self.layer_idx not in (config.layers_without_rope or ()):
            reach = pair_reach(heads.family, self.head_dim, rope[0].shape[-1])
        return settings._replace(reach=reach or 0, scaling=heads.scaling, softcap=heads.softcap)

    def check_cache(self, cache: Cache) -> None:
        filled = token_wise_layer(cache.layers[self.layer_idx]).settings
        own = self.settings(self.counts(TokenLayout()))
        if filled is not None and (filled.counts, filled.bits, filled.window) != (own.counts, own.bits, own.window):
            raise ValueError("This cache was filled by another student, or at another budget. Read the text again.")

    def cache_bytes(self, length: int, dtype: torch.dtype) -> int:
        return slot_bytes(self.settings(self.counts(TokenLayout())), length, dtype)

    def rotations(self, heads: Heads, rope: Rope, settings: Settings, layout: TokenLayout) -> Tensor:
        """[B, T, 2, D // 2], in the precision of the values. Layers with the same angles share one table."""
        value, rope = heads.value, rope if settings.reach else None
        batch, _, length, size = value.shape

        def make() -> Tensor:
            if rope is None:
                return value.new_zeros(batch, length, 2, size // 2)
            table = rotation_table(heads.family, rope, size, settings.reach).to(value.dtype)
            return table.expand(batch, length, -1, -1).contiguous()

        angles = None if rope is None else rope[0]
        return layout.shared(("rotations", angles, value.device, value.dtype), make)

    def tokens(self, heads: Heads, rope: Rope, settings: Settings, layout: TokenLayout | None = None) -> Tokens:
        """[B, T, ...], in the precision of the values."""
        query, key, value = (x.transpose(1, 2).to(heads.value.dtype) for x in (heads.query, heads.key, heads.value))
        layout = layout or TokenLayout()
        rotations = self.rotations(heads, rope, settings, layout)
        return Tokens(query, torch.stack([key, value], 3), rotations, extra_entry(heads, layout.pictures))

    def _suits_cpu_forms(self, like: Tensor, settings: Settings) -> bool:
        is_allowed = self.config.recurrence_backend != "reference" and not torch.is_grad_enabled()
        return is_allowed and like.device.type == "cpu" and settings.softcap is None

    def _piece(self, tokens: Tokens, pools: Pools, spans: Spans, settings: Settings) -> Tensor | None:
        """Remember `tokens` [S, T, ...] and, if they have queries, return their output [S, T, H, D]."""
        codec, device = self.codec(tokens.entries), tokens.entries.device
        past = remember(tokens, pools, spans, self.writes, codec, settings)
        if tokens.query is None:
            return None
        seen = spans.seen.to(device)[:, None]
        index = seen + torch.arange(tokens.query.shape[1], device=device)
        counts = torch.tensor(settings.counts, dtype=past.states.dtype, device=device)
        logit, value = self.state_entry(tokens, index, past.states, settings.closed(seen - 1), counts, settings)
        answer = attend_by_blocks if self._suits_cpu_forms(tokens.entries, settings) else attend
        context, state_share = answer(tokens.query, logit, past, pools, spans, codec, settings)
        return torch.addcmul(context, state_share[..., None], value).to(tokens.query.dtype)

    def _documents(
        self, tokens: Tokens, starts: Tensor, pools: Pools, spans: Spans, settings: Settings, output: Tensor | None
    ) -> None:
        """Take the documents that begin at `starts` among `tokens` [N, ...] a piece at a time, and fill `output`."""
        if tokens.extra is None and may_use_kernels(self, tokens.entries):
            self.last_backend = "triton"
            fused_documents(plain_weights(self, settings), tokens, starts, pools, spans, settings, output)
            return
        device = tokens.entries.device
        per_block = len(starts) * self.heads * self.groups * settings.block * (settings.span + settings.block)
        size = settings.block * max(_SCORES_AT_ONCE.get(device.type, _SCORES_AT_ONCE["cpu"]) // per_block, 1)
        if self._suits_cpu_forms(tokens.entries, settings):
            self.last_backend, size = "chunked", max(_TOKENS_AT_ONCE_ON_CPU // len(starts), settings.block)
        for offset in range(0, int(spans.lengths.max()), size):
            going = spans.lengths > offset
            lengths = (spans.lengths[going] - offset).clamp_max(size)
            steps = torch.arange(int(lengths.max()))
            # A shorter document repeats its last token, to no effect.
            index = starts[going, None] + offset + steps.minimum(lengths[:, None] - 1)
            piece = tokens.map(operator.itemgetter(index.to(device)))
            mixed = self._piece(piece, pools, Spans(spans.slots[going], spans.seen[going] + offset, lengths), settings)
            if output is not None and mixed is not None:
                is_token = steps < lengths[:, None]
                output[index[is_token]] = mixed[is_token]

    def on_pages(self, tokens: Tokens, lender: Lender, seen: int) -> Tensor:
        """The output [T, H, D] for the `tokens` [T, ...] of one sequence in an engine's pages."""
        assert tokens.query is not None
        output, start = torch.empty_like(tokens.query), 0
        for length in lender.pieces(len(output)):
            spans = Spans(*torch.tensor([[0], [seen + start], [length]]))
            with lender.dense(seen + start, length) as pools:
                self._documents(tokens, torch.tensor([start]), pools, spans, lender.settings, output)
            start += length
        return output

    def _batch(
        self, tokens: Tokens, layout: TokenLayout, pools: Pools | None, seen: list[int], settings: Settings
    ) -> Tensor | None:
        """The output for `tokens` [B, T, ...]. Each row's last document goes on in `pools`, and `seen` counts it."""
        batch, length = tokens.entries.shape[:2]
        if layout.order is not None:
            tokens = tokens.map(functools.partial(take, index=layout.order))
        tokens = tokens.map(lambda x: x.flatten(0, 1))
        output = None if tokens.query is None else tokens.query.new_zeros(tokens.query.shape)

        rows, starts, lengths = layout.documents(batch, length)
        is_cached = (starts + lengths == (rows + 1) * length) & (pools is not None)
        # Documents of about one length are taken together.
        groups = 2 * (lengths / settings.block).ceil().log2().ceil().long() + is_cached
        for group in groups.unique():
            members = (groups == group).nonzero()[:, 0]
            if pools is not None and is_cached[members[0]]:
                slots = rows[members]
                own, spans = pools, Spans(slots, torch.tensor(seen)[slots], lengths[members])
                for slot, total in zip(slots.tolist(), (spans.seen + spans.lengths).tolist(), strict=True):
                    seen[slot] = total
            else:
                own = Pools.empty(len(members), settings, tokens.entries.dtype, tokens.entries.device)
                spans = Spans(torch.arange(len(members)), torch.zeros_like(members), lengths[members])
            self._documents(tokens, starts[members], own, spans, settings, output)
        return None if output is None else layout.pads_back(output.unflatten(0, (batch, length)))

    def _with_cache(
        self, tokens: Tokens, layout: TokenLayout, layer: TokenWiseCacheLayer, settings: Settings
    ) -> Tensor | None:
        pools, length = layer.open(settings, tokens.entries), tokens.entries.shape[1]
        tokens = tokens.map(lambda x: x.to(pools.window.dtype))._replace(extra=tokens.extra)
        if layer.record_past and layout.starts is not None:
            raise ValueError("A cache that records its past cannot take packed documents. Give each its own row.")

        def settle(drafts: Drafts, pools: Pools, seen: list[int]) -> None:
            if drafts.real.shape[1]:
                self._batch(drafts.tokens, TokenLayout.of(drafts.real, None), pools, seen, settings)

        earlier, layer.drafts = layer.drafts, None
        layer.note_call(length)
        if not layer.undoable:
            if earlier is not None:
                settle(earlier, pools, layer.seen)
            return self._batch(tokens, layout, pools, layer.seen, settings)

        # The answer comes from a copy. The pools themselves take only the tokens that can no longer be taken back.
        trial, seen = pools.map(Tensor.clone), list(layer.seen)
        real = torch.ones(tokens.entries.shape[:2], dtype=torch.bool, device=tokens.entries.device)
        drafts = Drafts(
            tokens._replace(query=None, extra=None), real if layout.real is None else layout.pads_back(layout.real)
        )
        if earlier is not None:
            settle(earlier, trial, seen)
            drafts = earlier.followed_by(drafts)
        output = self._batch(tokens, layout, trial, seen, settings)
        settle(drafts.map(lambda x: x[:, : -layer.undoable]), pools, layer.seen)
        layer.drafts = drafts.map(lambda x: x[:, -layer.undoable :].clone())
        return output

    def _in_place(
        self, heads: Heads, rope: Rope, layout: TokenLayout, layer: TokenWiseCacheLayer, settings: Settings
    ) -> Tensor:
        """The short way to the kernels, for whole rows. A CUDA graph can record it."""
        dtype = layer.open(settings, heads.value).window.dtype
        query, key, value = (
            x.transpose(1, 2).flatten(0, 1).to(dtype).contiguous() for x in (heads.query, heads.key, heads.value)
        )
        rotations = self.rotations(heads, rope, settings, layout).flatten(0, 1).to(dtype)
        self.last_backend = "triton"
        tokens = FlatTokens(query, key, value, rotations, heads.sink_logits)
        output = fused_rows(plain_weights(self, settings), tokens, layout, layer, settings)
        return output.unflatten(0, (len(heads.value), -1)).to(heads.value.dtype)

    def _step_on_cpu(
        self, heads: Heads, rope: Rope, layout: TokenLayout, layer: TokenWiseCacheLayer, settings: Settings
    ) -> Tensor | None:
        """The short way for one token in each row. None where it does not apply."""
        seen = layer.seen
        is_step = heads.value.shape[2] == 1 and heads.sink_logits is None and seen and settings.is_plain_step(seen)
        if not (is_step and self._suits_cpu_forms(heads.value, settings) and has_plain_weights(self)):
            return None
        if (take_step := cpu_step()) is None:
            return None
        pools, tokens = layer.open(settings, heads.value), self.tokens(heads, rope, settings, layout)
        layer.count_tokens(1)
        self.last_backend = "chunked"
        return take_step(tokens, plain_weights(self, settings), pools, seen, settings).to(heads.value.dtype)

    @torch.compiler.disable
    def forward(
        self, heads: Heads, x: Tensor, rope: Rope, layout: TokenLayout | None = None, cache: Cache | None = None
    ) -> Tensor:
        """What the attention module's softmax would give, [B, T, H, D]. `x` is that module's input."""
        layout = (layout or TokenLayout()).to(x.device)
        settings = self.settings(self.counts(layout), heads, rope)
        self.last_backend = "reference"
        with torch.autocast(x.device.type, enabled=False):
            layer = None if cache is None else cache.layers[self.layer_idx]
            is_plain = layout.real is None and layout.starts is None and layout.pictures is None
            if layer is not None and layer.is_settled and is_plain:
                if may_use_kernels(self, heads.value):
                    return self._in_place(heads, rope, layout, layer, settings)
                if (output := self._step_on_cpu(heads, rope, layout, layer, settings)) is not None:
                    return output
            tokens = self.tokens(heads, rope, settings, TokenLayout(pictures=layout.pictures))
            if layer is None:
                output = self._batch(tokens, layout, None, [], settings)
            else:
                output = self._with_cache(tokens, layout, layer, settings)
            assert output is not None
            if torch.is_grad_enabled():
                # Short rows close no block and a hard choice has no slope, but DDP wants a gradient for every weight.
                unused = self.writes(tokens.map(lambda each: each[:1, :1]), settings)
                output = output + 0 * sum(each.sum() for each in unused)
        return output.to(heads.value.dtype)
