"""A token-wise layer's new weights, and what they make of keys, values and queries."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ..ops.orthogonal_read.reference import faded, newton_schulz
from ..ops.precision import upcast
from ..ops.rotation import unrotated
from ..ops.token_wise.extra_entry import merged
from ..ops.token_wise.pools import Tokens
from ..ops.token_wise.reference import block_scores, choose
from ..ops.token_wise.rounding import Codec
from ..ops.token_wise.settings import Settings
from ..ops.token_wise.state import Writes, read_states
from .mixer import Mixer, Role
from .modules import Decay, GateBias, HeadMap
from .token_gates import HeadNet, HeadStatistics, StateBias, StateValue
from .token_wise_call import counted_blocks


class TokenWiseWeights(Mixer):
    """The part of `TokenWiseMixer` that knows nothing of batches and caches."""

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx, config.num_key_value_heads)
        query_heads, size = config.num_attention_heads, self.head_dim
        self.groups = query_heads // self.heads
        self.statistics = HeadStatistics(query_heads, self.heads, size)
        # Only conversion trains this, since only there is the choice of tokens soft.
        self.token_score = HeadNet(self.heads, 2 * size, 1)
        # A token's write gate and its decay.
        self.key_gates = HeadNet(self.heads, 2 * size, 2)
        self.write_bias = GateBias(self.heads)
        self.decay_bias = Decay(self.heads)
        self.k_map = HeadMap(self.heads, size)
        self.v_map = HeadMap(self.heads, size)
        # The state's logit, and its output gate.
        self.query_gates = HeadNet(query_heads, size, 2)
        self.state_bias = StateBias(query_heads)
        self.q_map = HeadMap(query_heads, size)
        self.state_value = StateValue(query_heads, size)

        self.roles |= dict.fromkeys(("q_map.weight", "k_map.weight", "v_map.weight"), Role.HEAD_MAP)
        self.roles |= dict.fromkeys(("write_bias.bias", "state_bias.bias"), Role.GATE_BIAS)
        self.roles |= dict.fromkeys(("state_bias.growth", "state_bias.by_share"), Role.GROWTH)
        self.roles |= dict.fromkeys(("state_value.constant", "state_value.gain"), Role.STANDARD_VECTOR)
        for net in ("token_score", "key_gates", "query_gates"):
            self.roles |= dict.fromkeys((f"{net}.direct", f"{net}.up", f"{net}.down"), Role.STANDARD_MATRIX)
            self.roles[f"{net}.up_bias"] = Role.GATE_BIAS

    def standardised_entries(self, tokens: Tokens, settings: Settings) -> Tensor:
        """[S, T, KV, 2, D], the keys without RoPE."""
        statistics = self.statistics(tokens.entries)
        key, value = tokens.entries.unbind(3)
        entries = torch.stack([unrotated(key, tokens.rotations, settings.reach), upcast(value)], 3)
        return (entries - statistics["entry_mean"]) / statistics["entry_deviation"]

    def writes(self, tokens: Tokens, settings: Settings) -> Writes:
        entries = self.standardised_entries(tokens, settings)
        score = self.token_score(entries.flatten(-2))[..., 0]
        write, decay = self.key_gates(entries.flatten(-2)).unbind(-1)
        key, value = self.k_map(entries[..., 0, :]), self.v_map(entries[..., 1, :])
        return Writes(score, key, value, self.decay_bias(decay), self.write_bias(write).sigmoid())

    def kept(self, tokens: Tokens, settings: Settings) -> Tensor:
        """[S, T, KV]: whether each head would keep each token of these whole blocks, which start their documents."""
        score = self.writes(tokens, settings).score
        index = torch.arange(score.shape[1], device=score.device)[None]
        _, is_kept = choose(block_scores(score, index, settings), settings)
        return is_kept.mT.flatten(1, 2) | (index < settings.sinks)[..., None]

    def standardised_query(self, tokens: Tokens, settings: Settings) -> Tensor:
        assert tokens.query is not None
        statistics = self.statistics(tokens.query)
        query = unrotated(tokens.query, tokens.rotations, settings.reach)
        return (query - statistics["query_mean"]) / statistics["query_deviation"]

    def state_entry(
        self, tokens: Tokens, index: Tensor, states: Tensor, first: Tensor | int, counts: Tensor, settings: Settings
    ) -> tuple[Tensor, Tensor]:
        """The state's logit [S, T, H] and its value [S, T, H, D], for the tokens at `index` [S, T].

        Args:
            states: [S, n, KV, D, D], of which the first is that after `first` [S, 1] blocks.
            counts: [KV], how many tokens of a block each head keeps.
        """
        config, statistics = self.config, self.statistics(states)
        query = self.standardised_query(tokens, settings)
        logit, gate = self.query_gates(query).unbind(-1)

        closed = settings.closed(index)
        counted = closed.clamp_max(counted_blocks(self, settings.block))
        counts = counts[:, None].expand(-1, self.groups).flatten()
        dropped = settings.dropped(counted[..., None], counts)
        logit = self.state_bias(logit, dropped, counts / settings.block)

        asking, which = self.q_map(query), (closed - first).clamp_max(states.shape[1] - 1)
        read = read_states(asking, states, which, settings.block)
        if share := config.orthogonal_share:
            orthogonal = read_states(asking, newton_schulz(states), which, settings.block)
            read = faded(read, orthogonal, share)
        value = self.state_value(read, gate).unflatten(2, (self.heads, -1))
        value = value * statistics["entry_deviation"][:, 1, None] + statistics["entry_mean"][:, 1, None]
        value = value.flatten(2, 3)
        if tokens.extra is None:
            return logit, value
        entry = merged(torch.cat([logit[..., None], value], -1), tokens.extra.to(value.dtype))
        return entry[..., 0], entry[..., 1:]

    def codec(self, like: Tensor) -> Codec:
        statistics = self.statistics(like)
        return Codec(statistics["code_centre"], statistics["code_unit"])
