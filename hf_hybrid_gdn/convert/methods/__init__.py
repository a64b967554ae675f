"""One class for each way to convert, and the one place that chooses among them."""

from collections.abc import Sequence

from ...model import HybridGDNConfig
from .base import Method
from .fixed import FixedHeads, FixedLayers
from .pure import PureLayers
from .token_wise import TokenWise


def choose_method(
    keep_tokens: float | str | None = None,
    cache_bits: int | None = None,
    keep_heads: float | str | Sequence[Sequence[int]] | None = None,
    keep: float | str | Sequence[int] | None = None,
    window: int | None = None,
    selection: str = "kl",
) -> Method:
    """From the arguments of `from_teacher`."""
    shares = {"keep_tokens": keep_tokens, "keep_heads": keep_heads, "keep": keep}
    given = [f"`{name}`" for name, value in shares.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{given[0]} and {given[1]} both say what is kept. Give only one of the two.")
    if keep_heads is not None:
        return FixedHeads(keep_heads, cache_bits, window, selection)
    if keep is None:
        return TokenWise(keep_tokens, cache_bits, window, selection)
    if cache_bits not in (None, 16):
        raise ValueError("With `keep`, no converted layer keeps a token that `cache_bits` could round. Leave one out.")
    return PureLayers(keep, selection) if window is None else FixedLayers(keep, window, selection)


def method_of(config: HybridGDNConfig) -> Method:
    """The method that made a student or, for one of an earlier format, that makes its like today."""
    if config.kept_heads is not None:
        return choose_method(None, config.cache_bits, keep_heads=config.kept_heads, window=config.window)
    if not config.has_learned_shares:
        return choose_method(keep=config.kept_layers, window=config.window)
    return choose_method(config.keep_tokens, config.cache_bits, window=config.window)
