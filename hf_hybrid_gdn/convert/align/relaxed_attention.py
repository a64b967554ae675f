"""The layer as it is trained: each token is kept in part, so that the scores and the shares have gradients.

Nothing is rounded or cached, every row is one document, and nothing waits for the device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.ops.token_wise.attention import DROPPED, attend_far, attend_near, joined
from ...model.ops.token_wise.settings import Settings, threshold

_TEMPERATURE = 0.3


def shifted(logits: Tensor, share: Tensor) -> Tensor:
    """`logits` less their `threshold`, with the gradient in both that follows from the mean staying at `share`."""
    with torch.no_grad():
        offset = threshold(logits, share)
    kept = (logits - offset).sigmoid()
    excess = kept.mean(-1, keepdim=True) - share
    slope = (kept * (1 - kept)).mean(-1, keepdim=True).detach().clamp_min(2e-3)
    return logits - offset - (excess - excess.detach()) / slope


def soft_choice(score: Tensor, shares: Tensor, noise: Tensor, block: int) -> Tensor:
    """[S, T, KV]: the log of how far each token is kept, for `shares` [KV] and logistic `noise` like `score`."""
    logits = shifted(score.unflatten(1, (-1, block)).mT, shares[:, None]).mT.flatten(1, 2)
    return F.logsigmoid((logits + noise) / _TEMPERATURE).clamp_min(DROPPED)


def relaxed_attend(
    query: Tensor, entries: Tensor, state_logit: Tensor, log_keep: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """As `reference.attend` on whole documents, where a closed token's score has the bias `log_keep` [S, T, KV]."""
    span, sinks, length = settings.span, settings.sinks, query.shape[1]
    stream = F.pad(entries, (0, 0, 0, 0, 0, 0, span, 0))
    seen = torch.zeros(len(query), dtype=torch.long, device=query.device)
    near = attend_near(query, stream, entries[:, :sinks], seen, state_logit, settings, F.pad(log_keep, (0, 0, span, 0)))
    # The near part has covered the last `span` tokens of each query, so what is left is causal.
    first = span + sinks - 1
    if length <= first + 1:
        return near.context, near.state_share
    far_tokens = slice(sinks, length - span)
    far = attend_far(
        query[:, first:], entries[:, far_tokens], log_keep[:, far_tokens], near.log_mass[:, first:], None, settings
    )
    all_near = F.pad(torch.ones_like(near.log_mass[:, :first, :, None]), (settings.head_dim, 0))
    return joined(near, torch.cat([all_near, far], 1))
