"""Low-bit caches, simulated: entries are rounded in place, and counted at the bytes that a packed form would hold."""

from dataclasses import dataclass

import torch

# A group's scale and offset have 16 bits each.
_GROUP_BITS = 32
# Shares of a group's range. With four levels, cutting off its outliers loses much less than spanning them.
_CLIPS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)


def round_groups(groups, bits):
    """Evenly along the last axis, each group within the range that gives it the least squared error."""
    mean, low, high = groups.mean(-1, keepdim=True), groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    steps = 2**bits - 1
    best, least_error = groups, torch.full_like(mean, torch.inf)
    for clip in _CLIPS:
        offset = torch.lerp(mean, low, clip).half().float()
        scale = (clip * (high - low) / steps).half().float().clamp_min(1e-7)
        rounded = ((groups - offset) / scale).round().clamp(0, steps) * scale + offset
        error = (rounded - groups).square().sum(-1, keepdim=True)
        best = torch.where(error < least_error, rounded, best)
        least_error = torch.minimum(error, least_error)
    return best


@dataclass(frozen=True)
class Grouped:
    """As in KIVI (Liu et al., arXiv 2402.02750): keys in groups of one channel, and values in groups of one token.

    The first and the last tokens stay exact, as they do in a student.
    """

    bits: int
    group: int = 64
    window: int = 256
    sinks: int = 4

    @property
    def bits_an_element(self):
        return self.bits + _GROUP_BITS / self.group

    def rounded_tokens(self, length):
        return max(length - self.window - self.sinks, 0) // self.group * self.group

    def apply(self, keys, values):
        """Both are [batch, heads, tokens, channels]."""
        span = slice(self.sinks, self.sinks + self.rounded_tokens(keys.shape[2]))
        by_channel = keys[:, :, span].float().mT.unflatten(-1, (-1, self.group))
        keys[:, :, span] = round_groups(by_channel, self.bits).flatten(-2).mT
        by_token = values[:, :, span].float().unflatten(-1, (-1, self.group))
        values[:, :, span] = round_groups(by_token, self.bits).flatten(-2)


class Fp8:
    """E4M3, with the best scale for each head. vLLM has one for each layer."""

    bits_an_element = 8

    def rounded_tokens(self, length):
        return length

    def apply(self, keys, values):
        for tensor in (keys, values):
            scale = tensor.float().abs().amax((2, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
            tensor.copy_((tensor / scale).to(torch.float8_e4m3fn).float() * scale)


def size_share(rounding, length):
    """Of a 16-bit cache of `length` tokens."""
    rounded = rounding.rounded_tokens(length)
    return (rounded * rounding.bits_an_element / 16 + length - rounded) / length
