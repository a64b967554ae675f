"""Checks of the options that can be given both to a conversion and to a saved student."""

import math
import numbers
import re
from collections.abc import Mapping
from fractions import Fraction

CACHE_BITS = (4, 8, 16)
SMALLEST_SHARE = 1 / 16
_LARGEST = {
    "num_hidden_layers": 1024,
    "num_attention_heads": 4096,
    "num_key_value_heads": 4096,
    "head_dim": 4096,
    "hidden_size": 2**17,
    "vocab_size": 2**22,
    "window": 2**20,
    "window_sinks": 1024,
    "conv_kernel_size": 1024,
}


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Raise a `ValueError` that lists the choices unless `value` is one of them."""
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Choose one of: {', '.join(choices)}.")


def parse_share(value: object) -> float | None:
    """0.25, "0.25", "25%" or "1/4" as a number. None if it is none of these."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return float(value)
    if not isinstance(value, str):
        return None
    # No exponent of more than three digits: `Fraction` would work the power out.
    if re.search(r"[eE][-+]?[\d_]{4}", value):
        return None
    text = value.replace(" ", "")
    try:
        return float(Fraction(text.removesuffix("%")) / (100 if text.endswith("%") else 1))
    except (ValueError, ZeroDivisionError, OverflowError):
        return None


def check_keep_tokens(keep_tokens: object) -> float:
    share = parse_share(keep_tokens)
    if share is None or not SMALLEST_SHARE <= share <= 1:
        raise ValueError(f"`keep_tokens` is a share from 1/16 to 1, such as 0.25, 25% or 1/4, not {keep_tokens!r}.")
    return share


def check_cache_bits(cache_bits: object) -> int:
    if not isinstance(cache_bits, numbers.Integral) or cache_bits not in CACHE_BITS:
        raise ValueError(f"`cache_bits` is 4, 8, or 16 for no rounding, not {cache_bits!r}.")
    return int(cache_bits)


def check_window(window: object, context: float = math.inf) -> int:
    if isinstance(window, bool) or not isinstance(window, numbers.Integral) or int(window) < 1:
        raise ValueError(f"`window` is a number of tokens, at least 1, such as 256, not {window!r}.")
    if int(window) > context:
        raise ValueError(
            f"`window` is {window:,} tokens, and the teacher's context only {context:,}. Give a shorter one."
        )
    return int(window)


def check_far_limit(far_limit: object) -> None:
    if far_limit is not None and (not isinstance(far_limit, int) or far_limit < 1):
        raise ValueError(f"`far_limit` is a count of tokens, 1 or more, or None; not {far_limit!r}.")


def check_sizes(fields: Mapping[str, object], name: str = "The configuration") -> None:
    """Refuse sizes that no model has, for which memory would be taken before any weight is compared with them."""
    for field, value in fields.items():
        if isinstance(value, Mapping):
            check_sizes(value, name)
        elif isinstance(value, int | float) and value > _LARGEST.get(field, math.inf):
            raise ValueError(f"{name} has {field}={value}, and the limit is {_LARGEST[field]:,}. Correct that field.")
