"""One class for each way to convert, and the one place that chooses among them."""

from collections.abc import Sequence

from ...model import HybridGDNConfig
from .base import Method
from .headwise import HeadWise
from .pure import PureLayers
from .window import WindowLayers


def choose_method(
    keep_heads: float | str | Sequence[Sequence[int]] | None,
    keep: float | str | Sequence[int] | None,
    window: int | None,
    selection: str = "kl",
) -> Method:
    """From the arguments of `from_teacher`."""
    if keep is not None and keep_heads is not None:
        raise ValueError("`keep` chooses whole layers and `keep_heads` chooses heads. Give only one of the two.")
    if window is not None and (type(window) is not int or window < 1):
        raise ValueError(f"`window` is a number of tokens, such as 64, or None for pure GDN, not {window!r}.")
    if keep_heads is not None:
        return HeadWise(keep_heads, selection, window)
    return PureLayers(keep, selection) if window is None else WindowLayers(keep, selection, window)


def method_of(config: HybridGDNConfig) -> Method:
    """The method that made a student."""
    return choose_method(config.kept_heads, None, config.window)
