"""Starts a token-wise mixer's state: Taylor-Calibrate's first phase, on the attention to dropped tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...model.checkpoint.files import Report
from ...model.layers.token_gates import log_share
from ...model.ops.token_wise.state import TYPICAL_COUNT
from ..align.relaxation import RelaxedMixer
from . import taylor
from .far import Dropped, Row, dropped_attention
from .projections import least_squares

# The read starts as a poor guess, so it gets less than the share of the softmax that it stands for.
_HANDICAP = 1.25
_WRITE_RANGE = (0.08, 0.5)
# Even a head that keeps nearly all of its tokens must have a state that works at a smaller budget.
_MOST_KEPT = 0.75


def _attention_to_dropped(mixer: RelaxedMixer, rows: Sequence[Row], counts: tuple[int, ...]) -> Dropped:
    settings = rows[0].settings._replace(counts=counts)
    found = [dropped_attention(row, mixer.kept(row.tokens, settings)[0]) for row in rows]
    return Dropped(*map(torch.cat, zip(*found, strict=True)))


def _fit_logit(mixer: RelaxedMixer, rows: Sequence[Row], far: Dropped, counts: tuple[int, ...]) -> None:
    """Regress the log-mass of the dropped tokens on the query, beyond what their count and the share account for."""
    settings = rows[0].settings
    query = torch.cat([mixer.standardised_query(row.all_tokens, settings)[0, row.queries] for row in rows])
    closed = torch.cat([settings.closed(row.queries) for row in rows])[:, None]
    fewer = tuple(count // 4 for count in counts)
    usual_counts, fewer_counts = torch.tensor([counts, fewer], device=query.device).repeat_interleave(mixer.groups, 1)
    dropped = settings.dropped(closed, usual_counts)
    target = far.log_mass - ((dropped + 1) / TYPICAL_COUNT).log()

    # At a smaller budget the next best tokens are dropped too, and they add far more mass than their count says.
    more_dropped = settings.dropped(closed, fewer_counts)
    higher = _attention_to_dropped(mixer, rows, fewer).log_mass - ((more_dropped + 1) / TYPICAL_COUNT).log()
    shares = log_share(usual_counts / settings.block)
    share_step = (shares - log_share(fewer_counts / settings.block)).clamp_min(1e-6)

    for head, has_any in enumerate((dropped > 0).T):
        x, y = query[has_any, head], target[has_any, head, None]
        if len(x):
            fit = least_squares(x - x.mean(0), y, 1e-2).T
            slope = (target - higher)[has_any, head].mean() / share_step[head]
            mixer.query_gates.direct[head, :, :1] = fit
            mixer.state_bias.by_share[head] = slope
            mixer.state_bias.bias[head] = (y - x @ fit).mean() - slope * shares[head] - _HANDICAP


def start_state(mixer: RelaxedMixer, rows: Sequence[Row], init: str) -> Report:
    """Returns what was measured for each key-value head."""
    counts = tuple(min(count, int(_MOST_KEPT * rows[0].settings.block)) for count in mixer.own_counts)
    far, statistics = _attention_to_dropped(mixer, rows, counts), mixer.statistics

    def by_head(x: Tensor) -> Tensor:
        """Each query counts by its share, since one that looks only nearby says nothing about the rest."""
        total, weight = ((far.share * each).sum(0).unflatten(0, (mixer.heads, -1)).sum(1) for each in (x, 1))
        return total / weight.clamp_min(1e-30)

    distance, entropy = by_head(far.distance).clamp_min(0.5), by_head(far.entropy)
    # A head that spreads its weight over n tokens should write each with 1/n, so that the state averages them.
    write_target = (-entropy).exp().clamp(*_WRITE_RANGE)
    if init in taylor.INITS:
        mixer.decay_bias.A_log.zero_()
        mixer.decay_bias.dt_bias.copy_(taylor.half_life_to_dt_bias(distance))
        mixer.write_bias.bias.copy_(write_target.logit())
        _fit_logit(mixer, rows, far, counts)

        # The state is read with the product of the teacher's own query and key, though both were standardised.
        key_deviation, value_deviation = statistics.entry_deviation.repeat_interleave(mixer.groups, 0).unbind(1)
        weights = statistics.query_deviation * key_deviation
        mixer.q_map.weight.copy_((weights / weights.square().mean(-1, keepdim=True).sqrt()).diag_embed())
        context = (far.context - statistics.entry_mean[:, 1].repeat_interleave(mixer.groups, 0)) / value_deviation
        weight = far.share[..., None]
        mixer.state_value.constant.copy_((weight * context).sum(0) / weight.sum(0).clamp_min(1e-30))
    mixer.state_value.gain.mul_(taylor.GATE_FACTOR.get(init, 1.0))
    return {
        "distance": distance.tolist(),
        "entropy": entropy.tolist(),
        "write_target": write_target.tolist(),
        "half_life": taylor.log_decay_to_half_life(mixer.decay_bias(torch.zeros_like(distance))).tolist(),
        "far_share": far.share.mean(0).unflatten(0, (mixer.heads, -1)).mean(1).tolist(),
    }
