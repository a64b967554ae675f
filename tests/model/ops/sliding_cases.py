"""Random arguments for the functions of `sliding_ops`, and a schedule of calls to put them through."""

import torch

from hf_hybrid_gdn.model.ops.sliding.reference import Pools, Settings, Spans, Tokens, Weights
from hf_hybrid_gdn.model.ops.sliding.ring import Ring, entry_width

KEY_HEADS, CONVERTED = 3, [0, 2]
# The tokens that each of three sequences gets, call by call. Calls of single tokens are steps.
CALLS = [(150, 3, 0), (1, 1, 1), (2, 70, 7), (1, 1, 1), (1, 1, 1), (9, 1, 66)]
# Out of order and with gaps, as an engine hands them out.
SLOTS = [[5, 1], [7, 0], [2, 4]]


def settings(head_dim=16, groups=2, window=6, **changes):
    usual = Settings(head_dim, groups, window, 4, head_dim // 2, head_dim**-0.5, None, 1e-8, None)
    return usual._replace(**changes)


def _like(values, dtype, device):
    """Rounded to bf16 first, so that every precision starts from the very same numbers."""
    return None if values is None else values.bfloat16().to(device, dtype)


def random_weights(settings, channel_gated, dtype, device):
    generator = torch.Generator().manual_seed(0)
    heads, size = len(CONVERTED) * settings.groups, settings.head_dim
    maps = torch.randn(3, heads, size, size, generator=generator) * size**-0.5
    gain = 1 + 0.2 * torch.randn(heads, size, generator=generator)
    rate, step, *biases = torch.randn(6, heads, generator=generator)
    values = [*maps, gain[0], rate - 2, step - 2] if channel_gated else [*maps, gain, rate - 2, step - 2, *biases]
    return Weights(torch.tensor(CONVERTED, device=device), *(_like(x, dtype, device) for x in values))


def random_tokens(count, settings, channel_gated, dtype, device, repeated=False):
    generator = torch.Generator().manual_seed(count)
    heads, size = len(CONVERTED) * settings.groups, settings.head_dim
    fused = torch.randn(count, KEY_HEADS * (settings.groups + 2), size, generator=generator)
    gates = torch.randn(count, heads, 4, generator=generator)
    channel_gates = torch.randn(count, heads, size, generator=generator) if channel_gated else None
    unrotation = None
    if settings.reach is not None:
        unrotation = torch.randn(count, 2, size, generator=generator) * 0.7
        unrotation[:, 1, size // (2 * settings.reach) * 2 * settings.reach :] = 0
    if repeated:  # one key written again and again at full strength, with now and then a decay that empties the state
        fused[:, -2 * KEY_HEADS : -KEY_HEADS] = 1
        gates[..., 0], gates[::50, :, 0], gates[..., 1] = -20, 1e4, 20
    # Slices of one tensor, as from a fused projection.
    projected = _like(fused, dtype, device).split([KEY_HEADS * settings.groups, KEY_HEADS, KEY_HEADS], 1)
    return Tokens(*projected, *(_like(x, dtype, device) for x in (gates, channel_gates, unrotation)))


def run(operations, settings, dtype, device, channel_gated=False, repeated=False, calls=CALLS):
    """The outputs of all the calls and the final states, from slots that start full of NaN."""
    places, entry = Ring(settings.window, settings.sinks).places, entry_width(settings.head_dim, settings.groups)
    state_shape = settings.groups, settings.head_dim, settings.head_dim
    rings = torch.full((8, places, entry), torch.nan, dtype=dtype, device=device)
    states = torch.full((8, *state_shape), torch.nan, dtype=torch.promote_types(dtype, torch.float32), device=device)
    pools = Pools(rings, states, torch.tensor(SLOTS, device=device))
    weights = random_weights(settings, channel_gated, dtype, device)
    seen, outputs = torch.zeros(3, dtype=torch.long, device=device), []
    for counts in calls:
        tokens = random_tokens(sum(counts), settings, channel_gated, dtype, device, repeated)
        output = torch.zeros(tokens.query.shape, dtype=dtype, device=device)
        lengths = torch.tensor(counts, device=device)
        if max(counts) == 1:
            operations.step(tokens, weights, pools, seen, output, settings)
        else:
            spans = Spans(lengths.cumsum(0) - lengths, lengths.cumsum(0), seen)
            operations.prefill(tokens, weights, pools, spans, max(counts), output, settings)
        seen = seen + lengths
        outputs.append(output)
    assert rings[[3, 6]].isnan().all() and states[[3, 6]].isnan().all()
    return torch.cat(outputs).double(), states[pools.slots].double()
