"""One token-wise layer with random weights, run on random heads by PyTorch and by its kernels."""

import copy
from typing import NamedTuple

import torch

from hf_hybrid_gdn.model.layers import token_wise_call
from hf_hybrid_gdn.model.layers.token_wise import TokenWiseMixer
from hf_hybrid_gdn.model.ops.token_wise.arguments import FlatTokens, Sequences
from hf_hybrid_gdn.model.ops.token_wise.pools import Pools, Spans, Tokens
from hf_hybrid_gdn.model.ops.token_wise.settings import Settings
from tests import tiny


class Case(NamedTuple):
    size: int = 16
    groups: int = 2
    window: int = 8
    counts: tuple[int, ...] = (3, 0, 8)
    bits: int = 4
    sinks: int = 4
    reach: int | None = None
    softcap: float | None = None
    far_limit: int | None = None

    @property
    def settings(self):
        reach = self.size // 2 if self.reach is None else self.reach
        return Settings(
            self.size, self.window, self.sinks, self.bits, self.counts, reach, self.size**-0.5, self.softcap
        )

    def mixer(self, dtype):
        heads = len(self.counts)
        shape = {"head_dim": self.size, "num_key_value_heads": heads, "num_attention_heads": heads * self.groups}
        shape["hidden_size"] = 8 * shape["num_attention_heads"]
        config = tiny.config(["full_attention"], far_limit=self.far_limit, **shape)
        config.recurrence_backend = "reference"
        mixer = tiny.scramble(TokenWiseMixer(config, 0), 0).requires_grad_(False)
        for net in (mixer.token_score, mixer.key_gates, mixer.query_gates):
            for weight in (net.direct, net.up, net.down):
                weight *= (weight.shape[2] / weight.shape[1]) ** 0.5
        # The state should count for about as much as the keys, and remember across blocks.
        mixer.decay_bias.dt_bias -= 2
        mixer.state_bias.bias += 2
        return mixer.to(dtype)

    def tokens(self, count, dtype, seed, repeats=False):
        generator, heads = torch.Generator().manual_seed(seed), len(self.counts)
        query = 2 * torch.randn(count, heads * self.groups, self.size, generator=generator)
        entries = torch.randn(count, heads, 2, self.size, generator=generator)
        angles = 7 * torch.rand(count, self.size // 2, generator=generator)
        if repeats:
            entries[:, :, 0], angles[:] = 1, 0.5
        return Tokens(query, entries, 1.1 * torch.stack([angles.cos(), angles.sin()], 1)).map(lambda x: x.to(dtype))


def with_kernels(mixer, tokens, pools, spans, settings):
    """The output, from `step` if each sequence has one token."""
    device, longest = pools.window.device, int(spans.lengths.max())
    weights = token_wise_call.plain_weights(copy.deepcopy(mixer).to(device), settings)
    parts = tokens.query, *tokens.entries.unbind(2), tokens.rotations
    flat = FlatTokens(*(x.to(device).contiguous() for x in parts))
    sequences = Sequences(*(x.to(device) for x in (*spans, spans.lengths.cumsum(0) - spans.lengths)))
    pools.make_room(settings.blocks_after(int((spans.seen + spans.lengths).max())))
    output = torch.full_like(flat.query, torch.nan)
    if longest == 1:
        token_wise_call.kernels().step(flat, weights, pools, sequences, output, settings)
    else:
        token_wise_call.kernels().prefill(flat, weights, pools, sequences, longest, output, settings)
    return output.cpu()


def with_pytorch(mixer, tokens, pools, spans, settings):
    output = torch.empty_like(tokens.query)
    mixer._documents(tokens, spans.lengths.cumsum(0) - spans.lengths, pools, spans, settings, output)
    return output


def side_by_side(case, calls, dtype, device, **options):
    """For each call's lengths: the kernels' output and pools, and those of PyTorch in fp64 from the same pools."""
    settings, mixer, count = case.settings, case.mixer(dtype), len(calls[0])
    exact_mixer = copy.deepcopy(mixer).double()
    pools = Pools.empty(count + 1, settings, dtype, device)
    slots, seen = torch.arange(count, 0, -1), torch.zeros(count, dtype=torch.long)
    for number, lengths in enumerate(map(torch.tensor, calls)):
        spans, tokens = Spans(slots, seen, lengths), case.tokens(int(lengths.sum()), dtype, number, **options)
        exact_pools = pools.map(lambda x: x.to("cpu", torch.float64 if x.is_floating_point() else None, copy=True))
        expected = with_pytorch(exact_mixer, tokens.map(torch.Tensor.double), exact_pools, spans, settings)
        output = with_kernels(mixer, tokens, pools, spans, settings)
        yield output, pools.map(torch.Tensor.cpu), expected, exact_pools
        seen = seen + lengths
