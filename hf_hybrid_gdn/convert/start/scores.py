"""Starts the part of a token-wise mixer that chooses and rounds tokens, from the teacher's attention."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...model.ops.precision import upcast
from ...model.ops.rotation import partners, unrotated
from ...model.ops.token_wise.rounding import block_phases, phase_table
from ...model.ops.token_wise.settings import threshold
from ...training.stepping import Stepper, batch_order, warm_up_then_decay
from ..align.relaxation import RelaxedMixer
from .far import Row

_TOKENS_A_STEP = 512
# A token that no query of the sample wants is given this share of the mean, since others might want it.
_FLOOR = 0.02
# How softly the threshold between kept and dropped tokens cuts, in the log of the cost.
_TEMPERATURE = 0.35


def _deviation(x: Tensor) -> Tensor:
    """Of [N, ..., D], channel by channel. A dead channel is not blown up into noise."""
    deviation = x.std(0, correction=0)
    return deviation.maximum(0.01 * deviation.mean(-1, keepdim=True)).clamp_min(1e-12)


def _by_pair(power: Tensor, reach: int) -> Tensor:
    """[heads, D], averaged within each pair, whose channels RoPE turns into each other."""
    if not reach:
        return power
    return (power + power[:, partners(power.shape[-1], reach, power.device)]) / 2


def _balanced_unit(power: Tensor, cost: Tensor) -> Tensor:
    """The unit for each channel that makes rounding cheapest, given its `power` and the `cost` of its squared error."""
    power, cost = (x.maximum(1e-4 * x.mean(-1, keepdim=True)).clamp_min(1e-30) for x in (power, cost))
    unit = power**0.25 / cost**0.25
    return unit * (power / unit.square()).mean(-1, keepdim=True).sqrt()


def measure_heads(mixer: RelaxedMixer, rows: Sequence[Row], fisher: Tensor) -> None:
    """Fill in the mixer's `statistics`."""
    settings, statistics = rows[0].settings, mixer.statistics
    queries, entries, in_block_frame = [], [], []
    for row in rows:
        query, row_entries, rotations, _ = row.tokens
        assert query is not None
        key, value = row_entries.unbind(3)
        phases = block_phases(rotations.unflatten(1, (-1, settings.block))).repeat_interleave(settings.block, 1)
        # A sink is unlike any other token, and is never rounded or scored.
        usual = 0, slice(settings.sinks, None)
        queries.append(unrotated(query, rotations, settings.reach)[usual])
        entries.append(torch.stack([unrotated(key, rotations, settings.reach), upcast(value)], 3)[usual])
        framed = unrotated(key, phase_table(phases, torch.float32), settings.reach)
        in_block_frame.append(torch.stack([framed, upcast(value)], 3)[usual])
    query, entry, framed = map(torch.cat, (queries, entries, in_block_frame))

    statistics.query_mean.copy_(query.mean(0))
    statistics.query_deviation.copy_(_deviation(query))
    statistics.entry_mean.copy_(entry.mean(0))
    statistics.entry_deviation.copy_(_deviation(entry))
    statistics.code_centre.copy_(framed.mean(0))
    key_power, value_power = framed.var(0, correction=0).unbind(1)
    query_power = query.square().mean(0).unflatten(0, (mixer.heads, -1)).mean(1)
    value_cost = fisher.diagonal(dim1=1, dim2=2).unflatten(0, (mixer.heads, -1)).mean(1)
    statistics.code_unit[:, 0] = _balanced_unit(*(_by_pair(x, settings.reach) for x in (key_power, query_power)))
    statistics.code_unit[:, 1] = _balanced_unit(value_power, value_cost)


def fit_scores(
    mixer: RelaxedMixer, rows: Sequence[Row], costs: Sequence[Tensor], steps: int, generator: torch.Generator
) -> Tensor:
    """Regress each token's score on the log of its `missed` cost, with no pass through the model.

    Returns the fitted log-costs [KV, N] of the sample, which are comparable among all heads.
    """
    settings = rows[0].settings
    # Later tokens are far for too few queries.
    end = int(settings.closed(rows[0].queries[len(rows[0].queries) * 2 // 3])) * settings.block
    usable = slice(settings.sinks, end)
    inputs = [mixer.standardised_entries(row.tokens, settings)[0, usable].flatten(-2) for row in rows]
    x, cost = torch.cat(inputs), torch.cat([each.T[usable] for each in costs])
    target = (cost + _FLOOR * cost.mean(0)).clamp_min(1e-30).log()
    level = target.mean(0)

    def loss(picked: Tensor) -> Tensor:
        return (mixer.token_score(x[picked])[..., 0] - (target[picked] - level)).square().mean()

    if steps:
        net = mixer.token_score
        rates = {matrix: 0.1 / math.sqrt(matrix.shape[1]) for matrix in (net.direct, net.up, net.down)}
        order = batch_order(0, len(x), steps, _TOKENS_A_STEP, generator)
        stepper = Stepper(loss, rates | {net.up_bias: 0.03}, order, warm_up_then_decay(steps), (0.8, 0.95))
        for _ in range(steps):
            stepper.step()
        stepper.close()
    # A few tokens carry most of the cost of a head that recalls, and a fit to logs would understate it.
    fitted = mixer.token_score(x)[..., 0]
    return (fitted.log_softmax(0) + cost.sum(0).clamp_min(1e-30).log()).T


def share_logits(log_costs: Tensor, keep_tokens: float) -> Tensor:
    """[heads], from their fitted `log_costs` [heads, N]: each one's share of the tokens above one common threshold."""
    sharpened = log_costs / _TEMPERATURE
    offset = threshold(sharpened.flatten(), keep_tokens, steps=30)
    return (sharpened - offset).sigmoid().mean(1).logit(0.01)
