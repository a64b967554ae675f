"""The teacher's attention to the tokens beyond the window, for a sample of each row's queries."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.ops.attention.reference import MASKED, Heads, attention_scores, attention_weights
from ...model.ops.token_wise.pools import Tokens
from ...model.ops.token_wise.settings import Settings
from ...teachers.capture import Capture
from ..align.relaxation import RelaxedMixer

_QUERIES_A_ROW = 384


@dataclass(frozen=True)
class Row:
    """One row of calibration text, as a token-wise mixer gets it.

    Attributes:
        all_tokens: [1, T, ...].
        queries: [Q], the places of the sample. All have closed blocks behind them.
    """

    heads: Heads
    all_tokens: Tokens
    settings: Settings
    queries: Tensor

    @classmethod
    def each_of(cls, mixer: RelaxedMixer, layer: Capture, count: int) -> Iterator[Self]:
        """The layer's first `count` training rows."""
        rope = layer.positions["position_embeddings"]
        for x in layer.inputs[layer.held_out :][:count].split(1):
            heads = layer.block.tap(x.to(layer.device))
            settings = mixer.settings(mixer.own_counts, heads, rope)
            length = x.shape[1]
            first = settings.span + settings.sinks // settings.block * settings.block
            queries = torch.arange(first, length, -(-(length - first) // _QUERIES_A_ROW), device=layer.device)
            yield cls(heads, mixer.tokens(heads, rope, settings), settings, queries)

    @property
    def tokens(self) -> Tokens:
        """Those of the whole blocks."""
        return self.all_tokens.map(lambda x: x[:, : x.shape[1] - x.shape[1] % self.settings.block])

    @property
    def values(self) -> Tensor:
        """[KV, 1, T, D], of the whole row."""
        return self.heads.value[0, :, None].float()

    @property
    def is_far(self) -> Tensor:
        """[Q, T]: whether a token's block is closed for a query."""
        keys = torch.arange(self.heads.key.shape[2], device=self.queries.device)
        return (keys >= self.settings.sinks) & (
            keys < self.settings.closed(self.queries)[:, None] * self.settings.block
        )

    def scores(self) -> Tensor:
        """[KV, G, Q, T], causal."""
        return attention_scores(self.heads, self.queries)[0].unflatten(0, (self.heads.key.shape[1], -1))

    def weights(self) -> Tensor:
        """The teacher's softmax of those scores."""
        return attention_weights(self.heads, self.queries)[0].unflatten(0, (self.heads.key.shape[1], -1))


def missed(row: Row, fisher: Tensor) -> Tensor:
    """[KV, T]: what the far queries would lose without each token, in nats of KL a query.

    Taking a token of weight p out of a softmax moves the output by about p (its value - the output).
    """
    weights, is_far = row.weights(), row.is_far
    usual_output = (weights @ row.values).mean(2, keepdim=True)
    moved = row.values - usual_output
    cost = (moved @ fisher.unflatten(0, weights.shape[:2]) * moved).sum(-1) / 2
    return ((weights.square() * is_far).sum(2) / is_far.sum(0).clamp_min(1) * cost).sum(1)


class Dropped(NamedTuple):
    """The attention to the far tokens that a head drops. Each is [Q, H, ...].

    Attributes:
        log_mass: The log of the sum of their exponentiated scores.
        share: Their part of the whole softmax.
        context: Their values, averaged by their weights.
        distance: How long ago they left the window, on average.
        entropy: That of their weights.
    """

    log_mass: Tensor
    share: Tensor
    context: Tensor
    distance: Tensor
    entropy: Tensor


def dropped_attention(row: Row, is_kept: Tensor) -> Dropped:
    """`is_kept` is [T', KV], for the row's whole blocks."""
    scores = row.scores()
    length = scores.shape[-1]
    is_dropped = row.is_far & ~F.pad(is_kept.T, (0, length - len(is_kept)))[:, None, None]
    far_scores = scores.where(is_dropped, MASKED)
    weights, log_mass = far_scores.softmax(-1), far_scores.logsumexp(-1)
    age = row.queries[:, None] - torch.arange(length, device=scores.device) - row.settings.window
    share = (row.weights() * is_dropped).sum(-1)
    parts = log_mass, share, weights @ row.values, (weights * age).sum(-1), torch.special.entr(weights).sum(-1)
    return Dropped(*(part.flatten(0, 1).transpose(0, 1) for part in parts))
