"""The sizes at which one student is scored."""

import contextlib
from collections.abc import Iterator, Sequence

from transformers import PreTrainedConfig

from ..model import HybridGDNConfig
from ..model.options import check_cache_bits, check_keep_tokens, check_window

Budget = dict[str, float]


@contextlib.contextmanager
def at_budget(config: PreTrainedConfig, budget: Budget) -> Iterator[None]:
    """A student reads these fields on every call. They are put back afterwards."""
    before = {name: getattr(config, name) for name in budget}
    try:
        config.update(budget)
        yield
    finally:
        config.update(before)


def read_budgets(
    config: PreTrainedConfig,
    keep_tokens: float | str | Sequence[float | str] | None,
    cache_bits: int | None,
    window: int | None,
) -> list[Budget]:
    """The changes to the configuration, the largest budget first. With no options, one that changes nothing."""
    shared: Budget = {} if cache_bits is None else {"cache_bits": check_cache_bits(cache_bits)}
    shared |= {} if window is None else {"window": check_window(window)}
    budgets = [shared]
    if keep_tokens is not None:
        parts = keep_tokens.split(",") if isinstance(keep_tokens, str) else keep_tokens
        shares = {check_keep_tokens(part) for part in (parts if isinstance(parts, Sequence) and parts else [parts])}
        budgets = [shared | {"keep_tokens": share} for share in sorted(shares, reverse=True)]
    if budgets[0] and (config.model_type != HybridGDNConfig.model_type or config.share_logits is None):
        raise ValueError(
            "`keep_tokens`, `cache_bits` and `window` are for token-wise students, and this is another model."
        )
    for budget in filter(None, budgets):
        with at_budget(config, budget):
            config.check_budget()
    return budgets
