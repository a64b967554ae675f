"""Lengths and sizes, as people write them."""

import numbers
import re
from collections.abc import Iterable, Mapping

_LENGTH_UNITS = {"": 1, "k": 2**10, "m": 2**20}
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_BYTE_UNITS = {"": 10**9, "g": 10**9, "gb": 10**9, "gib": 2**30, "mb": 10**6, "mib": 2**20, "tb": 10**12}


def _scaled(value: object, units: Mapping[str, int]) -> float:
    """A number with one of the `units` behind it, or 0 if `value` is no such thing."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?)\s*([a-z]*)", str(value).strip().lower().replace("_", ""))
    return float(match[1]) * units.get(match[2], 0) if match else 0.0


def parse_lengths(values: int | str | Iterable[int | str]) -> list[int]:
    """One length or several, each as in 4096 or "32K", where K is 1,024. Sorted, and each once."""
    if isinstance(values, str):
        values = [part for part in values.strip("[]").split(",") if part.strip()]
    lengths = set()
    for value in [values] if isinstance(values, int) else values:
        length = _scaled(value if isinstance(value, str | float) else int(value), _LENGTH_UNITS)
        if length < 1 or not length.is_integer():
            raise ValueError(f"`lengths` are whole numbers of tokens, at least 1, as in 4096 or 32K, not {value!r}.")
        lengths.add(int(length))
    return sorted(lengths)


def token_count(value: float | str) -> int:
    """As in 20M, 500k or 1.5B, where K is 1,000."""
    if (count := round(_scaled(value, _COUNT_UNITS))) < 1:
        raise ValueError(f"A number of tokens is positive, as in 500000, 500K or 20M, not {value!r}.")
    return count


def parse_bytes(value: float | str, name: str = "memory") -> int:
    """A card's memory, as in "80GB" or "24GiB". A bare number is in GB."""
    if not (count := round(_scaled(value, _BYTE_UNITS))):
        raise ValueError(f"`{name}` is a size above 0, as in 80GB or 24GiB, not {value!r}.")
    return count


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def check_seed(seed: object) -> int:
    """NumPy's whole numbers overflow where Python's do not, and cannot be written as JSON."""
    if not isinstance(seed, numbers.Integral):
        raise ValueError(f"`seed` is a whole number, not {seed!r}.")
    return int(seed)
