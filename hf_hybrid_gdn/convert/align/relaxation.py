"""Makes a token-wise mixer's choice of tokens soft while it is trained, at a budget that changes with every step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import Cache

from ...model import HybridGDNConfig
from ...model.layers.mixer import Role
from ...model.layers.modules import GateBias
from ...model.layers.token_wise import TokenWiseMixer
from ...model.ops.attention.reference import Heads
from ...model.ops.layout import TokenLayout
from ...model.ops.rotation import Rope
from ...model.ops.token_wise.pools import Tokens
from ...model.ops.token_wise.settings import BLOCK, Settings
from ...model.ops.token_wise.state import block_states
from ...teachers.loading import is_finite
from .relaxed_attention import relaxed_attend, shifted, soft_choice

# One student serves all of these budgets.
_BUDGETS = (0.08, 0.5)
_NOISE_SIZE = 2**20


class RelaxedMixer(TokenWiseMixer):
    """A token-wise mixer that holds its own share logits. Without gradients it runs as it will in the student.

    Attributes:
        own_counts: `Settings.counts`. Unlike the student's, they follow a plain sigmoid, so that even the fullest heads
            learn the scores and the state that they need at a smaller budget.
        drawn: This step's shares [KV], and a table of noise with the place [1] from which to read it.
    """

    def __init__(self, config: HybridGDNConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.share = GateBias(self.heads)
        self.roles["share.bias"] = Role.GATE_BIAS
        self.own_counts = (0,) * self.heads
        self.drawn: tuple[Tensor, Tensor, Tensor] | None = None

    def counts(self, layout: TokenLayout) -> tuple[int, ...]:
        return self.own_counts

    def relaxed(self, tokens: Tokens, shares: Tensor, noise: Tensor, settings: Settings) -> Tensor:
        """The output [B, T, H, D] for `tokens` that fill whole blocks, with logistic `noise` [B, T, KV]."""
        assert tokens.query is not None
        writes = self.writes(tokens, settings)
        batch, length, _ = noise.shape
        index = torch.arange(length, device=noise.device).expand(batch, -1)
        log_keep = soft_choice(writes.score, shares, noise, settings.block) * (index >= settings.sinks)[..., None]

        empty = writes.key.new_zeros(batch, self.heads, self.head_dim, self.head_dim)
        states = block_states(writes._replace(beta=writes.beta * -log_keep.expm1()), empty, settings.block)
        logit, state_value = self.state_entry(tokens, index, states, 0, shares * settings.block, settings)
        context, state_share = relaxed_attend(tokens.query, tokens.entries, logit, log_keep, settings)
        return torch.addcmul(context, state_share[..., None], state_value)

    def forward(
        self, heads: Heads, x: Tensor, rope: Rope, layout: TokenLayout | None = None, cache: Cache | None = None
    ) -> Tensor:
        if self.drawn is None or not torch.is_grad_enabled():
            return super().forward(heads, x, rope, layout, cache)
        shares, table, place = self.drawn
        settings, length = self.settings(self.own_counts, heads, rope), x.shape[1]
        with torch.autocast(x.device.type, enabled=False):
            tokens = self.tokens(heads, rope, settings)
            if spare := -length % settings.block:  # the last block never closes, so what fills it does not matter
                tokens = tokens.map(lambda each: torch.cat([each, each[:, -1:].expand(-1, spare, *each.shape[2:])], 1))
            shape = tokens.entries.shape[:3]
            noise = table[(place + torch.arange(shape.numel(), device=x.device)) % len(table)].view(shape)
            return self.relaxed(tokens, shares, noise, settings)[:, :length].to(heads.value.dtype)


class Relaxation:
    """What a method does around the steps that train its mixers. By default nothing."""

    def draw(self) -> None:
        """Before each step's loss. It must not wait for the device, since the step may be a CUDA graph."""

    def settle(self) -> None:
        """Before the mixers are run as they will be in the student."""

    def judge(self, loss: Callable[[], Tensor]) -> float:
        """A held-out `loss`, with the mixers as they will be in the student."""
        self.settle()
        return float(loss())


class SoftChoice(Relaxation):
    """Draws each step's budget and noise, from tables made beforehand so that a run depends on its seed alone.

    Args:
        others: The share logits of the heads that compete with those of `mixers`, and are not trained with them.
        keep_tokens: The budget to settle on. None for shares that are fixed.
        learns_shares: Whether the logits of `mixers` are trained.
    """

    def __init__(
        self,
        mixers: Sequence[RelaxedMixer],
        others: Tensor,
        keep_tokens: float | None,
        learns_shares: bool,
        generator: torch.Generator,
    ) -> None:
        device = mixers[0].share.bias.device
        self.mixers = mixers
        self.others = others.to(device)
        self.keep_tokens = keep_tokens
        self.learns_shares = learns_shares
        low, high = _BUDGETS
        self.budgets = (low * (high / low) ** torch.rand(1009, generator=generator)).to(device)
        self.noise = torch.rand(_NOISE_SIZE, generator=generator).logit(1e-6).to(device)
        self.step = torch.zeros(1, dtype=torch.long, device=device)

    def _shares(self, budget: Tensor) -> Tensor:
        """[mixers, KV]."""
        own = torch.stack([mixer.share.bias for mixer in self.mixers])
        own = own if self.learns_shares else own.detach()
        if self.keep_tokens is None:
            return own.sigmoid()
        return shifted(torch.cat([own.flatten(), self.others]), budget)[: own.numel()].sigmoid().view_as(own)

    def draw(self) -> None:
        self.step += 1
        shares = self._shares(self.budgets[self.step % len(self.budgets)])
        for number, (mixer, own) in enumerate(zip(self.mixers, shares, strict=True)):
            # Two primes, so that no two layers or steps read the same stretch of noise alike.
            mixer.drawn = own, self.noise, self.step * 104_729 + number * 32_771

    def settle(self) -> None:
        for mixer in self.mixers:
            if not all(map(is_finite, mixer.parameters())):
                raise FloatingPointError(
                    f"The gates of layer {mixer.layer_idx} are no longer finite. Lower the recipe's `gate_rate`, "
                    "`projection_rate` or `polish_rate`."
                )
        self._set_counts(self.keep_tokens or 0)

    def _set_counts(self, budget: float) -> None:
        shares = self._shares(self.budgets.new_full((1,), budget))
        for mixer, own in zip(self.mixers, shares, strict=True):
            mixer.own_counts = tuple((own * min(BLOCK, mixer.config.window)).round().long().tolist())
            mixer.drawn = None

    def judge(self, loss: Callable[[], Tensor]) -> float:
        """The mean over the student's budget and half of it. At the first alone, rounding can hide what was gained."""
        usual = super().judge(loss)
        if self.keep_tokens is None:
            return usual
        self._set_counts(self.keep_tokens / 2)
        halved = float(loss())
        self._set_counts(self.keep_tokens)
        return (usual + halved) / 2
